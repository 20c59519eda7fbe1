use std::{
    ffi::c_int,
    mem,
    ptr::{self, NonNull},
    rc::Rc,
    sync::Arc,
};

use rdma_sys as sys;

use super::{
    Buffer, BufferPool, CompletionQueue, ProtectionDomain, SharedReceiveQueue, WorkKind,
    completion::{Outstanding, Reservation, Work},
};
use crate::{
    cm::CmId,
    error::{Result, check, created, is_destroyed},
};

/// 0.64 ms, for a sender to wait when no receive buffer is free. rdma_cm's default is 655 ms.
const RNR_TIMER_CODE: u8 = 12;
/// The most reads and atomics in flight that a connection offers or asks for.
const MAX_READS: c_int = 16;

/// Where a queue pair's receive buffers come from.
pub enum Receives<'a> {
    Shared(&'a Rc<SharedReceiveQueue>),
    /// Its own, which are posted only by [`QueuePair::refill`]: the way to hold back a peer that takes no credit.
    Own {
        completions: &'a Rc<CompletionQueue>,
        buffer_len: usize,
        depth: usize,
    },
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
}

/// A reliable-connected queue pair. rdma_cm supplies its attributes and does not own it.
pub struct QueuePair {
    raw: NonNull<sys::ibv_qp>,
    send_depth: usize,
    sends: Rc<Outstanding>,
    receives: Rc<Outstanding>,
    receive_queue: ReceiveQueue,
    completions: Rc<CompletionQueue>,
    domain: Arc<ProtectionDomain>,
}

impl QueuePair {
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        send_depth: usize,
        receives: Receives<'_>,
    ) -> Result<Self> {
        // SAFETY: all zeros is a valid value: null pointers and empty capacities.
        let mut attributes: sys::ibv_qp_init_attr = unsafe { mem::zeroed() };
        let (completions, receive_queue) = match receives {
            Receives::Shared(queue) => {
                attributes.srq = queue.raw();
                (queue.completions.clone(), ReceiveQueue::Shared(queue.clone()))
            }
            Receives::Own { completions, buffer_len, depth } => {
                (attributes.cap.max_recv_wr, attributes.cap.max_recv_sge) = (depth as u32, 1);
                let _reservation = completions.reserve_receives(depth)?;
                let buffers = BufferPool::new(domain, buffer_len, depth)?;
                (completions.clone(), ReceiveQueue::Own { buffers, _reservation })
            }
        };
        (attributes.send_cq, attributes.recv_cq) = (completions.raw(), completions.raw());
        (attributes.cap.max_send_wr, attributes.cap.max_send_sge) = (send_depth as u32, 1);
        (attributes.qp_type, attributes.sq_sig_all) = (sys::ibv_qp_type::IBV_QPT_RC, 1);
        // SAFETY: the queue pair holds everything that the attributes point to.
        let raw = created("ibv_create_qp", unsafe {
            sys::ibv_create_qp(domain.raw(), &raw mut attributes)
        })?;
        let (sends, receives) = Default::default();
        Ok(Self {
            raw,
            send_depth,
            sends,
            receives,
            receive_queue,
            completions,
            domain: domain.clone(),
        })
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { self.raw.as_ref().qp_num }
    }

    /// Makes it ready to send, with the peer and path that `id` has learnt from a request or its answer.
    pub fn connect(&self, id: &CmId) -> Result<()> {
        let (most_served, most_issued) = self.read_limits();
        for state in [
            sys::ibv_qp_state::IBV_QPS_INIT,
            sys::ibv_qp_state::IBV_QPS_RTR,
            sys::ibv_qp_state::IBV_QPS_RTS,
        ] {
            let (mut attributes, mask) = id.queue_pair_attributes(state)?;
            attributes.min_rnr_timer = RNR_TIMER_CODE;
            attributes.max_dest_rd_atomic = attributes.max_dest_rd_atomic.min(most_served);
            attributes.max_rd_atomic = attributes.max_rd_atomic.min(most_issued);
            self.modify(&mut attributes, mask)?;
            if state == sys::ibv_qp_state::IBV_QPS_INIT {
                self.refill()?;
            }
        }
        Ok(())
    }

    /// Moves it to its error state, in which all of its work completes as flushed.
    pub fn flush(&self) -> Result<()> {
        // SAFETY: the attributes are plain integers.
        let mut attributes: sys::ibv_qp_attr = unsafe { mem::zeroed() };
        attributes.qp_state = sys::ibv_qp_state::IBV_QPS_ERR;
        self.modify(&mut attributes, sys::ibv_qp_attr_mask::IBV_QP_STATE.0 as c_int)
    }

    pub fn sends_in_flight(&self) -> usize {
        self.sends.get()
    }

    pub fn can_send(&self) -> bool {
        self.sends.get() < self.send_depth && self.completions.has_send_room()
    }

    /// Sends the first `len` bytes of a buffer from this queue pair's domain.
    pub fn send(&self, buffer: Buffer, len: usize) -> Result<()> {
        let work = Work::new(WorkKind::Send, buffer, &self.sends);
        self.completions.post(work, len, |wr_id, sg_list| {
            // SAFETY: all zeros is a valid request, and the completion queue holds the buffer until
            // the device is done with it.
            let status = unsafe {
                let mut request: sys::ibv_send_wr = mem::zeroed();
                // Some devices read an element of length 0 as 2 GiB, so an empty send has none.
                (request.wr_id, request.sg_list, request.num_sge) =
                    (wr_id, sg_list, c_int::from(len > 0));
                request.opcode = sys::ibv_wr_opcode::IBV_WR_SEND;
                sys::ibv_post_send(self.raw.as_ptr(), &raw mut request, &mut ptr::null_mut())
            };
            check("ibv_post_send", status)
        })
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

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, and its events are acknowledged as soon as they are read.
        if is_destroyed(unsafe { sys::ibv_destroy_qp(self.raw.as_ptr()) }) {
            self.completions.reclaim(&self.sends);
            self.completions.reclaim(&self.receives);
        } else {
            // The device may still use the buffers, so they must never be freed.
            mem::forget(self.completions.clone());
        }
    }
}
