//! The fast path for TCP. While one socket has all the traffic, a polling worker reads it at the
//! end of each turn, without waiting for epoll.

use std::time::{Duration, Instant};

use weft_protocol::endpoint::Signal;

use super::Engine;
use crate::{
    busy_poll::{BusyPoll, IDLE_READS},
    transport::Token,
};

/// How long after its last bytes a socket is still polled.
const MAX_GAP: Duration = Duration::from_micros(100);

pub(super) struct FastPath {
    sequence: u64,
    poll: BusyPoll,
}

impl Engine {
    /// After a call to epoll: puts a connection on the fast path if it is the only one that is
    /// ready.
    pub(super) fn choose_fast_path(&mut self, now: Instant) {
        let mut tokens = self.readiness.iter().map(|event| Token::from(event.token().0 as u64));
        let chosen = match (tokens.next(), tokens.next()) {
            (None, _) => return,
            (Some(Token::Connection(sequence)), None) if self.polls => Some(sequence),
            _ => None,
        };
        match &mut self.fast_path {
            Some(fast_path) if Some(fast_path.sequence) == chosen => fast_path.poll.note_input(now),
            _ => {
                self.leave_fast_path(now);
                self.fast_path =
                    chosen.map(|sequence| FastPath { sequence, poll: BusyPoll::new(now, MAX_GAP) });
            }
        }
    }

    /// Reads the fast path's socket, and returns whether it had input. `is_idle` means that no
    /// other work is waiting.
    pub(super) fn poll_fast_path(&mut self, now: Instant, is_idle: bool) -> bool {
        let Some(FastPath { sequence, poll }) = &mut self.fast_path else { return false };
        let was_busy = poll.is_busy();
        let tries = if is_idle { IDLE_READS } else { u32::from(was_busy) };
        let connection = self.connections.get(*sequence).filter(|_| !poll.has_paused(now));
        let Some(connection) = connection.cloned() else { return self.leave_fast_path(now) };
        let mut borrowed = connection.entry_mut();
        let entry = &mut *borrowed;
        let Some(link) = entry.link.as_mut().filter(|link| link.can_read_ahead(&entry.endpoint))
        else {
            drop(borrowed);
            return self.leave_fast_path(now);
        };
        let mut reads = (0..tries).map(|_| link.read_ahead(now, &mut entry.endpoint));
        let Some(read) = reads.find(|read| !matches!(read, Ok(false))) else { return false };
        poll.note_read(now);
        let became_busy = poll.is_busy() && !was_busy;
        if let Err(end) =
            read.and_then(|_| if became_busy { link.set_busy_polled(true) } else { Ok(()) })
        {
            entry.endpoint.handle_signal(now, Signal::Failed(end));
        }
        let completions = connection.report(entry);
        drop(borrowed);
        if completions == 0 {
            self.serve(now, &connection);
        } else {
            // Let the woken tasks run first, so that what they post is sent in the connection's
            // next turn.
            connection.expects_answer.set((completions == 1).then_some(now));
            connection.schedule();
        }
        true
    }

    /// Takes this connection off the fast path, so that it is notified of any bytes that wait for
    /// it.
    pub(super) fn leave_fast_path_of(&mut self, now: Instant, sequence: u64) {
        if self.fast_path.as_ref().is_some_and(|fast_path| fast_path.sequence == sequence) {
            self.leave_fast_path(now);
        }
    }

    /// Returns the socket to epoll. True if it had been taken out, because it may then hold
    /// unreported bytes.
    pub(super) fn leave_fast_path(&mut self, now: Instant) -> bool {
        let busy = self.fast_path.take().filter(|fast_path| fast_path.poll.is_busy());
        let Some(connection) = busy.and_then(|fast_path| self.connections.get(fast_path.sequence))
        else {
            return false;
        };
        let restored = connection.entry_mut().link.as_mut().map(|link| link.set_busy_polled(false));
        if let Some(Err(end)) = restored {
            connection.update(|endpoint| endpoint.handle_signal(now, Signal::Failed(end)));
        }
        connection.notify();
        true
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{Read, Write},
        net::TcpStream,
    };

    use super::*;
    use crate::{ListenerOptions, Protocol, Transport, WorkerConfig};

    /// Turns the engine until `is_done`. `between` runs after epoll, and before the fast path.
    fn turn_until(engine: &mut Engine, between: impl Fn(), is_done: impl Fn(&Engine) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !is_done(engine) {
            assert!(Instant::now() < deadline);
            let jobs_wait = || {
                between();
                false
            };
            engine.turn(Instant::now(), jobs_wait).unwrap();
        }
    }

    fn echoes(engine: &mut Engine, mut client: &TcpStream, byte: u8) {
        client.write_all(&[byte]).unwrap();
        turn_until(engine, || (), |_| last_read(client) == Some(byte));
    }

    fn last_read(mut client: &TcpStream) -> Option<u8> {
        let mut bytes = [0; 4096];
        client.read(&mut bytes).ok().and_then(|len| bytes[..len].last().copied())
    }

    fn make_busy(engine: &mut Engine, client: &TcpStream) {
        let write = || (&mut &*client).write_all(b".").unwrap();
        turn_until(engine, write, |engine| {
            if engine.fast_path.is_none() {
                write();
            }
            last_read(client);
            engine.fast_path.as_ref().is_some_and(|fast_path| fast_path.poll.is_busy())
        });
    }

    fn echo_server_with_clients<const N: usize>() -> (Engine, [TcpStream; N]) {
        let mut engine = Engine::new(&WorkerConfig::default()).unwrap();
        let mut options = ListenerOptions::new("echo", "127.0.0.1:0".parse().unwrap());
        (options.protocol, options.echo) = (Protocol::Raw, true);
        options.transports = vec![Transport::Sockets];
        let port = engine.listen(Instant::now(), options).unwrap().address.port();
        let clients = [(); N].map(|()| {
            let client = TcpStream::connect(("127.0.0.1", port)).unwrap();
            client.set_nodelay(true).and(client.set_nonblocking(true)).unwrap();
            echoes(&mut engine, &client, b'a');
            client
        });
        (engine, clients)
    }

    #[test]
    fn a_timer_first_reads_what_a_busy_polled_socket_holds() {
        let (mut engine, [mut client]) = echo_server_with_clients();
        // A busy kernel may deliver a byte after its read, so try several.
        let is_read = (b'b'..=b'z').any(|byte| {
            make_busy(&mut engine, &client);
            let sequence = engine.fast_path.as_ref().unwrap().sequence;
            client.write_all(&[byte]).unwrap();
            engine.handle_connection_timeout(Instant::now(), sequence);
            last_read(&client) == Some(byte)
        });
        assert!(is_read);
    }

    #[test]
    fn a_busy_socket_returns_to_epoll_and_keeps_nobody_waiting() {
        let (mut engine, [busy, other]) = echo_server_with_clients();

        make_busy(&mut engine, &busy);
        echoes(&mut engine, &other, b'b');
        echoes(&mut engine, &busy, b'c');

        make_busy(&mut engine, &busy);
        assert!(!engine.prepare_to_sleep(Instant::now()));
        echoes(&mut engine, &busy, b'd');

        make_busy(&mut engine, &busy);
        drop(busy);
        turn_until(&mut engine, || (), |engine| engine.connections.live().count() == 1);
    }
}
