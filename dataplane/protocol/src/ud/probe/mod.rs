//! The probe mesh: a node visits a few of its peers at a time, and probes each from every rail.
//!
//! ```text
//! rota ─▶ visit ─ look up, identify, contact ─▶ a track for each rail ─ verdicts ─▶ window ─▶ report
//! ```
//!
//! What a node sends and keeps depends on its fan-out and its rails, and not on the size of the
//! cluster. A probe is never sent again. Its reply tells which of the probes before it
//! arrived, and so in which direction each of the others was lost.

mod config;
mod hearing;
mod prober;
mod report;
mod rota;
mod track;
mod visit;
mod window;

use std::{net::SocketAddr, time::Instant};

pub use self::{
    config::{MeshConfig, RailGroups, RailName, Target},
    report::{MeshReport, PathReport, RailReport, RoundTrips, Tally, Unreachable},
};
pub(super) use self::{hearing::Hearing, prober::Prober, track::Answer};
use super::{
    Failure, Identity,
    rail::{Rail, RailAddress, RailId, RemoteRail, Way},
};

/// What a prober needs of the engine that carries its probes.
pub(super) trait Carrier {
    /// The rails to probe from.
    fn rails(&self) -> Vec<Rail>;
    /// [`Prober::handle_lookup`] must follow.
    fn look_up(&mut self, target: &Target);
    /// Asks the node at an address for its name. [`Prober::handle_identity`] must follow.
    fn identify(&mut self, now: Instant, address: SocketAddr);
    /// Begins a session, or brings the one that there is up to date.
    fn contact(&mut self, now: Instant, peer: &Identity, address: SocketAddr) -> Contact;
    fn link(&self, peer: &str) -> Link<'_>;
    fn send(&mut self, now: Instant, peer: &str, way: Way, token: u32);
    /// Nothing sent to this address is being answered.
    fn doubt(&mut self, rail: RailId, address: RailAddress);
}

/// What came of asking for a session.
pub(super) enum Contact {
    Begun,
    /// The address is this node's own.
    Itself,
    /// Another address has the name too. The peer must be identified again.
    Pending,
    Failed(String),
}

/// How a node stands with a peer.
pub(super) enum Link<'a> {
    /// `session` tells one session from the next.
    Up { session: u32, rails: &'a [RemoteRail] },
    /// With the reason, once a dial has failed.
    Down(Option<&'a Failure>),
}

#[cfg(test)]
mod tests;
