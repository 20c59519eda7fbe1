//! The target's side of remote memory: answers the peer's requests from its domain's regions.
//!
//! On sockets it carries out every access. On verbs the device does that, and this only describes
//! regions.

use std::{
    collections::VecDeque,
    rc::{Rc, Weak},
};

use super::{
    Denial, DeviceCall, Domain, MAX_REQUESTS, Region, RemoteKey, RemoteRegionInfo,
    atomic::Change,
    wire::{Access, AccessKind, Answer},
};
use crate::endpoint::{
    effects::Effects,
    frame::{Frame, Header, Violation},
};

/// A get is copied out this much at a time, as the transport has room.
const GET_SEGMENT: usize = 64 << 10;

/// A put or a get that is under way. It does not keep its region from being released.
struct Stream {
    region: Result<Weak<Region>, Denial>,
    /// The remaining part of the access.
    access: Access,
}

impl Stream {
    /// Advances by `len` bytes. Calls `copy` with the region and offset, if the grant still allows
    /// the access.
    fn advance<T>(
        &mut self,
        domain: &Domain,
        len: usize,
        copy: impl FnOnce(&Region, usize) -> Option<T>,
    ) -> Option<T> {
        let Access { offset, .. } = self.access;
        let allowed = self.region.clone().and_then(|region| {
            let region = region.upgrade().ok_or(Denial::NoSuchRegion)?;
            let granted = authorise(domain, region.name(), self.access)?;
            Rc::ptr_eq(&granted, &region).then_some(region).ok_or(Denial::NoSuchRegion)
        });
        (self.access.offset, self.access.len) =
            (offset.wrapping_add(len as u64), self.access.len - len);
        match allowed {
            Ok(region) => copy(&region, offset as usize),
            Err(denial) => {
                self.region = Err(denial);
                None
            }
        }
    }

    fn result(self) -> Frame {
        Answer::encode(&self.region.map(|_| Answer::default()))
    }
}

enum Reply {
    Ready(Frame),
    Get(Stream),
}

pub(in crate::endpoint) struct Server {
    domain: Domain,
    one_sided: bool,
    put: Option<Stream>,
    replies: VecDeque<Reply>,
    /// Set when the connection is about to close. Later requests are neither run nor answered.
    is_closing: bool,
}

impl Server {
    pub(in crate::endpoint) fn new(domain: Domain, one_sided: bool) -> Self {
        Self { domain, one_sided, put: None, replies: VecDeque::new(), is_closing: false }
    }

    /// Ignores the peer's later requests, so that they cannot delay a close for ever.
    pub(in crate::endpoint) fn stop_serving(&mut self) {
        (self.is_closing, self.put) = (true, None);
    }

    pub(super) fn handle_request(
        &mut self,
        access: Access,
        name: &str,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        if self.is_closing {
            return Ok(());
        }
        if self.replies.len() >= MAX_REQUESTS {
            return Err(Violation::Flood);
        }
        if self.put.is_some() || (self.one_sided && access.kind != AccessKind::Describe) {
            return Err(Violation::Unexpected("an access"));
        }
        let region = || authorise(&self.domain, name, access);
        let stream = || Stream { region: region().map(|region| Rc::downgrade(&region)), access };
        let answer = |result| Reply::Ready(Answer::encode(&result));
        let reply = match (access.kind, self.domain.find(name)) {
            (AccessKind::Put, _) => {
                self.put = Some(stream());
                return self.handle_put_data(&[]);
            }
            (AccessKind::Get, _) => Reply::Get(stream()),
            (AccessKind::Atomic(atomic, width), _) => answer(region().and_then(|region| {
                let change = Change::new(atomic, width, access.offset);
                region
                    .change(access.offset as usize, change)
                    .map(Answer::word)
                    .ok_or(Denial::Misaligned)
            })),
            (AccessKind::Describe, None) => answer(Err(Denial::NoSuchRegion)),
            (AccessKind::Describe, Some(grant)) if self.one_sided => {
                effects.call(DeviceCall::Register(grant));
                return Ok(());
            }
            (AccessKind::Describe, Some(grant)) => {
                answer(Ok(Answer::describing(grant.through(None), RemoteKey::default())))
            }
        };
        self.replies.push_back(reply);
        Ok(())
    }

    pub(super) fn handle_put_data(&mut self, bytes: &[u8]) -> Result<(), Violation> {
        match &mut self.put {
            _ if self.is_closing => return Ok(()),
            Some(put) if bytes.len() <= put.access.len => {
                put.advance(&self.domain, bytes.len(), |region, offset| region.write(offset, bytes))
            }
            _ => return Err(Violation::Unexpected("bytes of a put")),
        };
        let finished = self.put.take_if(|put| put.access.len == 0);
        self.replies.extend(finished.map(|put| Reply::Ready(put.result())));
        Ok(())
    }

    pub(super) fn handle_registered(
        &mut self,
        result: Result<(RemoteRegionInfo, RemoteKey), Denial>,
    ) {
        let answer = result.map(|(info, key)| Answer::describing(info, key));
        self.replies.push_back(Reply::Ready(Answer::encode(&answer)));
    }

    pub(in crate::endpoint) fn poll_frame(&mut self) -> Option<Frame> {
        if let Reply::Get(get) = self.replies.front_mut()?
            && get.access.len > 0
        {
            let len = get.access.len.min(GET_SEGMENT);
            if let Some(bytes) =
                get.advance(&self.domain, len, |region, offset| region.read(offset, len))
            {
                return Some(Frame::new(Header::GetData { segment: len as u32 }, bytes));
            }
        }
        Some(match self.replies.pop_front()? {
            Reply::Ready(frame) => frame,
            Reply::Get(get) => get.result(),
        })
    }
}

fn authorise(domain: &Domain, name: &str, access: Access) -> Result<Rc<Region>, Denial> {
    let grant = domain.find(name).ok_or(Denial::NoSuchRegion)?;
    grant.through(None).check(access).map(|()| grant.region)
}
