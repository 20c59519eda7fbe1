//! Messages are built here byte by byte from `infiniband/acm.h`, without the code under test.

use std::iter;

use super::*;
use crate::sa::{Destination, Gid, Lid, PKey, PathRecord};

const SOURCE: u32 = 1;
const DESTINATION: u32 = 2;
const NODELAY: u32 = 1 << 30;
const QUERY_SA: u32 = 1 << 31;

fn entry(flags: u32, kind: u16, info: &[u8]) -> Vec<u8> {
    let mut bytes = [&flags.to_ne_bytes()[..], &kind.to_ne_bytes(), &[0; 2], info].concat();
    bytes.resize(72, 0);
    bytes
}

fn message(opcode: u8, data: [u8; 3], transaction: u8, body: &[u8]) -> Vec<u8> {
    let length = 16 + body.len() as u16;
    let length = if opcode & 0xf == 1 { length.to_ne_bytes() } else { length.to_be_bytes() };
    [&[1, opcode, 0][..], &data, &length, &[transaction; 8], body].concat()
}

fn resolve(entries: &[Vec<u8>]) -> Vec<u8> {
    message(1, [0; 3], 7, &entries.concat())
}

fn path_to(lid: u16) -> PathRecord {
    PathRecord { destination_lid: Lid(lid), ..PathRecord::default() }
}

fn by_lid(flags: u32, lid: u16) -> Vec<u8> {
    entry(flags, 0x10, &path_to(lid).to_bytes())
}

fn address(text: &str) -> Address {
    text.parse().unwrap()
}

fn decode(bytes: &[u8]) -> Request {
    let mut session = Session::default();
    session.handle_input(bytes);
    session.poll_request().unwrap().1
}

fn encode(request: &[u8], reply: &Reply) -> Vec<u8> {
    let mut session = Session::default();
    session.handle_input(request);
    let (token, _) = session.poll_request().unwrap();
    session.handle_reply(token, reply);
    session.output().into()
}

#[test]
fn a_path_entry_gives_the_destination_and_the_mode() {
    for (flags, mode) in [
        (0, Mode::Wait),
        (NODELAY, Mode::NoDelay),
        (QUERY_SA, Mode::QuerySa),
        (QUERY_SA | NODELAY, Mode::QuerySa),
    ] {
        let request = PathRequest { destination: Destination::Lid(Lid(9)), known: path_to(9) };
        let expected = Request::Resolve(Ok((Target::Path(request), mode)));
        assert_eq!(decode(&resolve(&[by_lid(flags, 9)])), expected);
    }
    let known = PathRecord { destination_gid: Gid([3; 16]), ..PathRecord::default() };
    let request = PathRequest { destination: Destination::Gid(Gid([3; 16])), known };
    assert_eq!(
        decode(&resolve(&[entry(0, 0x10, &known.to_bytes())])),
        Request::Resolve(Ok((Target::Path(request), Mode::Wait)))
    );
}

#[test]
fn addresses_come_in_any_order_and_a_path_after_them_is_only_a_hint() {
    let to = entry(DESTINATION | NODELAY, 1, b"GPU-7\0left over");
    let target =
        Target::Address { source: Some(address("10.0.0.1")), destination: address("gpu-7") };
    assert_eq!(
        decode(&resolve(&[to, entry(SOURCE, 2, &[10, 0, 0, 1]), by_lid(0, 9)])),
        Request::Resolve(Ok((target, Mode::NoDelay)))
    );
}

#[test]
fn a_malformed_resolve_gets_the_status_that_names_its_fault() {
    let (from, to) = (entry(SOURCE, 1, b"a"), entry(DESTINATION, 1, b"b"));
    for (entries, status) in [
        (vec![], Status::DestinationType),
        (vec![from.clone()], Status::DestinationType),
        (vec![entry(DESTINATION, 9, b"b")], Status::DestinationType),
        (vec![entry(SOURCE, 9, b"a"), to.clone()], Status::SourceType),
        (vec![from.clone(), from, to.clone()], Status::SourceAddress),
        (vec![to.clone(), to], Status::DestinationAddress),
        (vec![entry(DESTINATION, 1, &[b'x'; 64])], Status::DestinationAddress),
        (vec![by_lid(0, 0)], Status::DestinationAddress),
        (vec![by_lid(0, 0xc000)], Status::DestinationAddress),
        (vec![vec![0; 71]], Status::Invalid),
    ] {
        assert_eq!(decode(&resolve(&entries)), Request::Resolve(Err(status)), "{entries:?}");
    }
}

#[test]
fn queries_name_their_endpoint_by_index_or_by_address() {
    for (bytes, request) in [
        (message(2, [0; 3], 0, &[]), Request::Counters(PerfScope::Server)),
        (message(2, [0, 3, 0], 0, &[]), Request::Counters(PerfScope::Index(3))),
        (
            message(2, [0; 3], 0, &entry(SOURCE, 1, b"a")),
            Request::Counters(PerfScope::Address(address("a"))),
        ),
        (message(3, [2, 1, 0], 0, &[]), Request::Endpoint { index: 2, port_number: Some(1) }),
        (message(3, [2, 0, 0], 0, &[]), Request::Endpoint { index: 2, port_number: None }),
        (message(4, [0; 3], 0, &[]), Request::Invalid),
    ] {
        assert_eq!(decode(&bytes), request);
    }
}

#[test]
fn each_reply_has_the_layout_and_the_byte_order_of_the_header_file() {
    let request = resolve(&[by_lid(0, 9)]);
    let path = Reply::Path { path: path_to(9), source: Some(address("10.0.0.1")) };
    let body = [by_lid(0x2b, 9), entry(SOURCE, 2, &[10, 0, 0, 1])].concat();
    assert_eq!(encode(&request, &path), message(0x81, [0; 3], 7, &body));

    let mut failure = message(0x81, [0; 3], 7, &[]);
    failure[2] = 3;
    assert_eq!(encode(&request, &Reply::Failure(Status::NoData)), failure);

    let mut counters = Counters::default();
    counters.count(Counter::NoData);
    let body = [0, 0, 1, 0, 0, 0, 0].map(u64::to_be_bytes).concat();
    assert_eq!(
        encode(&message(2, [0; 3], 5, &[]), &Reply::Counters(counters)),
        message(0x82, [7, 0, 0], 5, &body)
    );

    let endpoint = |addresses| {
        let (device_guid, pkey) = (0x0102, PKey(0x8001));
        let info = EndpointInfo { device_guid, port_number: 1, device_ports: 2, pkey, addresses };
        encode(&message(3, [1, 0, 0], 5, &[]), &Reply::Endpoint(info))
    };
    let text = |text: &[u8]| entry(0, 0, text)[8..].to_vec();
    let fixed = vec![0, 0, 0, 0, 0, 0, 1, 2, 1, 2, 0, 0, 0x80, 1, 0, 1];
    let body = [fixed, text(b"weft"), text(b"10.0.0.1")].concat();
    assert_eq!(endpoint(vec![address("10.0.0.1")]), message(0x83, [1, 0, 0], 5, &body));
    let longest = endpoint(vec![address("a"); 2000]);
    assert_eq!(usize::from(u16::from_be_bytes([longest[6], longest[7]])), longest.len());
}

#[test]
fn requests_are_the_same_wherever_the_stream_is_cut() {
    let messages = [resolve(&[by_lid(0, 9)]), message(2, [0; 3], 1, &[]), resolve(&[by_lid(0, 4)])];
    let (stream, expected) = (messages.concat(), messages.map(|message| decode(&message)));
    for size in 1..=stream.len() {
        let (mut session, mut requests) = (Session::default(), Vec::new());
        for piece in stream.chunks(size) {
            assert!(session.wants_input());
            session.handle_input(piece);
            requests.extend(iter::from_fn(|| session.poll_request()).map(|(_, request)| request));
        }
        assert_eq!(requests, expected, "in pieces of {size}");
    }
}

#[test]
fn a_client_that_asks_too_much_or_does_not_read_is_not_read() {
    let mut session = Session::default();
    session.handle_input(&resolve(&[by_lid(0, 9)]).repeat(1000));
    let tokens: Vec<_> = iter::from_fn(|| session.poll_request()).collect();
    assert_eq!((tokens.len(), session.wants_input()), (session::MAX_PENDING, false));

    let reply = Reply::Path { path: path_to(9), source: None };
    tokens.into_iter().for_each(|(token, _)| session.handle_reply(token, &reply));
    while let Some((token, _)) = session.poll_request() {
        session.handle_reply(token, &reply);
    }
    assert!(session.output().len() < 9000 && !session.wants_input());
    session.handle_written(session.output().len());
    assert!(session.poll_request().is_some());
}

#[test]
fn a_session_is_idle_only_between_a_written_reply_and_the_next_byte() {
    let (mut session, request) = (Session::default(), resolve(&[by_lid(0, 9)]));
    for piece in request.chunks(50) {
        session.handle_input(piece);
        assert!(!session.is_idle());
    }
    let (token, _) = session.poll_request().unwrap();
    assert!(!session.is_idle());
    session.handle_reply(token, &Reply::Failure(Status::NoData));
    assert!(!session.is_idle());
    session.handle_written(16);
    assert!(session.is_idle());
}

#[test]
fn a_header_without_sense_is_answered_and_ends_the_session() {
    for (offset, byte) in [(0, 2), (7, 15), (6, 3)] {
        let good = message(2, [0; 3], 1, &[]);
        let mut bad = good.clone();
        bad[offset] = byte;
        let mut session = Session::default();
        session.handle_input(&[bad, good].concat());
        let (token, request) = session.poll_request().unwrap();
        assert!(request == Request::Invalid && session.poll_request().is_none());
        session.handle_reply(token, &Reply::Failure(Status::Invalid));
        assert!(!session.wants_input() && !session.is_finished());
        session.handle_written(16);
        assert!(session.is_finished());
    }
}

#[test]
fn damaged_streams_end_with_every_request_answered() {
    let mut random = fastrand::Rng::with_seed(1);
    let clean = [resolve(&[entry(SOURCE, 3, &[1]), entry(DESTINATION, 1, b"b")]), resolve(&[])];
    for _ in 0..2000 {
        let mut stream = clean.concat().repeat(2);
        for _ in 0..random.usize(1..6) {
            let at = random.usize(..stream.len());
            stream[at] = random.u8(..);
        }
        let mut session = Session::default();
        session.handle_input(&stream[..random.usize(..=stream.len())]);
        session.handle_end();
        while let Some((token, _)) = session.poll_request() {
            session.handle_reply(token, &Reply::Failure(Status::Invalid));
            assert_eq!(session.output().len(), 16);
            session.handle_written(16);
        }
        assert!(session.is_finished());
    }
}

#[test]
fn a_path_is_confirmed_only_by_one_that_agrees_with_all_that_the_client_knows() {
    let found = PathRecord { destination_gid: Gid([3; 16]), mtu_code: 4, ..path_to(9) };
    let confirms = |known| {
        PathRequest { destination: Destination::Lid(Lid(9)), known }.is_confirmed_by(&found)
    };
    assert!(confirms(path_to(9)) && confirms(found));
    assert!(!confirms(PathRecord { destination_gid: Gid([4; 16]), ..found }));
    assert!(!confirms(PathRecord { mtu_code: 5, ..found }));
}
