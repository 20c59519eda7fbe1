//! Ended connections that hold unread messages, which are never dropped automatically. When a
//! listener's exceed their limit, it admits no more clients. When the outgoing ones do, the node
//! makes no more connections. When all together exceed the node's limit, it does neither.

use std::collections::HashMap;

use weft_protocol::endpoint::ReceiveBudget;

use crate::Error;

/// Limit (Transfers): Ended connections that hold unread messages, counted separately for each
/// listener and for outgoing connections.
/// Past it: The listener rejects requests, or connects fail with `UNREAD_MESSAGES`. The same
/// happens when their messages take half of `connections.receive_budget`.
const MAX_UNREAD_CONNECTIONS: usize = 4096;

/// The listener's name, or `None` for outgoing connections.
type Owner = Option<String>;

#[derive(Default)]
struct Held {
    connections: usize,
    bytes: u64,
}

pub(super) struct Unread {
    /// By sequence number.
    bytes: HashMap<u64, u64>,
    by_owner: HashMap<Owner, Held>,
    total_bytes: u64,
    max_bytes: u64,
    max_total_bytes: u64,
}

impl Unread {
    /// Each owner may hold half as much as the receive budget, which leaves room for others.
    pub(super) fn new(receive_budget: u64) -> Self {
        Self {
            bytes: HashMap::new(),
            by_owner: HashMap::new(),
            total_bytes: 0,
            max_bytes: receive_budget / 2,
            max_total_bytes: receive_budget.saturating_mul(ReceiveBudget::ENDED_FACTOR),
        }
    }

    pub(super) fn connections(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn contains(&self, sequence: u64) -> bool {
        self.bytes.contains_key(&sequence)
    }

    /// Records what a connection holds now. With 0 bytes it is removed.
    pub(super) fn set(&mut self, sequence: u64, owner: &Owner, bytes: u64) {
        let held = self.by_owner.entry(owner.clone()).or_default();
        if let Some(before) = self.bytes.remove(&sequence) {
            (held.connections, held.bytes) = (held.connections - 1, held.bytes - before);
            self.total_bytes -= before;
        }
        if bytes > 0 {
            self.bytes.insert(sequence, bytes);
            (held.connections, held.bytes) = (held.connections + 1, held.bytes + bytes);
            self.total_bytes += bytes;
        } else if held.connections == 0 {
            self.by_owner.remove(owner);
        }
    }

    pub(super) fn check_room(&self, owner: &Owner) -> Result<(), Error> {
        match self.by_owner.get(owner) {
            Some(&Held { connections, bytes })
                if connections >= MAX_UNREAD_CONNECTIONS || bytes > self.max_bytes =>
            {
                Err(Error::UnreadMessages { connections, bytes })
            }
            _ if self.total_bytes > self.max_total_bytes => Err(Error::UnreadMessages {
                connections: self.connections(),
                bytes: self.total_bytes,
            }),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::Write,
        net::TcpStream,
        time::{Duration, Instant},
    };

    use super::*;
    use crate::{ListenerOptions, Protocol, Transport, WorkerConfig, engine::Engine};

    #[test]
    fn no_timer_drops_the_messages_of_a_closed_connection() {
        let mut engine = Engine::new(&WorkerConfig::default()).unwrap();
        let mut options = ListenerOptions::new("in", "127.0.0.1:0".parse().unwrap());
        (options.protocol, options.transports) = (Protocol::Raw, vec![Transport::Sockets]);
        let start = Instant::now();
        let port = engine.listen(start, options).unwrap().address.port();
        TcpStream::connect(("127.0.0.1", port)).unwrap().write_all(b"kept").unwrap();
        while engine.stats().ended_with_unread == 0 {
            assert!(start.elapsed() < Duration::from_secs(60));
            engine.turn(Instant::now(), || false).unwrap();
        }
        engine.turn(start + Duration::from_secs(86_400 * 365), || false).unwrap();
        let kept = engine.connection(engine.id(1)).unwrap().info();
        assert_eq!((kept.ended.is_some(), kept.counters.messages_unread), (true, 1));
    }

    #[test]
    fn past_the_room_of_the_node_every_owner_is_refused() {
        let mut unread = Unread::new(1 << 20);
        for sequence in 0..4 {
            unread.set(sequence, &Some(sequence.to_string()), 1 << 19);
        }
        unread.check_room(&None).unwrap();
        unread.set(4, &None, 1);
        assert!(matches!(
            unread.check_room(&None),
            Err(Error::UnreadMessages { connections: 5, .. })
        ));
        unread.set(0, &Some("0".to_owned()), 0);
        unread.check_room(&None).unwrap();
    }

    #[test]
    fn each_owner_has_its_own_room_in_connections_and_in_bytes() {
        let (mut unread, many, large) = (Unread::new(1 << 20), Some("many".to_owned()), None);
        for sequence in 1..=MAX_UNREAD_CONNECTIONS as u64 {
            unread.check_room(&many).unwrap();
            unread.set(sequence, &many, 1);
        }
        unread.set(0, &large, 1 << 19);
        assert!(unread.check_room(&many).is_err() && unread.check_room(&large).is_ok());
        unread.set(0, &large, (1 << 19) + 1);
        unread.set(1, &many, 0);
        assert!(unread.check_room(&many).is_ok() && unread.check_room(&large).is_err());
    }
}
