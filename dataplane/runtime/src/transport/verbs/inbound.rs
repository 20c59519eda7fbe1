//! The memory that one connection's peer can access through the device: granted regions, and the
//! message of a rendezvous.
//!
//! A listener's clients share a protection domain, so that a region is registered once for all of
//! them. A message is for one client only, so it is never registered for reading there. A client
//! that has asked for no region has a private domain, and any other reads through a memory window.

use std::rc::Rc;

use bytes::Bytes;
use weft_protocol::endpoint::memory::{Domain, Grant};
use weft_rdma::{
    Error,
    verbs::{Completion, Pinned, QueuePair, RemoteAddress, Window},
};

use super::{device::OpenDevice, mailbox::Mailbox, remote_domain::RemoteDomain, signal};
use crate::End;

#[derive(Default)]
enum Message {
    #[default]
    None,
    Registered {
        _memory: Pinned<Bytes>,
    },
    /// It waits for the completion of its bind.
    Binding(Window),
    Bound {
        _window: Window,
    },
}

pub(super) struct Inbound {
    device: Rc<OpenDevice>,
    mailbox: Rc<Mailbox>,
    pub(super) domain: Domain,
    /// Whether other connections have the same `domain`.
    is_shared: bool,
    /// The shared remote-access domain, once the peer has asked for a region.
    regions: Option<Rc<RemoteDomain>>,
    private: Option<Rc<RemoteDomain>>,
    /// The queue pair for the peer's accesses, and whether it leads to `regions`.
    lane: Option<(QueuePair, bool)>,
    message: Message,
    exposed: Option<Option<RemoteAddress>>,
}

impl Inbound {
    pub(super) fn new(
        device: Rc<OpenDevice>,
        mailbox: Rc<Mailbox>,
        domain: Domain,
        is_shared: bool,
    ) -> Self {
        let (regions, private, lane, message, exposed) = Default::default();
        Self { device, mailbox, domain, is_shared, regions, private, lane, message, exposed }
    }

    pub(super) fn has_regions(&self) -> bool {
        self.regions.is_some()
    }

    /// Registers a region, and gives `None` until that is done. A lane in the private domain refuses
    /// its key, and the peer then opens another lane.
    pub(super) fn register(
        &mut self,
        grant: &Grant,
        serves_atomics: bool,
    ) -> Result<Option<RemoteAddress>, Error> {
        self.regions()?.register(grant, serves_atomics)
    }

    /// Replaces the lane. The caller connects the new one.
    pub(super) fn open_lane(&mut self) -> Result<&QueuePair, Error> {
        self.close_lane();
        let has_regions = self.regions.is_some() || !self.is_shared;
        let remote_domain = if has_regions { self.regions()? } else { self.private()? };
        // Only binding a window raises a completion on it.
        let pair = self.device.create_lane(&remote_domain.protection, 1, &self.mailbox)?;
        Ok(&self.lane.insert((pair, has_regions)).0)
    }

    /// Exposes a message for the peer to read. The outcome comes from [`Self::poll_exposed`].
    pub(super) fn expose(&mut self, message: Bytes) {
        let remote_domain = match &self.lane {
            _ if !self.is_shared => self.regions().ok(),
            Some((pair, true)) => {
                match pair.can_send().then(|| pair.bind_window(message.clone())) {
                    Some(Ok(window)) => return self.message = Message::Binding(window),
                    _ => None,
                }
            }
            // Its next lane will lead to the regions, and a window needs that lane.
            None if self.regions.is_some() => None,
            _ => self.private().ok(),
        };
        let memory = remote_domain.and_then(|it| Pinned::exposed(&it.protection, message).ok());
        self.exposed = Some(memory.as_ref().map(Pinned::remote_address));
        self.message = memory.map_or(Message::None, |_memory| Message::Registered { _memory });
    }

    /// Where the peer can read the message. An inner `None` means that it must be sent in frames.
    pub(super) fn poll_exposed(&mut self) -> Option<Option<RemoteAddress>> {
        self.exposed.take()
    }

    pub(super) fn unexpose(&mut self) {
        self.message = Message::None;
    }

    pub(super) fn owns(&self, qp_number: u32) -> bool {
        self.lane.as_ref().is_some_and(|(pair, _)| pair.number() == qp_number)
    }

    /// Ends a bind, which is flushed if a refused access has broken the lane.
    pub(super) fn handle_completion(&mut self, completion: &Completion) -> Result<(), End> {
        match (std::mem::take(&mut self.message), completion.result()) {
            (_, Err(status)) if !status.is_flush() => return Err(signal::local(status)),
            (Message::Binding(window), Ok(_)) => {
                self.exposed = Some(Some(window.remote_address()));
                self.message = Message::Bound { _window: window };
            }
            _ => self.exposed = Some(None),
        }
        Ok(())
    }

    /// Closes the lane, and its window with it. The peer's read is then refused, and the message is
    /// sent in frames.
    pub(super) fn close_lane(&mut self) {
        let Some((pair, _)) = self.lane.take() else { return };
        // A bind that has yet to run must not find its window's key reused.
        let _ = pair.flush();
        match std::mem::take(&mut self.message) {
            Message::Binding(_) => self.exposed = Some(None),
            Message::Bound { .. } => {}
            other => self.message = other,
        }
        self.device.destroy_after_flush(pair, None);
    }

    fn regions(&mut self) -> Result<Rc<RemoteDomain>, Error> {
        let remote_domain =
            self.regions.take().map_or_else(|| self.device.remote_domain(&self.domain), Ok)?;
        Ok(self.regions.insert(remote_domain).clone())
    }

    fn private(&mut self) -> Result<Rc<RemoteDomain>, Error> {
        let remote_domain =
            self.private.take().map_or_else(|| self.device.private_remote_domain(), Ok)?;
        Ok(self.private.insert(remote_domain).clone())
    }
}

impl Drop for Inbound {
    fn drop(&mut self) {
        self.close_lane();
    }
}
