use std::{alloc::System, env, iter, process, thread};

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

use super::*;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const OWNER: u32 = 7;

fn address() -> SocketAddr {
    "127.0.0.1:7461".parse().unwrap()
}

fn drain(streams: &mut Streams<()>, id: StreamId) -> Vec<u8> {
    let bytes = streams.output(id).to_vec();
    streams.advance(id, bytes.len());
    bytes
}

fn frames(
    streams: &mut Streams<()>,
    id: StreamId,
    mut bytes: &[u8],
) -> Result<Vec<Vec<u8>>, Fault> {
    let (mut frames, mut payload) = (Vec::new(), Vec::new());
    while streams.read(id, &mut bytes, &mut payload)?.is_some() {
        frames.push(payload.clone());
    }
    Ok(frames)
}

fn received(bytes: &[u8]) -> Result<Vec<Vec<u8>>, Fault> {
    let mut server = Streams::default();
    let id = server.accept(Instant::now(), address(), ());
    frames(&mut server, id, bytes)
}

#[test]
fn writing_and_reading_resume_at_any_byte() {
    let mut rng = fastrand::Rng::with_seed(1);
    for protocol in [StreamProtocol::Bootstrap, StreamProtocol::Direct] {
        let (now, mut client, mut server) =
            (Instant::now(), Streams::default(), Streams::default());
        let (from, to) =
            (client.dial(now, protocol, address(), ()), server.accept(now, address(), ()));
        let (mut sent, mut got) = (Vec::new(), Vec::new());
        while sent.len() < 500 || !client.output(from).is_empty() {
            if sent.len() < 500 && rng.u8(..4) == 0 {
                sent.push(vec![sent.len() as u8; rng.usize(..20)]);
                client.send(from, sent.last().unwrap());
            }
            let piece: Vec<_> = client.output(from).iter().copied().take(rng.usize(..12)).collect();
            client.advance(from, piece.len());
            got.extend(frames(&mut server, to, &piece).unwrap());
        }
        assert_eq!(got, sent);
    }
}

#[test]
fn a_persistent_engine_takes_frames_without_a_socket_and_outlives_one() {
    let (now, mut streams) = (Instant::now(), Streams::default());
    for payload in ["one", "two", "three"] {
        streams.send_to(OWNER, payload.as_bytes());
    }
    let first = streams.dial(now, StreamProtocol::Direct, address(), ());
    streams.attach(first, OWNER);
    assert_eq!((streams.counts(), streams.pools()[1].lent), ((0, 1), 0));
    streams.advance(first, 8 + "one".len() + 5);
    streams.close(first);
    assert_eq!(streams.socket_of(OWNER), None);

    let second = streams.dial(now, StreamProtocol::Direct, address(), ());
    streams.send(second, b"hello");
    let mut bytes = streams.output(second)[..3].to_vec();
    streams.advance(second, 3);
    streams.attach(second, OWNER);
    bytes.extend(drain(&mut streams, second));
    assert_eq!(received(&bytes).unwrap(), ["hello", "two", "three"].map(str::as_bytes));
    assert!(streams.output(first).is_empty(), "an old id reaches the slot's new stream");
}

#[test]
fn pools_lend_clean_engines_again_and_shrink_when_idle() {
    let (now, mut streams) = (Instant::now(), Streams::default());
    for _ in 0..3 {
        let dial = || streams.dial(now, StreamProtocol::Bootstrap, address(), ());
        for id in iter::repeat_with(dial).take(10).collect::<Vec<_>>() {
            assert!(streams.output(id).is_empty());
            streams.send(id, b"never written");
            assert_eq!(frames(&mut streams, id, b"WFTB\x01\0\0\x02a"), Ok(vec![]));
            streams.close(id);
        }
    }
    assert_eq!(streams.pools()[0], PoolStatus { lent: 0, idle: 10, created: 10, reused: 20 });
    while let Some(time) = streams.poll_timeout() {
        streams.handle_timeout(time);
    }
    assert_eq!(streams.pools()[0].idle, 0);
}

#[test]
fn a_warm_pool_allocates_nothing() {
    // The allocator counts for every thread, so this needs a process without the other tests.
    const ALONE: &str = "WEFT_TEST_ALONE";
    if env::var_os(ALONE).is_none() {
        let mut again = process::Command::new(env::current_exe().unwrap());
        again.args(["--exact", thread::current().name().unwrap()]).env(ALONE, "1");
        let report = String::from_utf8(again.output().unwrap().stdout).unwrap();
        return assert!(report.contains(" 1 passed"), "{report}");
    }
    let (now, mut streams, mut frame) = (Instant::now(), Streams::default(), Vec::new());
    let mut converse = |protocol| {
        let (caller, answerer) =
            (streams.dial(now, protocol, address(), ()), streams.accept(now, address(), ()));
        for (from, to) in [(caller, answerer), (answerer, caller)] {
            let mut bytes = [0; 208];
            streams.send(from, &[7; 200]);
            bytes.copy_from_slice(streams.output(from));
            streams.advance(from, bytes.len());
            assert_eq!(streams.read(to, &mut &bytes[..], &mut frame), Ok(Some(protocol)));
        }
        streams.close(caller).and(streams.close(answerer)).unwrap();
        while streams.poll_command().is_some() {}
    };
    let mut allocations_in_a_round = || {
        let region = Region::new(ALLOCATOR);
        let protocols = [StreamProtocol::Bootstrap, StreamProtocol::Direct];
        protocols.into_iter().cycle().take(1000).for_each(&mut converse);
        region.change().allocations + region.change().reallocations
    };
    assert!(allocations_in_a_round() > 0, "a cold pool must allocate");
    // The harness's own thread may still allocate during a round or two.
    assert!((0..20).any(|_| allocations_in_a_round() == 0));
}

#[test]
fn foreign_streams_are_told_apart() {
    assert_eq!(received(b"GET / HTTP/1.1\r\n"), Err(Fault::NotWeft));
    assert_eq!(received(b"WFTB\x01\0\0\0WFTD\x01\0\0\0"), Err(Fault::NotWeft));
    assert_eq!(received(b"WFTB\x09\0\0\0"), Err(Fault::Version(9)));
    assert_eq!(received(b"WFTD\x01\0\x10\x01"), Err(Fault::TooLong(4097)));
}

#[test]
fn the_oldest_temporary_connection_is_overdue_by_age_or_by_number() {
    let (now, mut streams) = (Instant::now(), Streams::default());
    let oldest = streams.accept(now, address(), ());
    (1..MAX_TEMPORARY).for_each(|_| _ = streams.accept(now, address(), ()));
    assert_eq!((streams.overdue(now), streams.overdue(now + TEMPORARY_LIFE)), (None, Some(oldest)));
    streams.accept(now, address(), ());
    assert_eq!(streams.overdue(now), Some(oldest));
}
