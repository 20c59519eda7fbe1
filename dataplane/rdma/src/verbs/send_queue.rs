//! The work that a reliable-connected queue pair sends: messages, and one-sided access.

use std::{ffi::c_int, mem, ptr};

use bytes::Bytes;
use rdma_sys as sys;
use sys::ibv_wr_opcode as Opcode;

use super::{
    Buffer, Pinned, QueuePair, RemoteAddress, Window, WorkKind,
    completion::{Held, Work},
    pinned::ReadBuffer,
};
use crate::error::{Result, check};

const WORD: usize = 8;
const SIGNALLED: u32 = sys::ibv_send_flags::IBV_SEND_SIGNALED.0;
/// The most unsignalled sends in a row. Their queue entries are freed only by the next completion,
/// so this is well under the queue's depth.
const MAX_UNSIGNALLED: u8 = 7;

/// The latest requests, if they raise no completion.
#[derive(Clone, Copy, Default)]
pub(super) struct Unsignalled {
    count: u8,
    last: Option<u64>,
}

/// Bytes for the device to read. They must be registered with the queue pair's domain.
pub enum Source {
    /// The first `len` bytes of a buffer. If they are sent inline, the buffer is free at once.
    Copied { buffer: Buffer, len: usize },
    /// Whole payloads, one after another: at most [`QueuePair::max_gather`].
    Gather(Vec<Pinned<Bytes>>),
}

/// An atomic on an aligned 64-bit word.
#[derive(Clone, Copy, Debug)]
pub enum RemoteAtomic {
    FetchAdd(u64),
    CompareSwap { expected: u64, new: u64 },
}

impl QueuePair {
    pub fn send(&self, source: Source) -> Result<()> {
        self.post_source(request(Opcode::IBV_WR_SEND), source)
    }

    /// Like [`Self::send`], for a caller that posts another at once. This send may be unsignalled.
    pub fn send_before_another(&self, source: Source) -> Result<()> {
        let mut request = request(Opcode::IBV_WR_SEND);
        if self.unsignalled.get().count < MAX_UNSIGNALLED {
            request.send_flags &= !SIGNALLED;
        }
        self.post_source(request, source)
    }

    pub fn write(&self, source: Source, to: RemoteAddress) -> Result<()> {
        self.post_source(access(Opcode::IBV_WR_RDMA_WRITE, to), source)
    }

    /// Posts an RDMA write of no bytes. Any peer's device acknowledges that, without a key and
    /// unseen by its program.
    pub fn probe(&self) -> Result<()> {
        self.post(request(Opcode::IBV_WR_RDMA_WRITE), &mut [], Held::Nothing)
    }

    /// Reads into `buffer`, from which its completion gets a copy. If that is too short, it reads into
    /// new memory, which its completion gets.
    pub fn read(&self, from: RemoteAddress, len: usize, buffer: Buffer) -> Result<()> {
        let (element, held) = match len <= buffer.len() {
            true => (buffer.element(len), Held::Fetching { buffer, len }),
            false => ReadBuffer::new(&self.domain, len)
                .map(|target| (target.element(), Held::ReadBuffer(target)))?,
        };
        self.post(access(Opcode::IBV_WR_RDMA_READ, from), &mut [element], held)
    }

    /// Its completion gets the word's old value.
    pub fn atomic(&self, at: RemoteAddress, atomic: RemoteAtomic, buffer: Buffer) -> Result<()> {
        let (opcode, compare_add, swap) = match atomic {
            RemoteAtomic::FetchAdd(operand) => (Opcode::IBV_WR_ATOMIC_FETCH_AND_ADD, operand, 0),
            RemoteAtomic::CompareSwap { expected, new } => {
                (Opcode::IBV_WR_ATOMIC_CMP_AND_SWP, expected, new)
            }
        };
        let mut request = request(opcode);
        request.wr.atomic =
            sys::atomic_t { remote_addr: at.address, compare_add, swap, rkey: at.key };
        self.post(request, &mut [buffer.element(WORD)], Held::Fetching { buffer, len: WORD })
    }

    /// Lets this queue pair's peer, and no other, read `bytes` from when its completion comes.
    pub fn bind_window(&self, bytes: Bytes) -> Result<Window> {
        let window = Window::new(&self.domain, bytes)?;
        let mut request = request(Opcode::IBV_WR_BIND_MW);
        request.bind_mw_tso_union.bind_mw = window.binding();
        self.post(request, &mut [], Held::Nothing).map(|()| window)
    }

    fn post_source(&self, mut request: sys::ibv_send_wr, source: Source) -> Result<()> {
        match source {
            Source::Copied { len: 0, .. } => self.post(request, &mut [], Held::Nothing),
            Source::Copied { buffer, len } if len <= self.max_inline => {
                request.send_flags |= sys::ibv_send_flags::IBV_SEND_INLINE.0;
                self.post(request, &mut [buffer.element(len)], Held::Nothing)
            }
            Source::Copied { buffer, len } => {
                self.post(request, &mut [buffer.element(len)], buffer.into())
            }
            Source::Gather(parts) => {
                let mut elements: Vec<_> = parts.iter().map(|part| part.element()).collect();
                self.post(request, &mut elements, Held::Gather(parts))
            }
        }
    }

    fn post(
        &self,
        mut request: sys::ibv_send_wr,
        elements: &mut [sys::ibv_sge],
        held: Held,
    ) -> Result<()> {
        let Unsignalled { count, last } = self.unsignalled.get();
        let work = Work { after_unsignalled: last, ..Work::new(WorkKind::Send, held, &self.sends) };
        let id = self.completions.keep(work)?;
        (request.wr_id, (request.sg_list, request.num_sge)) = (id, element_list(elements));
        // SAFETY: the completion queue holds the elements' memory until the device is done with it,
        // unless they are inline, in which case this call copies them: the device has granted that size.
        let status = unsafe {
            sys::ibv_post_send(self.raw.as_ptr(), &raw mut request, &mut ptr::null_mut())
        };
        check("ibv_post_send", status).inspect_err(|_| self.completions.release(id))?;
        self.unsignalled.set(match request.send_flags & SIGNALLED {
            0 => Unsignalled { count: count + 1, last: Some(id) },
            _ => Unsignalled::default(),
        });
        Ok(())
    }
}

/// A request without bytes gets a null list. Some devices read an element of length 0 as 2 GiB, and
/// irdma reads the first element of any other list, whatever the count.
pub(super) fn element_list(elements: &mut [sys::ibv_sge]) -> (*mut sys::ibv_sge, c_int) {
    match elements.iter().all(|element| element.length == 0) {
        true => (ptr::null_mut(), 0),
        false => (elements.as_mut_ptr(), elements.len() as c_int),
    }
}

fn request(opcode: Opcode::Type) -> sys::ibv_send_wr {
    // SAFETY: all zeros is a valid request.
    sys::ibv_send_wr { opcode, send_flags: SIGNALLED, ..unsafe { mem::zeroed() } }
}

fn access(opcode: Opcode::Type, remote: RemoteAddress) -> sys::ibv_send_wr {
    let mut request = request(opcode);
    request.wr.rdma = sys::rdma_t { remote_addr: remote.address, rkey: remote.key };
    request
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_without_bytes_points_at_nothing() {
        let element = |length| sys::ibv_sge { addr: 64, length, lkey: 1 };
        assert_eq!(element_list(&mut []), (ptr::null_mut(), 0));
        assert_eq!(element_list(&mut [element(0)]), (ptr::null_mut(), 0));
        let mut two = [element(1), element(2)];
        assert_eq!(element_list(&mut two), (two.as_mut_ptr(), 2));
    }
}
