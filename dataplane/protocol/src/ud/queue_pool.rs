//! A pool of empty queues that all peers share.
//!
//! Most peers are idle. A queue that another peer has just used is still in the processor's cache,
//! which a queue for each of thousands of peers would not be.

use std::{collections::VecDeque, mem};

/// More than the number of peers that are served in one turn.
const MAX_QUEUES: usize = 64;
/// A peer that has needed a longer queue keeps it, until it falls idle.
const MAX_CAPACITY: usize = 16;

pub(super) struct QueuePool<T>(Vec<VecDeque<T>>);

impl<T> Default for QueuePool<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> QueuePool<T> {
    pub(super) fn push_to(&mut self, queue: &mut VecDeque<T>, item: T) {
        if queue.capacity() == 0 {
            *queue = self.0.pop().unwrap_or_default();
        }
        queue.push_back(item);
    }

    pub(super) fn take_if_empty(&mut self, queue: &mut VecDeque<T>) {
        let is_spare = queue.is_empty() && (1..=MAX_CAPACITY).contains(&queue.capacity());
        if is_spare && self.0.len() < MAX_QUEUES {
            self.0.push(mem::take(queue));
        }
    }
}
