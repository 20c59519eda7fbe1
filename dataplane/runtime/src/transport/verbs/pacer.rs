//! Spreads the commands that wait for a device's firmware over the worker's turns.
//!
//! On an adapter, each creation or change of a queue pair takes about a millisecond. So in each turn
//! only one connection may take a step that has such commands. The others wait in order, and all other
//! traffic is served in between.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    iter,
    rc::{Rc, Weak},
};

use super::mailbox::Mailbox;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Turn {
    #[default]
    Free,
    /// For the connection with this sequence number.
    Reserved(u64),
    Taken,
}

#[derive(Default)]
pub(super) struct Pacer {
    turn: Cell<Turn>,
    /// Each connection is here at most once.
    waiting: RefCell<VecDeque<Weak<Mailbox>>>,
}

impl Pacer {
    /// Whether the connection may take a slow step now. If not, it is woken when it may.
    pub(super) fn admit(&self, mailbox: &Rc<Mailbox>) -> bool {
        let is_admitted = [Turn::Free, Turn::Reserved(mailbox.sequence)].contains(&self.turn.get());
        if is_admitted {
            self.turn.set(Turn::Taken);
        } else if !mailbox.awaits_turn.replace(true) {
            self.waiting.borrow_mut().push_back(Rc::downgrade(mailbox));
        }
        is_admitted
    }

    /// Gives a new turn to the connection that has waited longest.
    pub(super) fn begin_turn(&self) {
        let mut waiting = self.waiting.borrow_mut();
        let first = iter::from_fn(|| waiting.pop_front()).find_map(|mailbox| mailbox.upgrade());
        self.turn.set(first.as_ref().map_or(Turn::Free, |first| Turn::Reserved(first.sequence)));
        if let Some(first) = first {
            first.awaits_turn.set(false);
            first.wake();
        }
    }

    pub(super) fn waiting(&self) -> usize {
        self.waiting.borrow().len()
    }
}
