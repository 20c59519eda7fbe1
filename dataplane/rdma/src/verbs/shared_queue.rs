use std::{
    mem::MaybeUninit,
    ptr::{self, NonNull},
    rc::Rc,
    sync::Arc,
};

use rdma_sys as sys;

use super::{
    BufferPool, CompletionQueue, ProtectionDomain, WorkKind,
    completion::{ENTRY_LEN, Outstanding, Reservation, Work},
};
use crate::error::{Result, check, created};

/// A shared receive queue, which reposts its own buffers.
pub struct SharedReceiveQueue {
    raw: NonNull<sys::ibv_srq>,
    buffers: Rc<BufferPool>,
    outstanding: Rc<Outstanding>,
    pub(super) completions: Rc<CompletionQueue>,
    _reservation: Reservation,
}

impl SharedReceiveQueue {
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        completions: &Rc<CompletionQueue>,
        buffer_len: usize,
        depth: usize,
    ) -> Result<Rc<Self>> {
        completions.raw_for(&domain.device)?;
        let reservation = completions.reserve_receives(depth)?;
        let buffers = BufferPool::new(domain, buffer_len, depth)?;
        // libibverbs copies this over a longer struct, where its padding becomes a mask of options.
        let mut attributes = MaybeUninit::<sys::ibv_srq_init_attr>::zeroed();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: zeros are valid attributes, and the pool holds the domain for as long as the queue.
        let raw = created("ibv_create_srq", unsafe {
            ((*attributes).attr.max_wr, (*attributes).attr.max_sge) = (depth as u32, 1);
            sys::ibv_create_srq(domain.raw(), attributes)
        })
        .map_err(|error| error.or_locked_memory(depth * ENTRY_LEN))?;
        let (outstanding, completions) = (Rc::default(), completions.clone());
        let queue =
            Rc::new(Self { raw, buffers, outstanding, completions, _reservation: reservation });
        queue.refill()?;
        Ok(queue)
    }

    pub(super) fn refill(self: &Rc<Self>) -> Result<()> {
        while let Some(buffer) = self.buffers.take() {
            let mut work = Work::new(WorkKind::Receive, buffer, &self.outstanding);
            work.shared_queue = Rc::downgrade(self);
            self.completions.post(work, usize::MAX, |wr_id, sg_list| {
                let mut request =
                    sys::ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list, num_sge: 1 };
                // SAFETY: the completion queue holds the buffer until the device is done with it.
                let status = unsafe {
                    sys::ibv_post_srq_recv(self.raw(), &raw mut request, &mut ptr::null_mut())
                };
                check("ibv_post_srq_recv", status)
            })?;
        }
        Ok(())
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_srq {
        self.raw.as_ptr()
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        // SAFETY: every queue pair that uses it holds it, so none is left.
        let destroy = |queue| _ = unsafe { sys::ibv_destroy_srq(queue) };
        self.completions.device().dispose(self.raw, destroy);
        // Without a queue pair, nothing can reach its buffers.
        self.completions.reclaim(true, &[&self.outstanding]);
    }
}
