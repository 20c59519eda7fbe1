//! The probe mesh: a node probes a few of its peers at a time, each from every rail.
//!
//! ```text
//! schedule ─▶ turn ─ look up, identify, contact ─▶ a path for each rail ─ results ─▶ window ─▶ report
//!                                             pairing ◀─ answers ─┴─▶ health ─▶ evidence
//! ```
//!
//! What a node sends and reports depends on its fan-out and its rails, and not on the size of the
//! cluster. A probe is never sent again. Its reply tells which of the probes before it
//! arrived, and so in which direction each of the others was lost.

mod config;
mod evidence;
mod health;
mod history;
mod host_check;
mod pairing;
mod path;
mod prober;
mod problem;
mod report;
mod schedule;
mod sizes;
mod stalls;
mod turn;
mod window;

use std::{net::SocketAddr, time::Instant};

pub use self::{
    config::{MeshConfig, RailGroups, RailName, Target},
    evidence::{PathEvidence, PeerStanding, RailEvidence, Results, Standing},
    report::{
        MeshReport, PathReport, Probing, RailReport, RoundTrips, Tally, Unreachable,
        UnreachableCause,
    },
};
pub(super) use self::{health::Standings, history::ProbeHistory, path::Answer, prober::Prober};
use super::{
    Failure, Identity,
    rail::{Rail, RailAddress, RailId, RailPair, RemoteRail},
};

/// The operations that the prober needs from the engine.
pub(super) trait ProbeTransport {
    /// The rails to probe from.
    fn rails(&self) -> Vec<Rail>;
    /// Resolves a host name. [`Prober::handle_lookup`] must follow.
    fn look_up(&mut self, target: &Target);
    /// Asks the node at an address for its name. [`Prober::handle_identity`] must follow.
    fn identify(&mut self, now: Instant, address: SocketAddr);
    /// Starts a session, or updates the existing one.
    fn contact(&mut self, now: Instant, peer: &Identity, address: SocketAddr) -> Contact;
    fn link(&self, peer: &str) -> Link<'_>;
    /// Pads the probe to `size`.
    fn send(&mut self, now: Instant, peer: &str, rails: RailPair, token: u32, size: u16);
    /// Reports that a peer answers neither probes nor dials.
    fn report_unreachable(&mut self, now: Instant, peer: &str, failure: &Failure);
    /// Reports whether this node has reached no peer since `since`.
    fn report_cut_off(&mut self, since: Option<Instant>);
    /// Reports that probes to this address are not being answered.
    fn report_silence(&mut self, rail: RailId, address: RailAddress);
}

/// The result of asking for a session.
pub(super) enum Contact {
    Begun,
    /// The address is this node's own.
    Itself,
    /// Another address has the name too. The peer must be identified again.
    Pending,
    Failed(String),
}

/// The state of the session with a peer.
pub(super) enum Link<'a> {
    /// `session` is different for each session, and `epoch` for each start of the peer.
    Up { session: u32, epoch: u64, rails: &'a [RemoteRail] },
    /// Has the reason once a dial has failed.
    Down(Option<&'a Failure>),
}

#[cfg(test)]
mod tests;
