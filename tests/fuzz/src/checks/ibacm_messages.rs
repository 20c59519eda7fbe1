//! The bytes of one of ibacm's clients.
//!
//! Where they are cut does not matter, and each request gets one reply that its client can read.

use weft_protocol::{
    acm::{Counters, EndpointInfo, PerfScope, Reply, Request, Session, Status, Target},
    sa::{Gid, Lid, PKey, PathRecord},
};

const HEADER_LEN: usize = 16;
const ENTRY_LEN: usize = 72;
const RESOLVE: u8 = 1;
const ACK: u8 = 0x80;

pub(super) fn check(input: &[u8]) {
    let whole = serve(input, usize::MAX);
    assert_eq!(serve(input, 1 + input.len() % 97), whole);

    let mut rest = input;
    for (_, reply) in &whole {
        assert_eq!(
            (reply[0], reply[1], &reply[8..HEADER_LEN]),
            (1, rest[1] | ACK, &rest[8..HEADER_LEN])
        );
        assert_eq!(length(rest[1], reply), reply.len());
        rest = rest.get(length(rest[1], rest)..).unwrap_or_default();
    }
}

fn length(opcode: u8, message: &[u8]) -> usize {
    let order = if opcode == RESOLVE { u16::from_ne_bytes } else { u16::from_be_bytes };
    order([message[6], message[7]]).into()
}

/// Each request, with the bytes of its reply.
fn serve(input: &[u8], piece: usize) -> Vec<(Request, Vec<u8>)> {
    let (mut session, mut served) = (Session::default(), Vec::new());
    for bytes in input.chunks(piece) {
        session.handle_input(bytes);
        while let Some((token, request)) = session.poll_request() {
            session.handle_reply(token, &answer(&request));
            served.push((request, session.output().to_vec()));
            session.handle_written(session.output().len());
        }
    }
    session.handle_end();
    assert!(session.is_finished());
    served
}

/// Puts what the client said into the reply, so that the encoder meets it too.
fn answer(request: &Request) -> Reply {
    match request.clone() {
        Request::Resolve(Ok((Target::Path(wanted), _))) => {
            assert!(wanted.is_confirmed_by(&wanted.known));
            assert_eq!(wanted.destination.to_string().parse(), Ok(wanted.destination));
            Reply::Path { path: wanted.known, source: None }
        }
        Request::Resolve(Ok((Target::Address { destination, .. }, _))) => {
            assert_eq!(destination.to_string().parse().as_ref(), Ok(&destination));
            Reply::Path { path: PathRecord::default(), source: Some(destination) }
        }
        Request::Resolve(Err(status)) => Reply::Failure(status),
        Request::Counters(PerfScope::Address(address)) => Reply::Endpoint(EndpointInfo {
            device_guid: 1,
            port_number: 1,
            device_ports: 1,
            pkey: PKey::DEFAULT,
            addresses: vec![address],
        }),
        Request::Counters(_) => Reply::Counters(Counters::default()),
        Request::Endpoint { .. } | Request::Invalid => Reply::Failure(Status::Invalid),
    }
}

/// weft is never a client, so these follow `infiniband/acm.h`.
pub(super) fn seeds() -> Vec<Vec<u8>> {
    let entry = |flags: u32, kind: u16, info: &[u8]| {
        let mut bytes = [&flags.to_ne_bytes()[..], &kind.to_ne_bytes(), &[0; 2], info].concat();
        bytes.resize(ENTRY_LEN, 0);
        bytes
    };
    let message = |opcode: u8, entries: &[Vec<u8>]| {
        let length = (HEADER_LEN + ENTRY_LEN * entries.len()) as u16;
        let length = if opcode == RESOLVE { length.to_ne_bytes() } else { length.to_be_bytes() };
        [&[1, opcode, 0, 1, 0, 0][..], &length, &[7; 8], &entries.concat()].concat()
    };
    let (mut by_lid, mut by_gid) = (PathRecord::default(), PathRecord::default());
    (by_lid.destination_lid, by_gid.destination_gid) = (Lid(9), Gid([3; 16]));
    let mut seeds = vec![
        message(RESOLVE, &[entry(1 << 31, 0x10, &by_lid.to_bytes())]),
        message(RESOLVE, &[entry(1 << 30, 0x10, &by_gid.to_bytes())]),
        message(RESOLVE, &[entry(1, 2, &[192, 0, 2, 1]), entry(2, 1, b"gpu-7")]),
        message(RESOLVE, &[entry(2, 3, &[0xfd; 16])]),
        message(2, &[entry(1, 1, b"gpu-1")]),
        message(3, &[]),
    ];
    assert!(seeds.iter().all(|seed| serve(seed, 1)[0].0 != Request::Invalid));
    seeds.push(seeds.concat());
    seeds
}
