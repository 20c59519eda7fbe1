use std::{
    ffi::c_int,
    mem,
    ptr::{self, NonNull},
    rc::Rc,
    slice,
    sync::Arc,
};

use rdma_sys::{self as sys, ibv_qp_attr_mask as mask, ibv_qp_state as state};

use super::{
    AddressHandle, Buffer, BufferPool, Completion, CompletionQueue, ProtectionDomain, WorkKind,
    completion::{ENTRY_LEN, Outstanding, Reservation, Work},
    send_queue::element_list,
};
use crate::error::{Error, Result, check, created};

/// The largest MTU that any port has.
pub const MAX_DATAGRAM: usize = 4096;
/// Every receive begins with room for a global route header, whether or not the packet had one.
const ROUTING_HEADER: usize = 40;
/// Sized for the largest MTU whatever the port's own, because a datagram that overruns its buffer
/// can fail the queue pair.
const RECEIVE_LEN: usize = (ROUTING_HEADER + MAX_DATAGRAM).next_multiple_of(64);
/// The most requests that one call hands to the device.
const CHAIN: usize = 32;

/// The first `len` bytes of a buffer, and where they go.
pub struct Datagram {
    pub buffer: Buffer,
    pub len: usize,
    pub destination: Rc<AddressHandle>,
    pub qp_number: u32,
    pub qkey: u32,
}

/// Where a queue pair is, and whose datagrams it takes.
#[derive(Clone, Copy, Debug)]
pub struct DatagramPort {
    pub number: u8,
    pub pkey_index: u16,
    pub qkey: u32,
}

impl Completion {
    /// The payload of a datagram that has arrived.
    pub fn datagram(&self) -> Option<&[u8]> {
        self.result().ok()?.get(ROUTING_HEADER..)
    }
}

/// An unreliable-datagram queue pair, with a completion queue and buffers of its own.
pub struct DatagramQueuePair {
    raw: NonNull<sys::ibv_qp>,
    sends: Rc<Outstanding>,
    receives: Rc<Outstanding>,
    send_buffers: Rc<BufferPool>,
    receive_buffers: Rc<BufferPool>,
    _reservation: Reservation,
    completions: Rc<CompletionQueue>,
    domain: Arc<ProtectionDomain>,
}

impl DatagramQueuePair {
    /// Ready to send, with all of its receives posted.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        port: DatagramPort,
        (sends, receives): (usize, usize),
    ) -> Result<Self> {
        let entries = (4 * sends).max(2 * receives);
        // A device rounds its completion queue up to a power of two.
        let needed = sends * MAX_DATAGRAM
            + receives * RECEIVE_LEN
            + (2 * entries + sends + receives) * ENTRY_LEN;
        let queue_pair =
            Self::create(domain, entries, sends, receives).map_err(|error| {
                match error.or_locked_memory(needed) {
                    Error::LockedMemory { allowed, .. } => {
                        Error::LockedMemory { call: "a UD queue pair", needed, allowed }
                    }
                    error => error,
                }
            })?;
        // SAFETY: the attributes are plain integers.
        let mut attributes: sys::ibv_qp_attr = unsafe { mem::zeroed() };
        (attributes.port_num, attributes.qkey) = (port.number, port.qkey);
        attributes.pkey_index = port.pkey_index;
        for (state, fields) in [
            (state::IBV_QPS_INIT, mask::IBV_QP_PKEY_INDEX | mask::IBV_QP_PORT | mask::IBV_QP_QKEY),
            (state::IBV_QPS_RTR, mask(0)),
            (state::IBV_QPS_RTS, mask::IBV_QP_SQ_PSN),
        ] {
            attributes.qp_state = state;
            let fields = (fields | mask::IBV_QP_STATE).0 as c_int;
            // SAFETY: the queue pair is alive, and the attributes are valid.
            check("ibv_modify_qp", unsafe {
                sys::ibv_modify_qp(queue_pair.raw.as_ptr(), &raw mut attributes, fields)
            })?;
        }
        queue_pair.refill()?;
        Ok(queue_pair)
    }

    fn create(
        domain: &Arc<ProtectionDomain>,
        entries: usize,
        sends: usize,
        receives: usize,
    ) -> Result<Self> {
        let completions = CompletionQueue::with_entries(&domain.device, entries)?;
        let _reservation = completions.reserve_receives(receives)?;
        let send_buffers = BufferPool::new(domain, MAX_DATAGRAM, sends)?;
        let receive_buffers = BufferPool::new(domain, RECEIVE_LEN, receives)?;
        // SAFETY: all zeros is a valid value: null pointers and empty capacities.
        let mut attributes: sys::ibv_qp_init_attr = unsafe { mem::zeroed() };
        (attributes.send_cq, attributes.recv_cq) = (completions.raw(), completions.raw());
        (attributes.cap.max_send_wr, attributes.cap.max_send_sge) = (sends as u32, 1);
        (attributes.cap.max_recv_wr, attributes.cap.max_recv_sge) = (receives as u32, 1);
        (attributes.qp_type, attributes.sq_sig_all) = (sys::ibv_qp_type::IBV_QPT_UD, 1);
        // SAFETY: the queue pair holds everything that the attributes point to.
        let raw = unsafe { sys::ibv_create_qp(domain.raw(), &raw mut attributes) };
        Ok(Self {
            raw: created("ibv_create_qp", raw)?,
            sends: Rc::default(),
            receives: Rc::default(),
            send_buffers,
            receive_buffers,
            _reservation,
            completions,
            domain: domain.clone(),
        })
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { self.raw.as_ref().qp_num }
    }

    /// Where its address handles must be made.
    pub fn domain(&self) -> &Arc<ProtectionDomain> {
        &self.domain
    }

    pub fn completions(&self) -> &CompletionQueue {
        &self.completions
    }

    /// There is one for each place in the send queue, so `None` means that it is full.
    pub fn send_buffer(&self) -> Option<Buffer> {
        self.send_buffers.take()
    }

    /// Posts the datagrams in order. After an error, the rest are dropped.
    pub fn send(&self, datagrams: impl IntoIterator<Item = Datagram>) -> Result<()> {
        let mut datagrams = datagrams.into_iter().peekable();
        while datagrams.peek().is_some() {
            // SAFETY: all zeros is a valid request, and a valid element.
            let (mut requests, mut elements): ([sys::ibv_send_wr; CHAIN], [sys::ibv_sge; CHAIN]) =
                unsafe { mem::zeroed() };
            let (mut count, mut held) = (0, Ok(()));
            for ((request, element), datagram) in
                requests.iter_mut().zip(&mut elements).zip(&mut datagrams)
            {
                held = self.prepare(datagram, request, element);
                if held.is_err() {
                    break;
                }
                count += 1;
            }
            // SAFETY: the completion queue holds each buffer and address handle until the device is
            // done with it.
            let post =
                |first, refused| unsafe { sys::ibv_post_send(self.raw.as_ptr(), first, refused) };
            let status =
                self.post_chain(&mut requests[..count], |it| (it.wr_id, &mut it.next), post);
            check("ibv_post_send", status).and(held)?;
        }
        Ok(())
    }

    /// Posts the receive buffers whose completions have been dropped.
    pub fn refill(&self) -> Result<()> {
        while self.receive_buffers.in_use() < self.receive_buffers.capacity() {
            // SAFETY: all zeros is a valid request, and a valid element.
            let (mut requests, mut elements): ([sys::ibv_recv_wr; CHAIN], [sys::ibv_sge; CHAIN]) =
                unsafe { mem::zeroed() };
            let mut count = 0;
            for (request, element) in requests.iter_mut().zip(&mut elements) {
                let Some(buffer) = self.receive_buffers.take() else { break };
                let work = Work::new(WorkKind::Receive, buffer, &self.receives);
                (request.wr_id, *element) = self.completions.hold(work, usize::MAX)?;
                (request.sg_list, request.num_sge) = (element, 1);
                count += 1;
            }
            // SAFETY: the completion queue holds each buffer until the device is done with it.
            let post =
                |first, refused| unsafe { sys::ibv_post_recv(self.raw.as_ptr(), first, refused) };
            let status =
                self.post_chain(&mut requests[..count], |it| (it.wr_id, &mut it.next), post);
            check("ibv_post_recv", status)?;
        }
        Ok(())
    }

    fn prepare(
        &self,
        datagram: Datagram,
        request: &mut sys::ibv_send_wr,
        element: &mut sys::ibv_sge,
    ) -> Result<()> {
        let Datagram { buffer, len, destination, qp_number, qkey } = datagram;
        // Providers do not check that a handle is their own.
        if !Arc::ptr_eq(&destination.domain, &self.domain) {
            return Err(Error::from_code("ibv_post_send", libc::EINVAL));
        }
        request.wr.ud =
            sys::ud_t { ah: destination.raw(), remote_qpn: qp_number, remote_qkey: qkey };
        let work = Work::new(WorkKind::Send, buffer, &self.sends);
        (request.wr_id, *element) =
            self.completions.hold(Work { _destination: Some(destination), ..work }, len)?;
        (request.sg_list, request.num_sge) = element_list(slice::from_mut(element));
        request.opcode = sys::ibv_wr_opcode::IBV_WR_SEND;
        Ok(())
    }

    /// Links the requests, posts them in one call, and releases the work of those that are refused.
    /// `parts` returns a request's id and its link.
    fn post_chain<R>(
        &self,
        requests: &mut [R],
        parts: fn(&mut R) -> (u64, &mut *mut R),
        post: impl FnOnce(*mut R, *mut *mut R) -> c_int,
    ) -> c_int {
        let (count, first, mut refused) = (requests.len(), requests.as_mut_ptr(), ptr::null_mut());
        for index in 1..count {
            // SAFETY: both are within the slice.
            unsafe { *parts(&mut *first.add(index - 1)).1 = first.add(index) };
        }
        let status = if count == 0 { 0 } else { post(first, &raw mut refused) };
        if status != 0 {
            for request in requests.iter_mut().skip_while(|request| !ptr::eq(*request, refused)) {
                self.completions.release(parts(request).0);
            }
        }
        status
    }
}

impl Drop for DatagramQueuePair {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, and its events are acknowledged as soon as they are read.
        self.domain.device.dispose(self.raw, |raw| _ = unsafe { sys::ibv_destroy_qp(raw) });
        // Its pools are its own, so nobody takes these buffers again. They are deregistered after
        // that, and only then unmapped.
        self.completions.reclaim(true, &[&self.sends, &self.receives]);
    }
}
