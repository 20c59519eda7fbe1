//! Keeps the I/O engines of closed connections, with their buffers, for the next ones.

use super::{StreamProtocol, io::IoEngine};

/// One protocol's pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStatus {
    /// Engines that temporary connections are using.
    pub lent: usize,
    /// Engines that are idle in the pool.
    pub idle: usize,
    /// Engines made so far, because none was idle.
    pub created: u64,
    /// Times that an idle engine was reused.
    pub reused: u64,
}

pub(super) struct Pool {
    protocol: StreamProtocol,
    idle: Vec<IoEngine>,
    /// The fewest idle engines since the last trim. That many were not needed.
    unneeded: usize,
    status: PoolStatus,
}

impl Pool {
    pub(super) fn new(protocol: StreamProtocol) -> Self {
        Self { protocol, idle: Vec::new(), unneeded: 0, status: PoolStatus::default() }
    }

    pub(super) fn lend(&mut self) -> IoEngine {
        let engine = self.idle.pop();
        self.unneeded = self.unneeded.min(self.idle.len());
        self.status.lent += 1;
        *if engine.is_some() { &mut self.status.reused } else { &mut self.status.created } += 1;
        engine.unwrap_or_else(|| IoEngine::new(self.protocol))
    }

    pub(super) fn take_back(&mut self, mut engine: IoEngine) {
        engine.clear();
        self.status.lent -= 1;
        self.idle.push(engine);
    }

    pub(super) fn trim(&mut self) {
        self.idle.drain(..self.unneeded);
        self.idle.shrink_to_fit();
        self.unneeded = self.idle.len();
    }

    pub(super) fn status(&self) -> PoolStatus {
        PoolStatus { idle: self.idle.len(), ..self.status }
    }
}
