//! The daemons as the work sees them, wherever they run and however often they restart.

use std::{
    cell::{Cell, RefCell},
    fmt,
    rc::Rc,
    time::Instant,
};

use weft_proto::v1::{Listener, Policy, Transport};

use super::{messages::Ledger, tally::Tally};
use crate::harness::Api;

/// The soak has its network to itself, so its ports can be fixed.
pub(super) const PEER_PORT: u16 = 7461;
pub(super) const ECHO_PORT: u16 = 7471;
pub(super) const GATE_PORT: u16 = 7473;
pub(super) const UNUSED_PORT: u16 = 7474;

/// Rises when a daemon stops, and again when it is back.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(super) struct Generation(u32);

impl Generation {
    pub(super) fn is_restarting(self) -> bool {
        !self.0.is_multiple_of(2)
    }
}

pub(super) struct Node {
    pub(super) name: &'static str,
    pub(super) ip: &'static str,
    pub(super) restarts: bool,
    /// What the daemon's own counters are held to.
    pub(super) tally: Tally,
    api: RefCell<Api>,
    generation: Cell<Generation>,
}

impl Node {
    pub(super) fn steady(name: &'static str, ip: &'static str, api: Api) -> Rc<Self> {
        Rc::new(Self::new(name, ip, api))
    }

    pub(super) fn restarting(name: &'static str, ip: &'static str, api: Api) -> Rc<Self> {
        Rc::new(Self { restarts: true, ..Self::new(name, ip, api) })
    }

    fn new(name: &'static str, ip: &'static str, api: Api) -> Self {
        let (tally, generation) = Default::default();
        Self { name, ip, restarts: false, tally, api: api.into(), generation }
    }

    pub(super) fn api(&self) -> Api {
        self.api.borrow().clone()
    }

    pub(super) fn address(&self, port: u16) -> String {
        format!("{}:{port}", self.ip)
    }

    pub(super) fn generation(&self) -> Generation {
        self.generation.get()
    }

    /// Whether it was running when it had `generation`, and has not stopped since.
    pub(super) fn is_still(&self, generation: Generation) -> bool {
        self.generation() == generation && !generation.is_restarting()
    }

    pub(super) async fn restart(&self, stop_and_start: impl AsyncFnOnce() -> Api) {
        self.generation.set(Generation(self.generation().0 + 1));
        self.api.replace(stop_and_start().await);
        self.generation.set(Generation(self.generation().0 + 1));
    }

    pub(super) async fn listen(&self, transport: Transport) {
        for (name, port, policy) in
            [("echo", ECHO_PORT, Policy::Accept), ("gate", GATE_PORT, Policy::Manual)]
        {
            let listener = Listener {
                name: name.into(),
                address: self.address(port),
                transports: vec![transport.into()],
                policy: policy.into(),
                echo: true,
                ..Default::default()
            };
            self.api().listen(listener).await.unwrap();
        }
    }
}

/// The work that one node does with another.
pub(super) struct Link {
    pub(super) from: Rc<Node>,
    pub(super) to: Rc<Node>,
    pub(super) ledger: Ledger,
    /// When the latest of each that succeeded began.
    pub(super) echoed: Cell<Option<Instant>>,
    pub(super) delivered: Cell<Option<Instant>>,
}

impl Link {
    pub(super) fn new(from: &Rc<Node>, to: &Rc<Node>) -> Self {
        let (ledger, echoed, delivered) = Default::default();
        Self { from: from.clone(), to: to.clone(), ledger, echoed, delivered }
    }

    pub(super) async fn introduce(&self) {
        self.from.api().add_peer(self.to.name, &self.to.address(PEER_PORT)).await.unwrap();
    }

    pub(super) fn has_worked_since(&self, time: Instant) -> bool {
        self.echoed.get().min(self.delivered.get()) >= Some(time)
    }

    /// In pauses. Less is asked of a daemon that is not judged.
    pub(super) fn pace(&self) -> u32 {
        if self.from.restarts || self.to.restarts { 4 } else { 1 }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} to {}", self.from.name, self.to.name)
    }
}
