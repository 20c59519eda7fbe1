//! Bounds the memory that one caller's calls hold: the calls themselves, their requests, and the
//! responses that it has yet to read.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::Frame;
use tonic::{Code, Status, body::Body};

use crate::grpc::{error::failure, payload::MAX_ITEM};

/// More than the node allows all large payloads, and a call for each of 80,000 peers.
const BUDGET: usize = 640 << 20;
/// The end of it is for calls and their small items, so that large ones do not stop those.
const KEPT_FOR_SMALL: usize = 64 << 20;
const SMALL_ITEM: usize = 64 << 10;
/// About what an idle call takes.
const CALL_COST: usize = 8 << 10;
/// gRPC's flag and length.
pub(super) const ITEM_HEADER_BYTES: usize = 5;

/// The bytes that are held.
#[derive(Default)]
pub(super) struct Budget(AtomicUsize);

/// A part of a budget, which goes back when this is dropped.
pub(super) struct Charge {
    budget: Arc<Budget>,
    bytes: AtomicUsize,
}

/// What happens to a response that finds its caller's budget spent.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Overdraft {
    /// It can be asked for again.
    Refused,
    /// It is a payload, or tells of a change, and must not be lost.
    Allowed,
}

impl Charge {
    pub(super) fn for_call(budget: &Arc<Budget>) -> Result<Arc<Self>, Status> {
        let charge = Self { budget: budget.clone(), bytes: 0.into() };
        charge.add(CALL_COST, BUDGET).map(|()| Arc::new(charge))
    }

    /// Charges `bytes` to the same budget, until they have been written.
    pub(super) fn for_response(&self, bytes: Bytes, overdraft: Overdraft) -> Result<Bytes, Status> {
        let charge = Self { budget: self.budget.clone(), bytes: 0.into() };
        let limit = if overdraft == Overdraft::Allowed { usize::MAX } else { limit(bytes.len()) };
        charge.add(bytes.len(), limit)?;
        Ok(Bytes::from_owner(Unsent { bytes, _charge: charge }))
    }

    fn add(&self, bytes: usize, limit: usize) -> Result<(), Status> {
        if self.budget.0.fetch_add(bytes, Relaxed) + bytes <= limit {
            self.bytes.fetch_add(bytes, Relaxed);
            return Ok(());
        }
        self.budget.0.fetch_sub(bytes, Relaxed);
        let message = format!(
            "this caller's open calls, with their requests and unread responses, hold all of the \
             {} MiB that they may; nothing was sent",
            limit >> 20
        );
        Err(failure(Code::ResourceExhausted, "SEND_BUDGET_EXHAUSTED", message, &[]))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(*self.bytes.get_mut(), Relaxed);
    }
}

fn limit(item_bytes: usize) -> usize {
    if item_bytes > SMALL_ITEM { BUDGET - KEPT_FOR_SMALL } else { BUDGET }
}

struct Unsent {
    bytes: Bytes,
    _charge: Charge,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// What a call keeps of its request's items.
#[derive(Clone, Copy)]
pub(super) enum Keeps {
    Largest,
    All,
}

/// A request, charged for each item as soon as its length is known: the decoder then makes room
/// for all of it.
pub(super) struct Metered {
    body: Body,
    charge: Arc<Charge>,
    keeps: Keeps,
    charged: usize,
    header: [u8; ITEM_HEADER_BYTES],
    header_filled: usize,
    /// Of the item whose header came last.
    remaining: usize,
}

impl Metered {
    pub(super) fn new(body: Body, charge: Arc<Charge>, keeps: Keeps) -> Self {
        let (charged, header, header_filled, remaining) = Default::default();
        Self { body, charge, keeps, charged, header, header_filled, remaining }
    }

    fn follow(&mut self, mut bytes: &[u8]) -> Result<(), Status> {
        loop {
            let skipped = self.remaining.min(bytes.len());
            self.remaining -= skipped;
            let Some((&byte, rest)) = bytes[skipped..].split_first() else { return Ok(()) };
            (self.header[self.header_filled], bytes) = (byte, rest);
            self.header_filled = (self.header_filled + 1) % ITEM_HEADER_BYTES;
            if self.header_filled == 0 {
                let [_, length @ ..] = self.header;
                self.remaining = u32::from_be_bytes(length) as usize;
                self.charge_for_item()?;
            }
        }
    }

    fn charge_for_item(&mut self) -> Result<(), Status> {
        let kept = match self.keeps {
            Keeps::Largest => self.charged.max(self.remaining),
            Keeps::All => self.charged + ITEM_HEADER_BYTES + self.remaining,
        };
        // The call refuses more than this by itself.
        let kept = kept.min(MAX_ITEM);
        if kept > self.charged {
            self.charge.add(kept - self.charged, limit(kept))?;
            self.charged = kept;
        }
        Ok(())
    }
}

impl http_body::Body for Metered {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        Poll::Ready(frame.map(|frame| {
            let frame = frame?;
            frame.data_ref().map_or(Ok(()), |bytes| self.follow(bytes)).map(|()| frame)
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

#[cfg(test)]
mod tests {
    use std::iter::from_fn;

    use super::*;

    fn item(length: usize) -> Vec<u8> {
        [&[0][..], &(length as u32).to_be_bytes(), &vec![0xff; length]].concat()
    }

    #[test]
    fn a_request_costs_what_its_call_keeps_however_it_is_cut() {
        let bytes = [300, 0, 1000, 20].map(item).concat();
        for (keeps, cost) in [(Keeps::Largest, 1000), (Keeps::All, bytes.len())] {
            for size in [1, 3, 7, 2000] {
                let budget = Arc::default();
                let mut request =
                    Metered::new(Body::empty(), Charge::for_call(&budget).unwrap(), keeps);
                bytes.chunks(size).for_each(|chunk| request.follow(chunk).unwrap());
                assert_eq!(budget.0.load(Relaxed), CALL_COST + cost);
                drop(request);
                assert_eq!(budget.0.load(Relaxed), 0);
            }
        }
    }

    #[test]
    fn unread_responses_stop_large_ones_first_then_calls_and_never_a_payload() {
        let (budget, large) = (Arc::default(), Bytes::from(vec![0; 1 << 20]));
        let call = Charge::for_call(&budget).unwrap();
        let respond = |overdraft| call.for_response(large.clone(), overdraft).ok();
        let unread: Vec<_> = from_fn(|| respond(Overdraft::Refused)).take(1000).collect();
        assert_eq!(unread.len(), ((BUDGET - KEPT_FOR_SMALL) >> 20) - 1);
        let calls: Vec<_> = from_fn(|| Charge::for_call(&budget).ok()).take(100_000).collect();
        assert_eq!(calls.len(), (KEPT_FOR_SMALL + large.len()) / CALL_COST - 1);
        assert!(respond(Overdraft::Allowed).is_some());
        drop((unread, calls));
        assert_eq!(budget.0.load(Relaxed), CALL_COST);
    }
}
