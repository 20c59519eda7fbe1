use std::{
    cell::Cell,
    ffi::c_int,
    mem,
    ptr::{self, NonNull},
    rc::Rc,
    sync::Arc,
};

use rdma_sys::{self as sys, ibv_qp_state as state};

use super::{
    BufferPool, CompletionQueue, ProtectionDomain, RemoteRights, SharedReceiveQueue, WorkKind,
    completion::{Outstanding, Reservation, Work},
    send_queue::Unsignalled,
};
use crate::{
    cm::CmId,
    error::{Result, check, created, is_destroyed},
};

/// 0.64 ms, for a sender to wait when no receive buffer is free. rdma_cm's default is 655 ms.
const RNR_TIMER_CODE: u8 = 12;
/// The most reads and atomics in flight that a connection offers or asks for.
const MAX_READS: c_int = 16;
/// Sends and writes up to the first of these sizes that the device allows travel in the work request
/// itself. bnxt_re and irdma allow the second.
const INLINE_SIZES: [u32; 3] = [128, 96, 0];
/// Roughly the memory that a device locks for each entry of a send queue.
const REQUEST_LEN: usize = 512;
/// The most buffers that one write gathers, if the device allows that many.
const MAX_GATHER: c_int = 16;
/// Packets are numbered in 24 bits.
const PACKET_MASK: u32 = 0xff_ffff;

/// One end of a further queue pair between two nodes that rdma_cm has connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PairAddress {
    pub qp_number: u32,
    /// The number of the first packet that it will send.
    pub first_packet: u32,
}

/// Where a queue pair's receive buffers come from.
pub enum Receives<'a> {
    Shared(&'a Rc<SharedReceiveQueue>),
    /// Its own buffers, which only [`QueuePair::refill`] posts. Leaving them unposted stops a raw
    /// peer.
    Own {
        completions: &'a Rc<CompletionQueue>,
        buffers: Rc<BufferPool>,
    },
    /// None: it is for one-sided access alone.
    Nothing(&'a Rc<CompletionQueue>),
}

enum ReceiveQueue {
    Shared(
        #[expect(dead_code, reason = "held so that it outlives the queue pair")]
        Rc<SharedReceiveQueue>,
    ),
    Own {
        buffers: Rc<BufferPool>,
        _reservation: Reservation,
    },
    Nothing,
}

/// A reliable-connected queue pair. rdma_cm supplies its attributes and does not own it.
pub struct QueuePair {
    pub(super) raw: NonNull<sys::ibv_qp>,
    send_depth: usize,
    pub(super) max_inline: usize,
    max_gather: usize,
    pub(super) sends: Rc<Outstanding>,
    pub(super) unsignalled: Cell<Unsignalled>,
    receives: Rc<Outstanding>,
    receive_queue: ReceiveQueue,
    pub(super) completions: Rc<CompletionQueue>,
    pub(super) domain: Arc<ProtectionDomain>,
    /// `Some` once another thread is to destroy it. True if that has succeeded.
    pub(super) was_destroyed: Option<bool>,
}

impl QueuePair {
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        send_depth: usize,
        receives: Receives<'_>,
    ) -> Result<Self> {
        // SAFETY: all zeros is a valid value: null pointers and empty capacities.
        let mut attributes: sys::ibv_qp_init_attr = unsafe { mem::zeroed() };
        let mut receive_depth = 0;
        let (completions, receive_queue) = match receives {
            Receives::Shared(queue) => {
                attributes.srq = queue.raw();
                (queue.completions.clone(), ReceiveQueue::Shared(queue.clone()))
            }
            Receives::Own { completions, buffers } => {
                receive_depth = buffers.capacity() as u32;
                let _reservation = completions.reserve_receives(buffers.capacity())?;
                (completions.clone(), ReceiveQueue::Own { buffers, _reservation })
            }
            Receives::Nothing(completions) => (completions.clone(), ReceiveQueue::Nothing),
        };
        attributes.send_cq = completions.raw_for(&domain.device)?;
        attributes.recv_cq = attributes.send_cq;
        let max_gather = match receive_queue {
            ReceiveQueue::Nothing => domain.device.attributes.max_sge.clamp(1, MAX_GATHER) as u32,
            _ => 1,
        };
        attributes.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
        let create = |max_inline_data| {
            // Even a call that fails may have written to these.
            attributes.cap = sys::ibv_qp_cap {
                max_send_wr: send_depth as u32,
                max_send_sge: max_gather,
                max_recv_wr: receive_depth,
                max_recv_sge: receive_depth.min(1),
                max_inline_data,
            };
            // SAFETY: the queue pair holds everything that the attributes point to, all on its device.
            let raw = unsafe { sys::ibv_create_qp(domain.raw(), &raw mut attributes) };
            created("ibv_create_qp", raw).map(|raw| (raw, attributes.cap.max_inline_data))
        };
        let (raw, max_inline) = with_most_inline(create)
            .map_err(|error| error.or_locked_memory(send_depth * REQUEST_LEN))?;
        let (sends, receives) = Default::default();
        Ok(Self {
            raw,
            send_depth,
            max_inline,
            max_gather: max_gather as usize,
            sends,
            unsignalled: Cell::default(),
            receives,
            receive_queue,
            completions,
            domain: domain.clone(),
            was_destroyed: None,
        })
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { self.raw.as_ref().qp_num }
    }

    /// Makes it ready to send, with the peer and path that `id` has learnt from a request or its answer.
    pub fn connect(&self, id: &CmId) -> Result<()> {
        self.bring_up(id, |_| {})
    }

    /// Connects it to `peer`, along the path of the connection that `id` has. `rights` bound what the
    /// peer may do to the domain's memory through it.
    pub fn connect_beside(
        &self,
        id: &CmId,
        first_packet: u32,
        peer: PairAddress,
        rights: RemoteRights,
    ) -> Result<()> {
        let atomic = rights.atomic && self.domain.device.has_atomics();
        self.bring_up(id, |attributes| {
            attributes.qp_access_flags = RemoteRights { atomic, ..rights }.flags();
            attributes.dest_qp_num = peer.qp_number;
            (attributes.sq_psn, attributes.rq_psn) =
                (first_packet & PACKET_MASK, peer.first_packet & PACKET_MASK);
        })
    }

    pub fn max_gather(&self) -> usize {
        self.max_gather
    }

    fn bring_up(&self, id: &CmId, adjust: impl Fn(&mut sys::ibv_qp_attr)) -> Result<()> {
        let (most_served, most_issued) = self.read_limits();
        for state in [state::IBV_QPS_INIT, state::IBV_QPS_RTR, state::IBV_QPS_RTS] {
            let (mut attributes, mask) = id.queue_pair_attributes(state)?;
            attributes.min_rnr_timer = RNR_TIMER_CODE;
            attributes.max_dest_rd_atomic = attributes.max_dest_rd_atomic.min(most_served);
            attributes.max_rd_atomic = attributes.max_rd_atomic.min(most_issued);
            adjust(&mut attributes);
            self.modify(&mut attributes, mask)?;
            if state == state::IBV_QPS_INIT {
                self.refill()?;
            }
        }
        Ok(())
    }

    /// Moves it to its error state, in which all of its work completes as flushed.
    pub fn flush(&self) -> Result<()> {
        // SAFETY: the attributes are plain integers.
        let mut attributes: sys::ibv_qp_attr = unsafe { mem::zeroed() };
        attributes.qp_state = state::IBV_QPS_ERR;
        self.modify(&mut attributes, sys::ibv_qp_attr_mask::IBV_QP_STATE.0 as c_int)
    }

    pub fn sends_in_flight(&self) -> usize {
        self.sends.get()
    }

    pub fn can_send(&self) -> bool {
        self.send_room() > 0
    }

    /// How many more requests it takes now.
    pub fn send_room(&self) -> usize {
        self.send_depth.saturating_sub(self.sends.get()).min(self.completions.send_room())
    }

    /// Posts its own free receive buffers, if it has any.
    pub fn refill(&self) -> Result<()> {
        let ReceiveQueue::Own { buffers, .. } = &self.receive_queue else { return Ok(()) };
        while let Some(buffer) = buffers.take() {
            let work = Work::new(WorkKind::Receive, buffer, &self.receives);
            self.completions.post(work, usize::MAX, |wr_id, sg_list| {
                let mut request =
                    sys::ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list, num_sge: 1 };
                // SAFETY: the completion queue holds the buffer until the device is done with it.
                let status = unsafe {
                    sys::ibv_post_recv(self.raw.as_ptr(), &raw mut request, &mut ptr::null_mut())
                };
                check("ibv_post_recv", status)
            })?;
        }
        Ok(())
    }

    pub(crate) fn has_shared_receives(&self) -> bool {
        matches!(self.receive_queue, ReceiveQueue::Shared(_))
    }

    pub(super) fn has_own_receives(&self) -> bool {
        matches!(self.receive_queue, ReceiveQueue::Own { .. })
    }

    /// How many reads and atomics it can serve, and issue, at once.
    pub(crate) fn read_limits(&self) -> (u8, u8) {
        let device = &self.domain.device.attributes;
        (
            device.max_qp_rd_atom.clamp(0, MAX_READS) as u8,
            device.max_qp_init_rd_atom.clamp(0, MAX_READS) as u8,
        )
    }

    fn modify(&self, attributes: &mut sys::ibv_qp_attr, mask: c_int) -> Result<()> {
        // SAFETY: the queue pair is alive, and the attributes are valid.
        check("ibv_modify_qp", unsafe { sys::ibv_modify_qp(self.raw.as_ptr(), attributes, mask) })
    }
}

/// Finds the largest inline size by trying, since a device cannot be asked. `create` also returns
/// what was granted: hfi1 accepts any size, grants none, and reads an "inline" buffer after the
/// call.
fn with_most_inline<T>(mut create: impl FnMut(u32) -> Result<(T, u32)>) -> Result<(T, usize)> {
    let mut attempt = |size| create(size).map(|(made, granted)| (made, granted.min(size) as usize));
    let [most, smaller @ ..] = INLINE_SIZES;
    smaller.into_iter().fold(attempt(most), |made, size| made.or_else(|_| attempt(size)))
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, and its events are acknowledged as soon as they are read.
        let destroy = || is_destroyed(unsafe { sys::ibv_destroy_qp(self.raw.as_ptr()) });
        let was_destroyed = self.was_destroyed.unwrap_or_else(destroy);
        self.completions.reclaim(was_destroyed, &[&self.sends, &self.receives]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    #[test]
    fn no_more_is_sent_inline_than_was_asked_for_and_granted() {
        let inline = |device: fn(u32) -> Option<u32>| {
            let refusal = || Error::from_code("", libc::EINVAL);
            let made = with_most_inline(|size| Ok(((), device(size).ok_or_else(refusal)?)));
            made.ok().map(|((), size)| size)
        };
        assert_eq!(inline(|size| Some(size + 60)), Some(128), "as mlx5");
        assert_eq!(inline(|size| (size <= 101).then_some(size)), Some(96), "as irdma");
        assert_eq!(inline(|_| Some(0)), Some(0), "as hfi1");
        assert_eq!(inline(|size| (size == 0).then_some(0)), Some(0));
        assert_eq!(inline(|_| None), None);
    }
}
