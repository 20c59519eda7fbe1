//! The table of listeners.

use prost::Message;
use weft::{BindingState, Transport};
use weft_proto::v1;

use super::Spec;
use crate::dataplane::{
    enums::ProtoEnum,
    table::{Record, Stored},
};

pub(super) type StoredListener = Stored<v1::Listener>;

impl Record for v1::Listener {
    const TABLE: &'static str = "listeners";
    const NOUN: &'static str = "listener";
    const KEEPS_ABSENT: bool = true;

    fn name(&self) -> &str {
        &self.name
    }

    fn is_declared(&self) -> bool {
        self.source() == v1::ResourceSource::File
    }

    fn overridden(&self) -> &[String] {
        &self.overridden_fields
    }
}

impl StoredListener {
    /// The spec as the file declared it, without overrides.
    pub(super) fn declared(&self) -> Option<Spec> {
        let requested = v1::Listener::decode(&*self.requested).ok()?;
        Spec::from_proto(&requested).ok().filter(|_| self.record.is_declared())
    }

    /// The transports whose loss degrades the listener. Sockets need no device, so they always count.
    pub(super) fn were_bound(&self) -> Vec<Transport> {
        let is_bound = |it: &&v1::Binding| it.state != BindingState::Skipped.number();
        let bound = self.record.bindings.iter().filter(is_bound).map(|it| it.transport);
        bound.filter_map(Transport::from_number).chain([Transport::Sockets]).collect()
    }
}
