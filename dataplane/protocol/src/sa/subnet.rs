//! A subnet that exists only in memory, whose SA answers real MADs.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    Gid, Lid, MAD_SIZE, PKey, PathRecord,
    mad::{METHOD_GET, Mad, status},
    path::{self, component},
};

/// The default subnet prefix, and a GUID with the locally administered bit, which no device has.
const GID_BASE: u128 = 0xfe80_0000_0000_0000_0200_0000_0000_0000;

/// How fast a simulated SA is.
#[derive(Clone, Copy, Debug)]
pub struct SaModel {
    /// The time that a request and its reply spend outside the SA.
    pub round_trip: Duration,
    /// The time that each request takes in the SA, which serves one at a time.
    pub service_time: Duration,
    /// How many requests may wait for it. It silently drops any more.
    pub backlog: u32,
}

/// About 1,000 paths a second for each credit, up to 50,000 from all ports together.
impl Default for SaModel {
    fn default() -> Self {
        Self {
            round_trip: Duration::from_micros(900),
            service_time: Duration::from_micros(20),
            backlog: 4096,
        }
    }
}

/// Hosts with LIDs from 1, all in the default partition.
#[derive(Debug)]
pub struct SimulatedSubnet {
    hosts: u16,
    model: SaModel,
    /// When the SA will have served all that it has taken.
    idle_at: Option<Instant>,
    /// Replies, with the time at which each arrives.
    replies: VecDeque<(Instant, [u8; MAD_SIZE])>,
}

impl SimulatedSubnet {
    pub fn new(hosts: u16, model: SaModel) -> Self {
        Self { hosts, model, idle_at: None, replies: VecDeque::new() }
    }

    /// A host's GID ends in its LID.
    pub fn gid(lid: Lid) -> Gid {
        Gid((GID_BASE | u128::from(lid.0)).to_be_bytes())
    }

    /// Whether a request that arrives now is dropped.
    pub(super) fn is_full(&self, now: Instant) -> bool {
        self.idle_at.is_some_and(|idle| idle > now + self.model.service_time * self.model.backlog)
    }

    pub fn handle_request(&mut self, now: Instant, bytes: &[u8]) {
        let Some(request) = Mad::parse(bytes).filter(|mad| !mad.is_response()) else { return };
        if self.is_full(now) {
            return;
        }
        let start = self.idle_at.map_or(now, |idle_at| idle_at.max(now));
        let served = start + self.model.service_time;
        self.idle_at = Some(served);
        let answer = self.find_path(&request).map(|path| path.to_bytes());
        self.replies.push_back((served + self.model.round_trip, request.respond(answer)));
    }

    /// When the next reply arrives.
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.replies.front().map(|&(arrival, _)| arrival)
    }

    pub fn poll_reply(&mut self, now: Instant) -> Option<[u8; MAD_SIZE]> {
        self.replies.pop_front_if(|(arrival, _)| *arrival <= now).map(|(_, reply)| reply)
    }

    fn find_path(&self, request: &Mad) -> Result<PathRecord, u16> {
        let is_path = (request.method, request.attribute.get()) == (METHOD_GET, path::ATTRIBUTE);
        let asked = PathRecord::from_bytes(&request.data).filter(|_| is_path);
        let asked = asked.ok_or(status::UNSUPPORTED_ATTRIBUTE)?;
        let has = |component| request.component_mask.get() & component != 0;

        let source = self.find_host(
            has(component::SGID).then_some(asked.source_gid),
            has(component::SLID).then_some(asked.source_lid),
        )?;
        let destination = self.find_host(
            has(component::DGID).then_some(asked.destination_gid),
            has(component::DLID).then_some(asked.destination_lid),
        )?;
        let pkey = if has(component::PKEY) { asked.pkey } else { PKey::DEFAULT };
        if pkey.partition() != PKey::DEFAULT.partition() {
            return Err(status::NO_RECORDS);
        }
        Ok(PathRecord {
            source_gid: Self::gid(source),
            destination_gid: Self::gid(destination),
            source_lid: source,
            destination_lid: destination,
            pkey,
            // 4096 bytes at 200 Gb/s, and OpenSM's default lifetime.
            mtu_code: 5,
            rate_code: 17,
            packet_lifetime: if source == destination { 0 } else { 18 },
            reversible: true,
            ..PathRecord::default()
        })
    }

    fn find_host(&self, gid: Option<Gid>, lid: Option<Lid>) -> Result<Lid, u16> {
        let exists = |lid: &Lid| (1..=self.hosts).contains(&lid.0);
        match (gid, lid) {
            (Some(gid), _) => Some(Lid(u128::from_be_bytes(gid.0) as u16))
                .filter(|lid| exists(lid) && Self::gid(*lid) == gid)
                .ok_or(status::INVALID_GID),
            (None, Some(lid)) => Some(lid).filter(exists).ok_or(status::NO_RECORDS),
            (None, None) => Err(status::INSUFFICIENT_COMPONENTS),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;
    use crate::sa::{Outcome, PathError, PathQuery, Reply, Request};

    fn request(destination: &str, pkey: Option<u16>) -> Request {
        let query =
            PathQuery { pkey: pkey.map(PKey), ..PathQuery::new(destination.parse().unwrap()) };
        Request::path(SimulatedSubnet::gid(Lid(1)), &query)
    }

    fn ask(request: Request) -> Result<PathRecord, PathError> {
        let mut subnet = SimulatedSubnet::new(16, SaModel::default());
        subnet.handle_request(Instant::now(), &request.encode(5));
        let reply = subnet.poll_reply(subnet.poll_timeout().unwrap()).unwrap();
        assert_eq!((reply[3], reply[15]), (0x81, 5));
        Outcome::Answered(Reply::new(&Mad::parse(&reply).unwrap(), MAD_SIZE)).into_path()
    }

    #[test]
    fn a_host_is_found_by_lid_and_by_gid() {
        let path = ask(request("16", None)).unwrap();
        assert_eq!((path.source_lid, path.destination_lid), (Lid(1), Lid(16)));
        assert_eq!(ask(request("fe80::200:0:0:10", None)), Ok(path));
        assert_eq!(ask(request("16", Some(0x7fff))).unwrap().pkey, PKey(0x7fff));
    }

    #[test]
    fn other_hosts_partitions_and_attributes_are_refused() {
        for destination in ["17", "fe80::200:0:0:11", "fe80::1"] {
            assert_eq!(ask(request(destination, None)), Err(PathError::NoPath));
        }
        assert_eq!(ask(request("2", Some(0x8123))), Err(PathError::NoPath));
        assert_eq!(ask(Request::new(METHOD_GET, 0x11, 0, 0, [])), Err(PathError::Refused(0x000c)));
        assert_eq!(ask(Request::new(METHOD_GET, 0x35, 0, 0, [])), Err(PathError::Refused(0x0600)));
    }

    #[test]
    fn a_burst_is_served_in_turn_and_its_excess_is_dropped() {
        let mut subnet = SimulatedSubnet::new(16, SaModel { backlog: 2, ..SaModel::default() });
        let start = Instant::now();
        for transaction in 0..5 {
            subnet.handle_request(start, &request("2", None).encode(transaction));
        }
        assert_eq!(subnet.poll_reply(start), None);
        let arrivals = iter::from_fn(|| {
            let arrival = subnet.poll_timeout()?;
            subnet.poll_reply(arrival).map(|_| (arrival - start).as_micros())
        });
        assert_eq!(arrivals.collect::<Vec<_>>(), [920, 940, 960]);
    }
}
