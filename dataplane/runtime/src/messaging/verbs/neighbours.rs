//! A rail's address handles, and the packets that wait for one. It has no I/O and no clock.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use weft_protocol::sa::Validity;

use crate::sa::Gid;

/// Well within devices' limits on address handles.
///
/// Limit (Messaging): Address handles per port.
/// Past it: The least recently used are dropped, and created again when needed.
const MAX_NEIGHBOURS: usize = 16_384;
/// A session's first window. What does not fit is dropped, and the engine sends it again.
const MAX_HELD_FOR_ONE: usize = 16;
/// At most 8 MiB.
///
/// Limit (Messaging): Packets that wait for an address handle.
/// Past it: Further packets are dropped, and retransmitted.
const MAX_HELD: usize = 2048;
/// A handle that is in use is made again this often, in case its LID or link address has changed.
const LIFETIME: Duration = Duration::from_secs(64);
/// A handle that has been unused for this long is not used while its path is being checked.
const IDLE: Duration = Duration::from_secs(1);
/// After silence or a failed lookup, the renewal interval starts here and doubles.
const MIN_INTERVAL: Duration = Duration::from_millis(250);
/// The longest interval while lookups fail.
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// The same for a neighbour that has never been found, which is probably on another fabric.
const MAX_SEARCH_INTERVAL: Duration = Duration::from_secs(32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Lookup {
    pub(super) gid: Gid,
    /// The neighbour was silent or not found recently, so the lookup may be slow.
    pub(super) is_suspect: bool,
}

struct Neighbour<H, P> {
    handle: Option<H>,
    was_found: bool,
    held: Vec<P>,
    /// `None` while a lookup is under way.
    renew: Option<Instant>,
    interval: Duration,
    last_used: Instant,
}

/// `H` is a handle, and `P` a packet.
pub(super) struct Neighbours<H, P> {
    table: HashMap<Gid, Neighbour<H, P>>,
    lookups: VecDeque<Lookup>,
    released: VecDeque<(H, P)>,
    /// The number of held packets, including those in `released`.
    held: usize,
}

impl<H: Clone, P> Neighbours<H, P> {
    pub(super) fn new() -> Self {
        Self { table: HashMap::new(), lookups: VecDeque::new(), released: VecDeque::new(), held: 0 }
    }

    /// Returns the neighbour's handle. If there is none yet, `packet` may be held until there is.
    pub(super) fn route(
        &mut self,
        now: Instant,
        gid: Gid,
        packet: impl FnOnce() -> P,
    ) -> Option<H> {
        if self.table.len() >= MAX_NEIGHBOURS && !self.table.contains_key(&gid) && !self.evict() {
            return None;
        }
        let neighbour = self.table.entry(gid).or_insert_with(|| Neighbour {
            handle: None,
            was_found: false,
            held: Vec::new(),
            renew: Some(now),
            interval: LIFETIME,
            last_used: now,
        });
        neighbour.last_used = now;
        if neighbour.renew.take_if(|due| *due <= now).is_some() {
            self.lookups.push_back(Lookup { gid, is_suspect: neighbour.interval < LIFETIME });
        }
        let has_room = neighbour.held.len() < MAX_HELD_FOR_ONE && self.held < MAX_HELD;
        if neighbour.handle.is_none() && neighbour.renew.is_none() && has_room {
            neighbour.held.push(packet());
            self.held += 1;
        }
        neighbour.handle.clone()
    }

    /// The next lookup to start. `handle_lookup` must follow.
    pub(super) fn poll_lookup(&mut self) -> Option<Lookup> {
        self.lookups.pop_front()
    }

    /// A failed renewal keeps the old handle, so that an SA outage does not stop a working path.
    pub(super) fn handle_lookup(&mut self, now: Instant, gid: Gid, found: Option<H>) {
        let Some(neighbour) = self.table.get_mut(&gid) else { return };
        let held = std::mem::take(&mut neighbour.held);
        let mut longest = LIFETIME;
        if let Some(handle) = found {
            self.released.extend(held.into_iter().map(|packet| (handle.clone(), packet)));
            (neighbour.handle, neighbour.was_found) = (Some(handle), true);
        } else if neighbour.handle.is_none() {
            self.held -= held.len();
            longest = if neighbour.was_found { MAX_RETRY_INTERVAL } else { MAX_SEARCH_INTERVAL };
            if neighbour.interval > longest {
                neighbour.interval = MIN_INTERVAL;
            }
        }
        neighbour.renew = Some(now + neighbour.interval);
        neighbour.interval = (2 * neighbour.interval).min(longest);
    }

    /// A held packet whose handle has come.
    pub(super) fn poll_released(&mut self) -> Option<(H, P)> {
        self.released.pop_front().inspect(|_| self.held -= 1)
    }

    pub(super) fn handle_silence(&mut self, now: Instant, gid: Gid) {
        if let Some(neighbour) = self.table.get_mut(&gid) {
            (neighbour.handle, neighbour.interval) = (None, MIN_INTERVAL);
            neighbour.renew = neighbour.renew.map(|_| now);
        }
    }

    /// A busy neighbour keeps its handle while its path is due for a check, because most of its
    /// packets could not be held.
    pub(super) fn handle_review(&mut self, now: Instant, gid: Gid, validity: Validity) {
        if validity != Validity::Fresh
            && let Some(neighbour) = self.table.get_mut(&gid)
        {
            if validity == Validity::Revoked || now >= neighbour.last_used + IDLE {
                neighbour.handle = None;
            }
            neighbour.renew = neighbour.renew.map(|_| now);
        }
    }

    /// Forgets an eighth of the table, the longest unused first. False if all are being looked up.
    fn evict(&mut self) -> bool {
        let settled = self.table.iter().filter(|(_, neighbour)| neighbour.renew.is_some());
        let mut settled: Vec<_> = settled.map(|(&gid, it)| (it.last_used, gid)).collect();
        settled.sort_unstable();
        for (_, gid) in settled.iter().take(MAX_NEIGHBOURS / 8) {
            self.table.remove(gid);
        }
        !settled.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::iter::from_fn;

    use super::*;

    type Table = Neighbours<&'static str, usize>;

    fn gid(number: usize) -> Gid {
        Gid((number as u128).to_be_bytes())
    }

    fn suspects(table: &mut Table) -> Vec<bool> {
        from_fn(|| table.poll_lookup()).map(|lookup| lookup.is_suspect).collect()
    }

    #[test]
    fn packets_wait_in_order_for_one_lookup() {
        let (mut table, now) = (Table::new(), Instant::now());
        (0..100).for_each(|packet| assert_eq!(table.route(now, gid(1), || packet), None));
        assert_eq!((suspects(&mut table), table.poll_released()), (vec![false], None));
        table.handle_lookup(now, gid(1), Some("first"));
        assert!(from_fn(|| table.poll_released()).eq((0..MAX_HELD_FOR_ONE).map(|n| ("first", n))));
        assert_eq!(table.route(now, gid(1), || 0), Some("first"));
        assert_eq!((suspects(&mut table), table.held), (vec![], 0));
    }

    #[test]
    fn an_old_handle_serves_until_it_is_replaced_or_meets_silence() {
        let (mut table, mut now) = (Table::new(), Instant::now());
        table.route(now, gid(1), || 0);
        for (found, expected) in [(Some("a"), "a"), (None, "a"), (Some("b"), "b")] {
            assert_eq!(suspects(&mut table), [false]);
            table.handle_lookup(now, gid(1), found);
            now += LIFETIME;
            assert_eq!(table.route(now, gid(1), || 0), Some(expected));
        }
        assert_eq!(suspects(&mut table), [false]);
        table.handle_lookup(now, gid(1), Some("c"));

        table.handle_silence(now, gid(1));
        assert_eq!((table.route(now, gid(1), || 0), suspects(&mut table)), (None, vec![true]));
        table.handle_lookup(now, gid(1), Some("d"));
        assert_eq!(table.route(now + MIN_INTERVAL, gid(1), || 0), Some("d"));
        assert_eq!(suspects(&mut table), [true]);
    }

    #[test]
    fn a_handle_follows_its_path_and_serves_a_check_only_if_it_is_busy() {
        for (validity, rest, handle, lookups) in [
            (Validity::Fresh, IDLE, Some("old"), 0),
            (Validity::Due, IDLE / 2, Some("old"), 1),
            (Validity::Due, IDLE, None, 1),
            (Validity::Revoked, Duration::ZERO, None, 1),
        ] {
            let (mut table, now) = (Table::new(), Instant::now());
            table.route(now, gid(1), || 0);
            suspects(&mut table);
            table.handle_lookup(now, gid(1), Some("old"));
            table.handle_review(now + rest, gid(1), validity);
            assert_eq!(table.route(now + rest, gid(1), || 0), handle);
            assert_eq!(suspects(&mut table).len(), lookups);
        }
    }

    #[test]
    fn failed_lookups_drop_what_they_held_and_back_off_further_if_none_ever_succeeded() {
        let (mut table, start) = (Table::new(), Instant::now());
        table.route(start, gid(1), || 0);
        table.handle_lookup(start, gid(1), Some("lost"));
        table.handle_silence(start, gid(1));
        assert_eq!((suspects(&mut table).len(), table.poll_released()), (1, Some(("lost", 0))));
        let mut asked = |gid, seconds: u64| {
            let is_asked = |&millis: &u64| {
                let now = start + Duration::from_millis(millis);
                table.route(now, gid, || 0);
                table.poll_lookup().inspect(|_| table.handle_lookup(now, gid, None)).is_some()
            };
            (0..seconds * 1000).step_by(50).filter(is_asked).collect::<Vec<_>>()
        };
        assert_eq!(asked(gid(1), 8), [0, 250, 750, 1750, 3750, 5750, 7750]);
        assert_eq!(asked(gid(2), 100)[4..], [3750, 7750, 15_750, 31_750, 63_750, 95_750]);
        assert_eq!((table.held, table.poll_released()), (0, None));
    }

    #[test]
    fn the_table_and_the_held_packets_are_bounded() {
        let (mut table, start) = (Table::new(), Instant::now());
        for number in 0..MAX_NEIGHBOURS + 2 {
            table.route(start + Duration::from_micros(number as u64), gid(number), || number);
        }
        assert_eq!((suspects(&mut table).len(), table.held), (MAX_NEIGHBOURS, MAX_HELD));

        let now = start + Duration::from_secs(1);
        (0..MAX_NEIGHBOURS).for_each(|number| table.handle_lookup(now, gid(number), Some("old")));
        table.route(now, gid(0), || 0);
        table.route(now, gid(MAX_NEIGHBOURS), || 0);
        let is_kept = |number| table.table.contains_key(&gid(number));
        assert_eq!([0, 1, MAX_NEIGHBOURS].map(is_kept), [true, false, true]);
    }
}
