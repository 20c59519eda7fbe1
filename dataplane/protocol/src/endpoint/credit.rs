//! Credit-based flow control: how much a receiver lets its peer send.
//!
//! Credit is a limit on the total cost of all messages since the connection began. A connection
//! always has [`WINDOW`] bytes of its own. Beyond that it borrows from a budget that the worker's
//! connections share, so one connection can hold a large message while total memory stays bounded.

use std::{cell::Cell, rc::Rc};

use super::frame::Violation;

/// The credit that each side starts with. Part of the wire protocol.
///
/// Limit (Transfers): Size of the unread messages that a connection always has room for.
/// Past it: The connection borrows from `connections.receive_budget`.
pub(super) const WINDOW: u64 = 256 * 1024;
/// What a message costs beyond its bytes, so that empty ones are bounded too. Part of the wire protocol.
pub(super) const MESSAGE_COST: u64 = 128;

/// The memory that a worker's connections may borrow for unread messages.
#[derive(Clone, Debug)]
pub struct ReceiveBudget {
    total: u64,
    per_connection: u64,
    usage: Rc<BudgetUsage>,
}

#[derive(Debug, Default)]
struct BudgetUsage {
    live: Cell<u64>,
    ended: Cell<u64>,
}

impl ReceiveBudget {
    /// Limit (Transfers): Unread messages of all ended connections, in multiples of
    /// `connections.receive_budget`.
    /// Past it: Every listener rejects requests, and connects fail. Only the excess is charged to
    /// the budget of live connections, which keeps memory bounded.
    pub const ENDED_FACTOR: u64 = 2;

    pub fn new(total: u64, per_connection: u64) -> Self {
        Self { total, per_connection, usage: Rc::default() }
    }

    /// The bytes borrowed from the budget. This includes what ended connections hold beyond their
    /// allowance: otherwise each open connection could fill the budget in turn, and then end.
    pub fn used(&self) -> u64 {
        let room = self.total.saturating_mul(Self::ENDED_FACTOR);
        self.usage.live.get() + self.usage.ended.get().saturating_sub(room)
    }
}

/// What is waiting for the message that is arriving.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Demand {
    Nobody,
    /// An idle echo. It may overdraw the budget only if that is not overdrawn already, because the
    /// peer controls how many such messages there are.
    Echo,
    /// A posted receive. It may always overdraw the budget, or a full budget would deadlock.
    Receive,
}

pub(super) struct ReceiveWindow {
    budget: ReceiveBudget,
    borrowed: u64,
    /// Replaces `borrowed` once the window is closed.
    kept: u64,
    is_closed: bool,
    received: u64,
    consumed: u64,
    limit: u64,
    announced: u64,
    starved: bool,
}

impl ReceiveWindow {
    pub(super) fn new(budget: ReceiveBudget) -> Self {
        Self {
            budget,
            borrowed: 0,
            kept: 0,
            is_closed: false,
            received: 0,
            consumed: 0,
            limit: WINDOW,
            announced: WINDOW,
            starved: false,
        }
    }

    /// Checks that the peer has the credit for `cost` more bytes.
    pub(super) fn check(&self, cost: u64) -> Result<(), Violation> {
        if cost > self.room() { Err(Violation::OverCredit) } else { Ok(()) }
    }

    pub(super) fn room(&self) -> u64 {
        self.limit.saturating_sub(self.received)
    }

    /// The total cost received. It rises whenever a message makes progress.
    pub(super) fn received(&self) -> u64 {
        self.received
    }

    pub(super) fn on_received(&mut self, cost: u64) {
        self.received += cost;
    }

    pub(super) fn on_consumed(&mut self, cost: u64) {
        self.consumed += cost;
        self.update_usage();
    }

    /// Whether unread messages fill the connection's own window. A raw peer knows no credit, so it
    /// is then stopped by not reading.
    pub(super) fn is_full(&self) -> bool {
        self.held() >= WINDOW
    }

    /// The cost of what has arrived and has not been consumed.
    pub(super) fn held(&self) -> u64 {
        self.received - self.consumed
    }

    /// Whether the peer is blocked because other connections are using the budget.
    pub(super) fn is_starved(&self) -> bool {
        self.starved
    }

    /// Whether borrowed credit covers all `missing` bytes. A rendezvous cannot start with less.
    pub(super) fn has_reserved(&self, missing: u64) -> bool {
        self.borrowed > 0 && self.room() >= missing
    }

    /// Raises the limit if the peer is near it. `missing` is the rest of the message that is arriving.
    pub(super) fn replenish(&mut self, missing: u64, demand: Demand) {
        self.starved = false;
        let message_end = self.received + missing;
        if self.limit >= message_end + WINDOW / 2 {
            return;
        }
        let own = self.consumed + WINDOW;
        let used_by_others = self.budget.used() - self.borrowed;
        let spare = self.budget.total.saturating_sub(used_by_others);
        let affordable = own.saturating_add(spare.min(self.budget.per_connection));
        let overdraw = match demand {
            Demand::Nobody => false,
            Demand::Echo => used_by_others <= self.budget.total,
            Demand::Receive => true,
        };
        // Never borrow for only part of a message: many partial messages could exhaust the budget
        // and deadlock.
        let limit = match affordable >= message_end {
            true => affordable.min(message_end + WINDOW),
            false if overdraw => message_end,
            false => own,
        };
        self.limit = self.limit.max(limit);
        self.update_usage();
        let stopped = self.limit < message_end + if missing == 0 { MESSAGE_COST } else { 0 };
        self.starved = stopped && used_by_others > 0;
    }

    pub(super) fn has_risen(&self) -> bool {
        self.limit > self.announced
    }

    /// The limit to tell the peer, if it has risen.
    pub(super) fn poll_announcement(&mut self) -> Option<u64> {
        self.has_risen().then(|| {
            self.announced = self.limit;
            self.limit
        })
    }

    /// Called when nothing more will arrive. Keeps only the budget that unread messages use.
    pub(super) fn close(&mut self, discarded: u64) {
        self.received -= discarded;
        self.is_closed = true;
        (self.limit, self.announced, self.starved) = (self.received, self.received, false);
        self.update_usage();
    }

    fn update_usage(&mut self) {
        self.borrow(self.limit.saturating_sub(self.consumed + WINDOW));
    }

    fn borrow(&mut self, amount: u64) {
        let BudgetUsage { live, ended } = &*self.budget.usage;
        let (borrowed, kept) = if self.is_closed { (0, amount) } else { (amount, 0) };
        live.set(live.get() - self.borrowed + borrowed);
        ended.set(ended.get() - self.kept + kept);
        (self.borrowed, self.kept) = (borrowed, kept);
    }
}

impl Drop for ReceiveWindow {
    fn drop(&mut self) {
        self.borrow(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ended_connections_leave_the_budget_free_until_their_own_room_is_full() {
        const TOTAL: u64 = 4 * WINDOW;
        const COST: u64 = TOTAL + WINDOW;
        let budget = ReceiveBudget::new(TOTAL, TOTAL);
        let mut ended = Vec::new();
        for lent_after in [0, 0, TOTAL] {
            let mut window = ReceiveWindow::new(budget.clone());
            window.replenish(COST, Demand::Nobody);
            assert_eq!((window.room(), budget.used()), (COST, TOTAL));
            window.on_received(COST);
            window.close(0);
            assert_eq!(budget.used(), lent_after);
            ended.push(window);
        }
        let mut late = ReceiveWindow::new(budget.clone());
        late.replenish(COST, Demand::Nobody);
        assert!(late.is_starved());
        ended[0].on_consumed(COST);
        late.replenish(COST, Demand::Nobody);
        assert_eq!(late.room(), COST);
    }
}
