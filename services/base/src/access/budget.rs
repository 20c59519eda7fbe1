//! Limits the memory that calls hold, per caller and in total: call state, requests and unread responses.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tonic::body::Body;

use crate::{
    body::{self, Filter, Next},
    error::{ApiError, CommonReason, failure},
};

/// Per caller. It exceeds the node's budget for large payloads, and fits a call to each of 80,000 peers.
///
/// Limit (gRPC calls): Memory per caller.
/// Past it: `SEND_BUDGET_EXHAUSTED`. A payload that has been received, or the response to a change,
/// is still delivered.
const BUDGET: usize = 640 << 20;
/// For all callers, since one person can have many uids, certificates or addresses.
///
/// Limit (gRPC calls): Memory of all callers.
/// Past it: `SEND_BUDGET_EXHAUSTED`, with the same exceptions as for one caller
const TOTAL_BUDGET: usize = 2 << 30;
/// Reserved in `TOTAL_BUDGET` for root and the daemon's user, so that others cannot lock them out.
///
/// Limit (gRPC calls): Memory that is reserved for root and weftd's user, out of that of all
/// callers.
/// Past it: Other callers get `SEND_BUDGET_EXHAUSTED` when only this much is left.
const KEPT_FOR_PRIVILEGED: usize = 256 << 20;
/// Reserved in each limit for calls and small items, so that large items cannot starve them.
///
/// Limit (gRPC calls): Memory that is reserved for small calls, out of each memory limit.
/// Past it: Large messages get `SEND_BUDGET_EXHAUSTED` when only this much is left.
const KEPT_FOR_SMALL: usize = 64 << 20;
const SMALL_ITEM: usize = 64 << 10;
/// Roughly the memory of an idle call.
///
/// Limit (gRPC calls): Memory that an open call counts as, besides its largest request message and
/// its unread responses.
/// Past it: The memory limits apply to the sum.
const CALL_COST: usize = 8 << 10;
/// gRPC's flag and length.
pub(crate) const ITEM_HEADER_BYTES: usize = 5;

/// gRPC's usual limit on one item of a request.
///
/// Limit (gRPC calls): Size of one request message.
/// Past it: `OUT_OF_RANGE`, or `INVALID_ARGUMENT` if it is part of a payload
pub const MAX_ITEM: usize = 4 << 20;

/// The bytes that all callers hold.
#[derive(Default)]
pub(crate) struct Total(AtomicUsize);

/// One caller's memory budget.
pub(crate) struct Budget {
    held: AtomicUsize,
    total: Arc<Total>,
    /// How far this caller may raise the total.
    total_limit: usize,
}

impl Budget {
    pub(crate) fn ordinary(total: &Arc<Total>) -> Self {
        Self { total_limit: TOTAL_BUDGET - KEPT_FOR_PRIVILEGED, ..Self::privileged(total) }
    }

    pub(crate) fn privileged(total: &Arc<Total>) -> Self {
        Self { held: 0.into(), total: total.clone(), total_limit: TOTAL_BUDGET }
    }

    /// Fails unless `kept` bytes would remain under both limits. With `None`, it may exceed them.
    fn take(&self, bytes: usize, kept: Option<usize>) -> Result<(), ApiError> {
        let [own, all] = [&self.held, &self.total.0].map(|it| it.fetch_add(bytes, Relaxed) + bytes);
        let (whose, limit) = match kept {
            Some(kept) if own + kept > BUDGET => ("this caller's", BUDGET - kept),
            Some(kept) if all + kept > self.total_limit => {
                ("all callers'", self.total_limit - kept)
            }
            _ => return Ok(()),
        };
        self.give_back(bytes);
        let message = format!(
            "{whose} open calls, with their requests and unread responses, hold all of the {} MiB \
             that they may; nothing was sent",
            limit >> 20
        );
        Err(failure(CommonReason::SendBudgetExhausted, message, &[]))
    }

    fn give_back(&self, bytes: usize) {
        self.held.fetch_sub(bytes, Relaxed);
        self.total.0.fetch_sub(bytes, Relaxed);
    }
}

/// Bytes charged to a budget, and returned on drop.
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: AtomicUsize,
}

/// What happens to a response that finds its caller's budget spent.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Overdraft {
    /// The client can ask for the response again.
    Refused,
    /// The response is a payload or reports a change, and must not be lost.
    Allowed,
}

impl Charge {
    pub(crate) fn for_call(budget: &Arc<Budget>) -> Result<Arc<Self>, ApiError> {
        let charge = Self { budget: budget.clone(), bytes: 0.into() };
        charge.add(CALL_COST, Some(0)).map(|()| Arc::new(charge))
    }

    /// Charges `bytes` to the same budget, until they have been written.
    pub(crate) fn for_response(
        &self,
        bytes: Bytes,
        overdraft: Overdraft,
    ) -> Result<Bytes, ApiError> {
        let charge = Self { budget: self.budget.clone(), bytes: 0.into() };
        charge
            .add(bytes.len(), (overdraft == Overdraft::Refused).then(|| kept_from(bytes.len())))?;
        Ok(Bytes::from_owner(Unsent { bytes, _charge: charge }))
    }

    fn add(&self, bytes: usize, kept: Option<usize>) -> Result<(), ApiError> {
        self.budget.take(bytes, kept)?;
        self.bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.give_back(*self.bytes.get_mut());
    }
}

fn kept_from(item_bytes: usize) -> usize {
    if item_bytes > SMALL_ITEM { KEPT_FOR_SMALL } else { 0 }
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
pub(crate) enum Keeps {
    Largest,
    All,
}

/// Charges for each item of a request once its length is known, since the decoder then allocates it all.
pub(crate) struct Metered {
    charge: Arc<Charge>,
    keeps: Keeps,
    charged: usize,
    header: [u8; ITEM_HEADER_BYTES],
    header_filled: usize,
    /// The bytes left in the current item.
    remaining: usize,
}

impl Metered {
    pub(crate) fn new(charge: Arc<Charge>, keeps: Keeps) -> Self {
        let (charged, header, header_filled, remaining) = Default::default();
        Self { charge, keeps, charged, header, header_filled, remaining }
    }

    fn follow(&mut self, mut bytes: &[u8]) -> Result<(), ApiError> {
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

    fn charge_for_item(&mut self) -> Result<(), ApiError> {
        let kept = match self.keeps {
            Keeps::Largest => self.charged.max(self.remaining),
            Keeps::All => self.charged + ITEM_HEADER_BYTES + self.remaining,
        };
        // The call itself refuses a larger item.
        let kept = kept.min(MAX_ITEM);
        if kept > self.charged {
            self.charge.add(kept - self.charged, Some(kept_from(kept)))?;
            self.charged = kept;
        }
        Ok(())
    }
}

impl Filter for Metered {
    fn poll_next(&mut self, body: &mut Body, cx: &mut Context<'_>) -> Poll<Next> {
        let frame = ready!(body::poll(body, cx));
        Poll::Ready(frame.map(|frame| {
            let frame = frame?;
            frame.data_ref().map_or(Ok(()), |bytes| self.follow(bytes))?;
            Ok(frame)
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::iter::from_fn;

    use super::*;

    fn alone() -> Arc<Budget> {
        Arc::new(Budget::ordinary(&Arc::default()))
    }

    fn item(length: usize) -> Vec<u8> {
        [&[0][..], &(length as u32).to_be_bytes(), &vec![0xff; length]].concat()
    }

    #[test]
    fn a_request_costs_what_its_call_keeps_however_it_is_cut() {
        let bytes = [300, 0, 1000, 20].map(item).concat();
        for (keeps, cost) in [(Keeps::Largest, 1000), (Keeps::All, bytes.len())] {
            for size in [1, 3, 7, 2000] {
                let budget = alone();
                let mut request = Metered::new(Charge::for_call(&budget).unwrap(), keeps);
                bytes.chunks(size).for_each(|chunk| request.follow(chunk).unwrap());
                assert_eq!(budget.held.load(Relaxed), CALL_COST + cost);
                drop(request);
                assert_eq!(budget.held.load(Relaxed), 0);
            }
        }
    }

    #[test]
    fn unread_responses_stop_large_ones_first_then_calls_and_never_a_payload() {
        let (budget, large) = (alone(), Bytes::from(vec![0; 1 << 20]));
        let call = Charge::for_call(&budget).unwrap();
        let respond = |overdraft| call.for_response(large.clone(), overdraft).ok();
        let unread: Vec<_> = from_fn(|| respond(Overdraft::Refused)).take(1000).collect();
        assert_eq!(unread.len(), ((BUDGET - KEPT_FOR_SMALL) >> 20) - 1);
        let calls: Vec<_> = from_fn(|| Charge::for_call(&budget).ok()).take(100_000).collect();
        assert_eq!(calls.len(), (KEPT_FOR_SMALL + large.len()) / CALL_COST - 1);
        assert!(respond(Overdraft::Allowed).is_some());
        drop((unread, calls));
        assert_eq!(budget.held.load(Relaxed), CALL_COST);
    }

    #[test]
    fn many_callers_share_one_total_whose_end_is_for_the_privileged() {
        let total = Arc::default();
        let calls = |budget: fn(&Arc<Total>) -> Budget| {
            let callers = (0..5).map(|_| Arc::new(budget(&total)));
            Vec::from_iter(callers.flat_map(|it| from_fn(move || Charge::for_call(&it).ok())))
        };
        let (ordinary, privileged) = (calls(Budget::ordinary), calls(Budget::privileged));
        assert_eq!(ordinary.len() * CALL_COST, TOTAL_BUDGET - KEPT_FOR_PRIVILEGED);
        assert_eq!(privileged.len() * CALL_COST, KEPT_FOR_PRIVILEGED);
        let refusal = Charge::for_call(&Arc::new(Budget::privileged(&total))).err().unwrap();
        assert!(refusal.message().starts_with("all callers' open calls"), "{refusal:?}");
        drop((ordinary, privileged));
        assert_eq!(total.0.load(Relaxed), 0);
    }
}
