use weft_protocol::sa::{
    CacheStatus, Counters, Gid, Lid, LocalPort, PKey, Requester, RequesterLoad, Settings,
};

use super::{Port, lock};
use crate::Histogram;

/// A port at one instant.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PortStatus {
    /// Why the port cannot be used, as text for people.
    pub problem: Option<String>,
    /// The port's LID.
    pub lid: Lid,
    /// Its LID mask control: it has 2^`lmc` LIDs, starting at `lid`.
    pub lmc: u8,
    /// The port's GID.
    pub gid: Gid,
    /// The port's P_Key table.
    pub pkeys: Vec<PKey>,
    /// The subnet manager's LID.
    pub sm_lid: Lid,
    /// The service level for reaching the subnet manager.
    pub sm_sl: u8,
    /// Its settings.
    pub settings: Settings,
    /// The most queries that may be in flight.
    pub depth: usize,
    /// Queries in flight.
    pub in_flight: usize,
    /// The most queries that were in flight at once, since the depth last changed.
    pub peak_in_flight: usize,
    /// Queries waiting for a credit.
    pub queue_length: usize,
    /// Its counters.
    pub counters: Counters,
    /// How long the queries that were sent, and have ended, waited for a credit.
    pub queue_time: Histogram,
    /// How long they took from their first send to their end.
    pub flight_time: Histogram,
    /// Its path cache.
    pub cache: CacheStatus,
}

impl Port {
    /// The most queries that may be in flight now.
    pub fn depth(&self) -> usize {
        lock(&self.0.state).engine.depth()
    }

    /// Why the port cannot be used. If there is a problem, this also requests a new scan.
    pub fn problem(&self) -> Option<String> {
        lock(&self.0.state).problem().map(Into::into).inspect(|_| self.request_scan())
    }

    /// The port's addresses, settings and load.
    pub fn status(&self) -> PortStatus {
        let state = lock(&self.0.state);
        PortStatus {
            problem: state.problem().map(Into::into),
            lid: state.attachment.location.lid,
            lmc: state.attachment.location.lmc,
            gid: state.attachment.gid,
            pkeys: state.attachment.pkeys.to_vec(),
            sm_lid: state.attachment.location.sm_lid,
            sm_sl: state.attachment.location.sm_sl,
            settings: state.engine.settings(),
            depth: state.engine.depth(),
            in_flight: state.engine.in_flight(),
            peak_in_flight: state.engine.peak_in_flight(),
            queue_length: state.engine.queue_length(),
            counters: state.engine.counters(),
            queue_time: state.queue_time.clone(),
            flight_time: state.flight_time.clone(),
            cache: state.cache.status(),
        }
    }

    /// The port's own addresses.
    pub fn local(&self) -> LocalPort {
        lock(&self.0.state).attachment.local()
    }

    /// Who has made this port's queries, heaviest first.
    pub fn requesters(&self) -> Vec<RequesterLoad> {
        lock(&self.0.state).engine.requesters()
    }

    /// The name that one of those processes had at its first query.
    pub fn command(&self, requester: Requester) -> Option<String> {
        lock(&self.0.state).engine.command(requester).map(Into::into)
    }

    /// How many queries each of the latest 32 users has made. A process stands for its user, and has
    /// the pid 0. All remote clients count as [`Requester::Anonymous`].
    pub fn users(&self) -> Vec<(Requester, u64)> {
        lock(&self.0.state).engine.users().into()
    }
}
