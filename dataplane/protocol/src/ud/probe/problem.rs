//! Why a peer cannot be probed, and which peers are away on purpose.
//!
//! Probes to a peer that is silent or not listening are lost, and those to a stalled one are not.
//! None are sent to a peer that has left, has another key or cannot be resolved.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{UnreachableCause, schedule::Member};
use crate::ud::{
    Failure, Refusal,
    failure::{NO_ANSWER, NOT_READING},
};

/// Long enough for a large server to reboot. A node that stays away for longer needs looking at.
const DEPARTURE_LIFE: Duration = Duration::from_secs(20 * 60);
/// Limit (The mesh): Peers that are known to have left.
/// Past it: Further ones are reported as not listening or silent.
const MAX_DEPARTURES: usize = 65_536;

/// The system's words for a dial that reached no host.
const NO_HOST: [&str; 4] =
    ["No route to host", "Network is unreachable", "Host is down", "Connection timed out"];

#[derive(Clone)]
pub(super) struct Problem {
    pub cause: UnreachableCause,
    pub text: String,
    /// Set if the peer's streams failed.
    pub failure: Option<Failure>,
}

impl Problem {
    pub(super) fn new(cause: UnreachableCause, text: impl Into<String>) -> Self {
        Self { cause, text: text.into(), failure: None }
    }

    pub(super) fn of(failure: &Failure) -> Self {
        let cause = match failure {
            Failure::Unreachable(error) => match &**error {
                "Connection refused" => UnreachableCause::NotListening,
                NOT_READING => UnreachableCause::Stalled,
                NO_ANSWER => UnreachableCause::Silent,
                error if NO_HOST.contains(&error) => UnreachableCause::Silent,
                _ => UnreachableCause::Other,
            },
            Failure::Refused(Refusal::NoCommonKey | Refusal::WrongKey) | Failure::Impostor => {
                UnreachableCause::WrongKey
            }
            _ => UnreachableCause::Other,
        };
        Self { cause, text: failure.to_string(), failure: Some(failure.clone()) }
    }
}

pub(super) struct Departure {
    pub time: Instant,
    pub epoch: u64,
    address: SocketAddr,
}

/// The peers whose daemons have said that they stop, and have not been seen since.
#[derive(Default)]
pub(super) struct Departures {
    by_name: BTreeMap<Arc<str>, Departure>,
    /// For a listed node that has probed this one, and has had no turn of its own.
    names: BTreeMap<SocketAddr, Arc<str>>,
}

impl Departures {
    pub(super) fn insert(
        &mut self,
        time: Instant,
        (name, epoch): (&Arc<str>, u64),
        address: SocketAddr,
    ) {
        self.remove(name);
        if self.by_name.len() < MAX_DEPARTURES {
            self.by_name.insert(name.clone(), Departure { time, epoch, address });
            self.names.insert(address, name.clone());
        }
    }

    /// A daemon of this name runs. The one that left may still be heard for a moment.
    pub(super) fn handle_sighting(&mut self, name: &str, epoch: u64) {
        if self.by_name.get(name).is_some_and(|departure| departure.epoch != epoch) {
            self.remove(name);
        }
    }

    pub(super) fn find(&self, now: Instant, member: &Member) -> Option<(&Arc<str>, &Departure)> {
        let name = member.name.as_ref().or_else(|| self.names.get(&member.address?))?;
        self.by_name.get_key_value(name).filter(|(_, it)| now < it.time + DEPARTURE_LIFE)
    }

    fn remove(&mut self, name: &str) {
        if let Some(departure) = self.by_name.remove(name) {
            self.names.remove(&departure.address);
        }
    }
}
