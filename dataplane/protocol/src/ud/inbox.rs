//! The node's delivered messages, and the room for those on their way.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use foldhash::{HashMap, HashSet};

use super::{MAX_MESSAGE, MESSAGE_OVERHEAD, Message, PeerId};

/// Messages up to this size have an eighth of the room to themselves, so large ones never hold them up.
const SMALL: u32 = 64 << 10;
/// Holds any eager message, whose sender may take it for delivered on hearing a goodbye.
const MIN_CAPACITY: u64 = 1 << 20;

/// A message that is out of the inbox and still has its room. Consume it, or put it back.
#[derive(Debug)]
pub struct Loan {
    pub message: Message,
    peer: PeerId,
    length: u32,
    order: u64,
}

/// The room for one class of sizes. Peers get it in the order in which they asked, and none gets
/// more than half unless for a single message.
#[derive(Default)]
struct Room {
    capacity: u64,
    used: u64,
    used_by: HashMap<PeerId, u64>,
    /// Each with the cost of its next message.
    line: VecDeque<(PeerId, u64)>,
    over_share: HashSet<PeerId>,
}

#[derive(Default)]
pub(super) struct Inbox {
    rooms: [Room; 2],
    /// Peers that are within their share again.
    woken: Vec<PeerId>,
    /// The peer that has just come to the front of a line.
    turn: Option<PeerId>,
    /// By channel, and order of arrival.
    messages: BTreeMap<(u32, u64), Loan>,
    by_tag: BTreeSet<(u32, u64, u64)>,
    arrivals: u64,
}

fn class_and_cost(length: u32) -> (usize, u64) {
    (usize::from(length > SMALL), u64::from(length) + MESSAGE_OVERHEAD)
}

impl Inbox {
    pub(super) fn new(capacity: u64) -> Self {
        let capacity = capacity.max(MIN_CAPACITY);
        let rooms = [capacity / 8, capacity - capacity / 8];
        Self {
            rooms: rooms.map(|capacity| Room { capacity, ..Room::default() }),
            ..Self::default()
        }
    }

    pub(super) fn could_hold(&self, length: u32) -> bool {
        let (class, cost) = class_and_cost(length);
        length as usize <= MAX_MESSAGE && cost <= self.rooms[class].capacity
    }

    /// After false, the peer must not ask again until `poll_turn` names it, or it withdraws.
    pub(super) fn reserve(&mut self, peer: PeerId, length: u32) -> bool {
        let (class, cost) = class_and_cost(length);
        let room = &mut self.rooms[class];
        let is_first = self.turn.take() == Some(peer) || room.line.is_empty();
        if room.used_by.get(&peer).is_some_and(|used| used + cost > room.capacity / 2) {
            room.over_share.insert(peer);
            return false;
        }
        if !is_first || room.used + cost > room.capacity {
            room.line.push_back((peer, cost));
            return false;
        }
        room.used += cost;
        *room.used_by.entry(peer).or_default() += cost;
        true
    }

    pub(super) fn release(&mut self, peer: PeerId, length: u32) {
        let (class, cost) = class_and_cost(length);
        let room = &mut self.rooms[class];
        room.used -= cost;
        match room.used_by.get_mut(&peer) {
            Some(used) if *used > cost => *used -= cost,
            _ => drop(room.used_by.remove(&peer)),
        }
        self.woken.extend(room.over_share.take(&peer));
    }

    pub(super) fn withdraw(&mut self, peer: PeerId) {
        self.woken.retain(|&other| other != peer);
        for room in &mut self.rooms {
            room.over_share.remove(&peer);
            room.line.retain(|&(other, _)| other != peer);
        }
    }

    /// A waiting peer that should ask again, at once.
    pub(super) fn poll_turn(&mut self) -> Option<PeerId> {
        self.turn = self.rooms.iter_mut().find_map(|room| {
            let free = room.capacity - room.used;
            room.line.pop_front_if(|(_, cost)| *cost <= free).map(|(peer, _)| peer)
        });
        self.turn.or_else(|| self.woken.pop())
    }

    /// The message has its room already.
    pub(super) fn deliver(&mut self, peer: PeerId, message: Message) {
        self.arrivals += 1;
        let length = message.data.len() as u32;
        self.put_back(Loan { message, peer, length, order: self.arrivals });
    }

    pub(super) fn lend(&mut self, channel: u32, tag: Option<u64>) -> Option<Loan> {
        let order = match tag {
            Some(tag) => self.by_tag.range((channel, tag, 0)..=(channel, tag, u64::MAX)).next()?.2,
            None => self.messages.range((channel, 0)..=(channel, u64::MAX)).next()?.0.1,
        };
        let loan = self.messages.remove(&(channel, order))?;
        self.by_tag.remove(&(channel, loan.message.tag, order));
        Some(loan)
    }

    pub(super) fn put_back(&mut self, loan: Loan) {
        self.by_tag.insert((loan.message.channel, loan.message.tag, loan.order));
        self.messages.insert((loan.message.channel, loan.order), loan);
    }

    pub(super) fn consume(&mut self, loan: Loan) -> Message {
        self.release(loan.peer, loan.length);
        loan.message
    }

    pub(super) fn len(&self) -> usize {
        self.messages.len()
    }

    pub(super) fn used(&self) -> u64 {
        self.rooms.iter().map(|room| room.used).sum()
    }

    pub(super) fn waiting_peers(&self) -> usize {
        self.rooms.iter().map(|room| room.line.len() + room.over_share.len()).sum()
    }
}
