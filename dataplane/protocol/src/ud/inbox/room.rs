//! Shares the inbox's bytes among channels and senders, so that none can starve another.
//!
//! An eighth of the inbox is for small messages, and the rest for large ones. In each part, a
//! channel leaves a quarter of the room that it finds, and one sender fills at most half of the
//! part on one channel. A single message is exempt from both rules.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque, btree_map, hash_map},
    hash::BuildHasher,
    ops::Bound,
};

use foldhash::HashMap;

use crate::ud::{ChannelStatus, MAX_MESSAGE, MESSAGE_OVERHEAD, Message, PeerId, frame::Envelope};

/// Messages up to this size have an eighth of the room to themselves, so large ones never hold them up.
///
/// Limit (Messaging): Size of a small message, for which an eighth of the inbox is kept.
/// Past it: The message uses the other seven eighths.
const SMALL: u32 = 64 << 10;
/// Every eager message must fit. Its sender would take one that was dropped as too large for
/// confirmed, if an END overtook the DROPPED.
const MIN_CAPACITY: u64 = 1 << 20;

/// Bytes, for small messages and for large ones.
type BySize = [u64; 2];

/// What one message counts against.
#[derive(Clone, Copy)]
struct Charge {
    /// A hash of the channel and the sender's name, so that no name is cloned or compared.
    flow: u64,
    channel: u32,
    length: u32,
}

/// A message that waits for room.
struct Request {
    peer: PeerId,
    tag: u64,
    charge: Charge,
}

/// A message's room. It must be released.
pub(in crate::ud) struct Reservation {
    charge: Charge,
    /// It exceeds the limits, for a receiver that waited for the message.
    pub(super) is_expedited: bool,
}

#[derive(Default)]
struct Channel {
    used: BySize,
    messages: usize,
    /// One message at a time may pass the limits, for a receiver that waits for it.
    has_expedited: bool,
    /// At most one for each peer, in the order in which they asked.
    waiting: VecDeque<Request>,
}

#[derive(Default)]
pub(in crate::ud) struct Room {
    capacity: BySize,
    used: BySize,
    channels: BTreeMap<u32, Channel>,
    used_by_flow: HashMap<u64, BySize>,
    /// The channels that have senders waiting. They take turns.
    blocked: VecDeque<u32>,
    /// How many blocked channels have not been tried since the last change.
    untried: usize,
    /// The channels and tags for which receivers wait.
    awaited: BTreeSet<(u32, Option<u64>)>,
    is_closed: bool,
}

fn class_and_cost(length: u32) -> (usize, u64) {
    (usize::from(length > SMALL), u64::from(length) + MESSAGE_OVERHEAD)
}

impl Room {
    pub(super) fn new(capacity: u64) -> Self {
        let capacity = capacity.max(MIN_CAPACITY);
        Self { capacity: [capacity / 8, capacity - capacity / 8], ..Self::default() }
    }

    pub(in crate::ud) fn could_hold(&self, length: u32) -> bool {
        let (class, cost) = class_and_cost(length);
        length as usize <= MAX_MESSAGE && cost <= self.capacity[class]
    }

    /// `None` queues the request. The peer must not ask again for this channel until `poll_grant`
    /// returns it, or it calls `withdraw`.
    pub(in crate::ud) fn reserve(
        &mut self,
        peer: PeerId,
        origin: &str,
        Envelope { channel: number, tag, length }: Envelope,
    ) -> Option<Reservation> {
        let (charge, channel) = (self.charge(origin, number, length), self.channels.get(&number));
        let is_first = channel.is_none_or(|channel| channel.waiting.is_empty());
        if is_first && !self.is_closed && self.fits(channel, charge) {
            return Some(self.take(charge, false));
        }
        self.blocked.extend(is_first.then_some(number));
        self.channels.entry(number).or_default().waiting.push_back(Request { peer, tag, charge });
        self.untried = self.blocked.len();
        None
    }

    /// For a message that an earlier run admitted, whatever the limits are now.
    pub(super) fn reserve_stored(&mut self, message: &Message) -> Reservation {
        self.take(self.charge(&message.origin, message.channel, message.data.len() as u32), false)
    }

    pub(in crate::ud) fn release(&mut self, reservation: &Reservation) {
        let Reservation { charge, is_expedited } = *reservation;
        let (class, cost) = class_and_cost(charge.length);
        self.used[class] -= cost;
        if let hash_map::Entry::Occupied(mut used) = self.used_by_flow.entry(charge.flow) {
            used.get_mut()[class] -= cost;
            if *used.get() == [0; 2] {
                used.remove();
            }
        }
        self.change(charge.channel, |channel| {
            channel.used[class] -= cost;
            channel.messages -= 1;
            channel.has_expedited &= !is_expedited;
        });
    }

    /// Makes an expedited reservation an ordinary one, if it now fits within the limits.
    pub(super) fn retry(&mut self, reservation: &mut Reservation) {
        self.release(reservation);
        let charge = reservation.charge;
        *reservation = self.take(charge, !self.fits(self.channels.get(&charge.channel), charge));
    }

    pub(in crate::ud) fn withdraw(&mut self, peer: PeerId, number: u32) {
        let Some(channel) = self.channels.get_mut(&number) else { return };
        channel.waiting.retain(|request| request.peer != peer);
        if channel.waiting.is_empty() {
            self.blocked.retain(|&other| other != number);
        }
        self.change(number, |_| {});
    }

    /// Grants room to one waiting request. Returns its peer, its channel and the reservation.
    pub(in crate::ud) fn poll_grant(&mut self) -> Option<(PeerId, u32, Reservation)> {
        while self.untried > 0 && !self.is_closed {
            self.untried -= 1;
            self.blocked.rotate_left(1);
            let number = *self.blocked.back()?;
            let Some((index, is_expedited)) = self.next_in(number) else { continue };
            let waiting = &mut self.channels.get_mut(&number)?.waiting;
            let Request { peer, charge, .. } = waiting.remove(index)?;
            if waiting.is_empty() {
                self.blocked.pop_back();
            }
            self.untried = self.blocked.len();
            return Some((peer, number, self.take(charge, is_expedited)));
        }
        None
    }

    /// Whether `poll_grant` may give something.
    pub(in crate::ud) fn may_grant(&self) -> bool {
        self.untried > 0
    }

    pub(in crate::ud) fn set_awaited(&mut self, filter: (u32, Option<u64>), is_awaited: bool) {
        if is_awaited {
            self.awaited.insert(filter);
            self.untried = self.blocked.len();
        } else {
            self.awaited.remove(&filter);
        }
    }

    pub(super) fn is_awaited(&self, channel: u32, tag: u64) -> bool {
        [None, Some(tag)].into_iter().any(|tag| self.awaited.contains(&(channel, tag)))
    }

    /// Whether a receiver waits for a message that has no room.
    pub(super) fn has_blocked_receiver(&self) -> bool {
        let blocked = self.blocked.iter().filter_map(|number| self.channels.get(number));
        blocked.flat_map(|it| &it.waiting).any(|it| self.is_awaited(it.charge.channel, it.tag))
    }

    /// Admits nothing more.
    pub(super) fn close(&mut self) {
        self.is_closed = true;
    }

    pub(in crate::ud) fn used(&self) -> u64 {
        self.used.iter().sum()
    }

    /// A peer counts once for each channel on which it waits.
    pub(in crate::ud) fn waiting_senders(&self) -> usize {
        self.blocked.iter().filter_map(|it| self.channels.get(it)).map(|it| it.waiting.len()).sum()
    }

    /// Lists the channels after `after` that hold messages or have senders waiting.
    pub(in crate::ud) fn channels(
        &self,
        after: Option<u32>,
    ) -> impl Iterator<Item = ChannelStatus> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        self.channels.range((start, Bound::Unbounded)).map(|(&number, channel)| ChannelStatus {
            channel: number,
            messages: channel.messages,
            bytes: channel.used.iter().sum(),
            waiting_senders: channel.waiting.len(),
            is_awaited: self.has_receiver(number),
        })
    }

    /// The index of the next request to grant on a channel, and whether it is expedited.
    fn next_in(&self, number: u32) -> Option<(usize, bool)> {
        let channel = self.channels.get(&number)?;
        let may_expedite = !channel.has_expedited && self.has_receiver(number);
        // A request that waits only for free room is not overtaken by another of its size class.
        let mut is_full = [false; 2];
        for (index, &Request { tag, charge, .. }) in channel.waiting.iter().enumerate() {
            let (class, cost) = class_and_cost(charge.length);
            if !is_full[class] && self.is_within_share(charge) {
                if self.has_room(Some(channel), charge.length) {
                    return Some((index, false));
                }
                is_full[class] = true;
            }
            if may_expedite
                && self.used[class] + cost <= 2 * self.capacity[class]
                && self.is_awaited(number, tag)
            {
                return Some((index, true));
            }
        }
        None
    }

    fn charge(&self, origin: &str, channel: u32, length: u32) -> Charge {
        Charge { flow: self.used_by_flow.hasher().hash_one((channel, origin)), channel, length }
    }

    fn fits(&self, channel: Option<&Channel>, charge: Charge) -> bool {
        self.has_room(channel, charge.length) && (channel.is_none() || self.is_within_share(charge))
    }

    /// A channel may use three quarters of the room that other channels leave. Its first message is
    /// exempt.
    fn has_room(&self, channel: Option<&Channel>, length: u32) -> bool {
        let (class, cost) = class_and_cost(length);
        let own = channel.map_or(0, |channel| channel.used[class]);
        let left = self.capacity[class].checked_sub(self.used[class] + cost);
        left.is_some_and(|left| own == 0 || own + cost <= left.saturating_mul(3))
    }

    /// A sender may use half of the room on one channel. Its first message is exempt.
    fn is_within_share(&self, charge: Charge) -> bool {
        let (class, cost) = class_and_cost(charge.length);
        let own = self.used_by_flow.get(&charge.flow).map_or(0, |used| used[class]);
        own == 0 || own + cost <= self.capacity[class] / 2
    }

    fn has_receiver(&self, channel: u32) -> bool {
        self.awaited.range((channel, None)..=(channel, Some(u64::MAX))).next().is_some()
    }

    fn take(&mut self, charge: Charge, is_expedited: bool) -> Reservation {
        let (class, cost) = class_and_cost(charge.length);
        self.used[class] += cost;
        self.used_by_flow.entry(charge.flow).or_default()[class] += cost;
        let channel = self.channels.entry(charge.channel).or_default();
        channel.used[class] += cost;
        channel.messages += 1;
        channel.has_expedited |= is_expedited;
        Reservation { charge, is_expedited }
    }

    /// Updates a channel, removes it if it is unused, and has the blocked channels tried again.
    fn change(&mut self, number: u32, change: impl FnOnce(&mut Channel)) {
        if let btree_map::Entry::Occupied(mut channel) = self.channels.entry(number) {
            change(channel.get_mut());
            if channel.get().messages == 0 && channel.get().waiting.is_empty() {
                channel.remove();
            }
        }
        self.untried = self.blocked.len();
    }
}
