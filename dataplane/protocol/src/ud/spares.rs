//! Empty queues, for whichever peer needs one next.
//!
//! Most peers have nothing under way. A queue that one of them has just used is still in the
//! processor's cache, where thousands of their own would not be.

use std::{collections::VecDeque, mem};

/// More peers than are served in one turn.
const MAX_SPARES: usize = 64;
/// A peer that has needed a longer queue keeps it, until it falls idle.
const MAX_CAPACITY: usize = 16;

pub(super) struct Spares<T>(Vec<VecDeque<T>>);

impl<T> Default for Spares<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Spares<T> {
    pub(super) fn push_to(&mut self, queue: &mut VecDeque<T>, item: T) {
        if queue.capacity() == 0 {
            *queue = self.0.pop().unwrap_or_default();
        }
        queue.push_back(item);
    }

    pub(super) fn take_if_empty(&mut self, queue: &mut VecDeque<T>) {
        let is_spare = queue.is_empty() && (1..=MAX_CAPACITY).contains(&queue.capacity());
        if is_spare && self.0.len() < MAX_SPARES {
            self.0.push(mem::take(queue));
        }
    }
}
