//! Tracks the current addresses of a port and of its subnet manager.
//!
//! There are two sources. A scan reads sysfs, which a simulator never updates. A probe queries the
//! port itself, and is for ports that raise no events. Events and timeouts only trigger another
//! reading, so their order does not matter.

mod port_info;

use std::{
    mem,
    time::{Duration, Instant},
};

pub use self::port_info::{PERMISSIVE_LID, SMP_CLASS, SMP_CLASS_VERSION, is_smp};
use super::{Lid, MAD_SIZE};

/// How long a probe's reply may take, and the shortest time between probes.
pub const PROBE_TIMEOUT: Duration = Duration::from_millis(250);
/// The time between routine probes. An idle port's cache must learn of address changes too.
const IDLE_INTERVAL: Duration = Duration::from_secs(2);
/// A port that is protected by an M_Key ignores each probe, and may report it to the subnet
/// manager. So after this many failures in a row, each further one doubles the time between probes,
/// up to over an hour.
const FAILURES_BEFORE_BACKOFF: u32 = 3;
const MAX_DOUBLINGS: u32 = 14;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PortState {
    #[default]
    Down,
    /// The link is up, and no subnet manager has finished configuring it.
    Initializing,
    Active,
}

/// A port's state and addresses, as its subnet manager has configured them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Location {
    pub state: PortState,
    pub lid: Lid,
    pub lmc: u8,
    pub sm_lid: Lid,
    pub sm_sl: u8,
}

struct Probe {
    sent: Instant,
    /// The probe was requested and not routine, so a scan must replace it if it fails.
    check_requested: bool,
}

/// Whether a scan that finds no change can stand in for failed probes.
#[derive(Clone, Copy, Default, PartialEq)]
enum Sysfs {
    #[default]
    Trusted,
    /// A scan that began at this time contradicted the probe before it. The port may have moved back.
    Doubted(Instant),
    /// The probe after that scan contradicted it too.
    Frozen,
}

/// After any input, read `location`, drain `poll_probe` and then `poll_scan`, and come back at
/// `poll_timeout`.
#[derive(Default)]
pub struct Locator {
    location: Location,
    /// When the reading that gave `location` began. One that began earlier is out of date.
    read: Option<Instant>,
    /// The last result from sysfs. While probes work, it is used only when it changes.
    scanned: Option<Location>,
    sysfs: Sysfs,
    /// When the last probe was sent, or probing began. `None` for a port that is not probed.
    probed: Option<Instant>,
    probe: Option<Probe>,
    transaction: u32,
    failures: u32,
    check_requested: bool,
    wants_scan: bool,
}

impl Locator {
    pub fn location(&self) -> Location {
        self.location
    }

    /// Starts or stops the probes.
    pub fn set_probing(&mut self, now: Instant, probing: bool) {
        if probing != self.probed.is_some() {
            (self.probed, self.probe, self.failures) = (probing.then_some(now), None, 0);
        }
    }

    /// The port has reported a change. Only a scan reads its P_Keys and its GID.
    pub fn handle_event(&mut self) {
        (self.check_requested, self.wants_scan) = (true, true);
    }

    /// The SA is not answering, so the subnet manager may have moved.
    pub fn handle_sa_timeout(&mut self) {
        self.check_requested = true;
        self.wants_scan |= self.probed.is_none() || self.failures > 0;
    }

    pub fn handle_scan(&mut self, began: Instant, found: Location) {
        let is_new = self.scanned != Some(found);
        if is_new {
            self.sysfs = Sysfs::Trusted;
        }
        if found == self.location {
            self.scanned = Some(found);
        } else if is_new || (!self.probes_work() && self.sysfs != Sysfs::Frozen) {
            if self.accept(began, found) {
                (self.scanned, self.check_requested) = (Some(found), true);
            }
        } else if self.sysfs == Sysfs::Trusted && self.read <= Some(began) {
            self.sysfs = Sysfs::Doubted(began);
        }
    }

    /// Handles a probe's reply. Anything but a valid reply to the last probe is ignored, and that
    /// probe then times out.
    pub fn handle_reply(&mut self, smp: &[u8]) {
        if let Some(found) = port_info::parse_reply(self.transaction, smp)
            && let Some(probe) = self.probe.take()
        {
            self.failures = 0;
            // Whatever changed the port's addresses may have changed its P_Keys too.
            self.wants_scan |= found != self.location;
            self.sysfs = match self.sysfs {
                Sysfs::Doubted(_) if found != self.location => Sysfs::Trusted,
                Sysfs::Doubted(since) if since <= probe.sent => Sysfs::Frozen,
                same => same,
            };
            self.accept(probe.sent, found);
        }
    }

    /// A probe to send to the port itself.
    pub fn poll_probe(&mut self, now: Instant) -> Option<[u8; MAD_SIZE]> {
        if let Some(failed) = self.probe.take_if(|probe| probe.sent + PROBE_TIMEOUT <= now) {
            self.failures = self.failures.saturating_add(1);
            self.wants_scan |= failed.check_requested || self.check_requested;
        }
        self.poll_timeout().filter(|&due| due <= now)?;
        self.probe =
            Some(Probe { sent: now, check_requested: mem::take(&mut self.check_requested) });
        self.probed = Some(now);
        self.transaction = self.transaction.wrapping_add(1);
        Some(port_info::request(self.transaction))
    }

    /// Whether to start a scan. The call clears this.
    pub fn poll_scan(&mut self) -> bool {
        mem::take(&mut self.wants_scan)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        if let Some(probe) = &self.probe {
            return Some(probe.sent + PROBE_TIMEOUT);
        }
        let doublings = self.failures.saturating_sub(FAILURES_BEFORE_BACKOFF).min(MAX_DOUBLINGS);
        let shortest = PROBE_TIMEOUT * (1 << doublings);
        Some(
            self.probed?
                + if self.check_requested { shortest } else { shortest.max(IDLE_INTERVAL) },
        )
    }

    fn probes_work(&self) -> bool {
        self.probed.is_some() && self.failures <= FAILURES_BEFORE_BACKOFF
    }

    fn accept(&mut self, began: Instant, found: Location) -> bool {
        let is_latest = self.read.is_none_or(|read| read <= began);
        if is_latest {
            (self.location, self.read) = (found, Some(began));
        }
        is_latest
    }
}

#[cfg(test)]
mod tests;
