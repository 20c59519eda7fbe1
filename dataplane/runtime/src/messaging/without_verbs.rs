//! The verbs rails of a build without the `rdma` feature: there are none.

use std::{rc::Rc, time::Instant};

use weft_protocol::ud::{Engine, Rail, RailAddress, RailId};

use super::Config;
use crate::{PortName, transport::Context};

pub(super) struct VerbsRails(Vec<PortName>);

impl VerbsRails {
    pub(super) fn new(_: Rc<Context>, config: &Config) -> Self {
        Self(config.ports.clone().unwrap_or_default())
    }

    pub(super) fn rails(&self) -> Vec<Rail> {
        Vec::new()
    }

    pub(super) fn problems(&self) -> Vec<(PortName, String)> {
        self.0.iter().map(|port| (port.clone(), "this build has no RDMA".to_owned())).collect()
    }

    pub(super) fn faults(&self) -> Vec<(PortName, String)> {
        self.problems()
    }

    pub(super) fn probe_class(&self, _: Option<&PortName>) -> Option<u8> {
        None
    }

    pub(super) fn handle_ready(&mut self) {}

    pub(super) fn poll(&mut self, _: Instant, _: &mut Engine) -> bool {
        false
    }

    pub(super) fn take_change(&mut self) -> bool {
        false
    }

    pub(super) fn transmit(&mut self, _: Instant, _: &mut Engine) -> bool {
        false
    }

    pub(super) fn handle_silence(&mut self, _: RailId, _: RailAddress) {}

    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        true
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        None
    }

    pub(super) fn receive_window(&self) -> Option<u32> {
        None
    }
}
