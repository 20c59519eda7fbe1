//! The bytes that other releases expect. The MACs and hashes were worked out from
//! `wire-protocol.md` with Python's `hmac`, not by this code.

use super::{
    auth::SessionKeys,
    bootstrap::{self, BootstrapMessage, Introduction, Negotiated},
    frame::{Envelope, Frame, Item, Parser},
    packet::{Ack, Body, FIRST_NUMBER, Gaps, Header, MAX_GAPS},
    *,
};
use crate::{
    PortName, QpNumber,
    sa::{Gid, PKey},
    stream::{StreamProtocol, Streams},
};

const HEADER: Header = Header { rail: RailId(2), key_id: 7, slot: 9, fence: 0x3333_3333 };

fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

#[test]
fn packets_keep_their_bytes() {
    let delay = Duration::from_micros(0x0d0e);
    let ack = Ack { received: 0x100, echo: 0x0a0b, delay, window: 0x4000 };
    let mut space = [[0; 8]; MAX_GAPS];
    let gaps = Gaps::encode(0x100, [0x110..0x130, 0x131..0x133].into_iter(), &mut space);
    let acked = "0000000000000100 00000a0b 0d0e 00004000";
    let data = Body::Data { ack, serial: 5, offset: 6, bytes: b"hi" };
    for (body, kind, rest) in [
        (data, 1, &*format!("{acked} 00000005 0000000000000006 6869")),
        (Body::Ack(ack, Gaps::default()), 2, acked),
        (Body::Ack(ack, gaps), 3, &format!("{acked} 00000010 00000020 00000001 00000002")),
        (Body::Ping { token: 10 }, 4, "0000000a"),
        (Body::Pong { token: 10, size: 1472, delay }, 5, "0000000a 05c0 00000d0e"),
        (Body::Probe { token: 10 }, 8, "0000000a"),
        (
            Body::ProbeReply { token: 10, delay, heard: 5, is_stalled: true },
            9,
            "0000000a 00000d0e 0000000000000005 01",
        ),
        (
            Body::End { first_open: FIRST_NUMBER, first_unseen: 2, is_leaving: true },
            6,
            "fffffff0 00000002 01",
        ),
        (Body::Attach { count: 3 }, 7, "00000003"),
    ] {
        let mut expected = hex(&format!("01 {kind:02x} 02 07 00000009 33333333 {rest}"));
        let mut buffer = [0; MIN_MTU as usize];
        let length = HEADER.encode(body, &mut buffer);
        assert_eq!(buffer[..length], expected, "{body:?}");
        if !matches!(kind, 1 | 3) {
            expected.extend(b"a later field");
        }
        assert_eq!(Header::decode(&expected), Some(HEADER));
        assert_eq!(Body::decode(&expected), Some(body));
    }
    assert_eq!(MAX_GAPS, 26);
}

#[test]
fn fences_and_tags_keep_their_bytes() {
    let (sender, receiver) = ([0x11; 16], [0x22; 16]);
    assert_eq!(Header::fence_of(&sender, &receiver), HEADER.fence);
    let mut buffer = [0; 32];
    let length = HEADER.encode(Body::Ping { token: 10 }, &mut buffer);
    SessionKeys::new(&keyring(&[7]), 7, &sender, &receiver).seal(&mut buffer, length);
    assert_eq!(buffer[length..], hex("5fc1e74a03174bca46c327619639b2c9"));
}

#[test]
fn frames_keep_their_bytes() {
    let (number, envelope) = (0x0102_0304, Envelope { channel: 5, tag: 6, length: 7 });
    let request = |eager| Frame::Request { number, envelope, eager };
    for (frame, expected) in [
        (request(false), "01 01020304 00000005 0000000000000006 00000007"),
        (request(true), "02 01020304 00000005 0000000000000006 00000007"),
        (Frame::Reply { number }, "03 01020304"),
        (Frame::Fragment { number, length: 7 }, "04 01020304 00000007"),
        (Frame::Complete { number }, "05 01020304"),
        (Frame::DataOk { number }, "06 01020304"),
        (Frame::Cancel { number }, "07 01020304"),
        (Frame::Dropped { number }, "08 01020304"),
        (Frame::NoRoom { number }, "0b 01020304"),
        (Frame::NotStored { number, fault: StoreFault::DiskFull }, "0c 01020304"),
        (Frame::NotStored { number, fault: StoreFault::Other }, "0d 01020304"),
        (Frame::Evicted { number, was_claimed: false }, "0e 01020304"),
        (Frame::Evicted { number, was_claimed: true }, "0f 01020304"),
        (Frame::Keepalive, "09 00000000"),
        (
            Frame::Trace { number, trace: TRACE },
            "0a 01020304 11111111111111111111111111111111 2222222222222222 01",
        ),
    ] {
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        assert_eq!(bytes, hex(expected), "{frame:?}");
        let parsed = Parser::default().next(&mut &bytes[..]);
        assert!(matches!(parsed, Ok(Some(Item::Frame(parsed))) if parsed == frame), "{frame:?}");
    }
}

#[test]
fn stream_headers_keep_their_bytes() {
    for (protocol, expected) in [
        (StreamProtocol::Bootstrap, b"WFTB\x01\0\0\x02hi"),
        (StreamProtocol::Direct, b"WFTD\x01\0\0\x02hi"),
    ] {
        let mut streams = Streams::default();
        let stream = streams.dial(Instant::now(), protocol, address(0), ());
        streams.send(stream, b"hi");
        assert_eq!(streams.output(stream), expected);
    }
}

#[test]
fn greetings_and_refusals_keep_their_bytes() {
    let mut bytes = Vec::new();
    let identity =
        Identity { name: "a".into(), epoch: 5, asker: address(1).ip(), is_stalled: true };
    bootstrap::greeting(&[0xaa; 16], [9, 7].into_iter(), &identity, &mut bytes);
    let start = "01 aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa 02 09 07";
    let rest = "01 61 02 0000000000000005 00000000000000000000ffff0a000001 01";
    assert_eq!(bytes, hex(&format!("{start} {rest}")));
    bytes.extend(b"a later field");
    assert!(matches!(
        BootstrapMessage::decode(&bytes, address(0)),
        Some(BootstrapMessage::Greeting { challenge: [0xaa, ..], key_ids: [9, 7], identity: it }) if it == identity
    ));
    for (rest, version) in [("", 1), ("01 61", 1), ("01 61 03", 3)] {
        let bytes = hex(&format!("{start} {rest}"));
        let message = BootstrapMessage::decode(&bytes, address(0));
        assert!(
            matches!(message, Some(BootstrapMessage::OtherVersion(it)) if it == version),
            "{rest}"
        );
    }

    let addresses = [address(1), address(2)];
    let conflict = NameConflict { name: "a".into(), addresses, both_answer: true };
    let [first, second] = [1, 2].map(|host| format!("00000000000000000000ffff0a00000{host} 1d25"));
    assert_eq!(bootstrap::name_in_use(&conflict), hex(&format!("03 06 01 {first} {second}")));
    assert_eq!(bootstrap::try_again(), [3, 5]);

    let refusals =
        [Refusal::NoCommonKey, Refusal::WrongKey, Refusal::WrongName, Refusal::TooManyPeers];
    for (code, refusal) in (1..).zip(refusals) {
        assert_eq!((bootstrap::refusal(refusal), Refusal::from_wire(code)), ([3, code], refusal));
    }
    assert!(matches!(
        BootstrapMessage::decode(&[3, 99, 0], address(0)),
        Some(BootstrapMessage::Refusal(Refusal::Other))
    ));
}

#[test]
fn introductions_keep_their_bytes() {
    let (gid, qp, qkey) = (Gid([0x33; 16]), QpNumber(17), 5);
    let rails = [
        (0, 1472, RailAddress::Udp(address(2))),
        (1, 4096, RailAddress::Roce { gid, qp, qkey }),
        (2, 2048, RailAddress::InfiniBand { gid, qp, qkey, pkey: PKey(0x8001) }),
    ]
    .map(|(number, mtu, address)| {
        let port = (number > 0).then(|| PortName { device: "mlx5_0".into(), number });
        Rail { id: RailId(number), port, address, mtu }
    });
    let introduction = Introduction {
        name: "a",
        to: "bb",
        epoch: 0x0102_0304_0506_0708,
        nonce: [0x11; 16],
        partner: Some([0x22; 16]),
        slot: 9,
        no_input_for: 1500 * MILLI,
        listen: address(1),
        rails: rails.iter().map(Rail::announce).collect(),
        rail_names: rails.iter().map(RailName::of).collect(),
        standings: vec![(
            0x00b8_f58f,
            probe::Standing { sound: 14, lossy: 1, unreached: 2, is_failing: true },
        )],
    };
    let body = hex("
        01 61 02 6262 0102030405060708
        11111111111111111111111111111111
        22222222222222222222222222222222
        00000009 000005dc
        00000000000000000000ffff0a000001 1d25 03
        18 01 00 05c0 00 00 00000000000000000000ffff0a000002 1d25
        24 02 01 1000 06 6d6c78355f30 01 33333333333333333333333333333333 00000011 00000005
        26 03 02 0800 06 6d6c78355f30 02 33333333333333333333333333333333 00000011 00000005 8001
        08 00b8f58f 0e 01 02 01");
    let (keys, negotiated) =
        (keyring(&[7]), Negotiated { challenges: [[0xaa; 16], [0xbb; 16]], key_id: 7 });
    for (key, from_caller, proof) in [
        (keys.get(7), true, "aea08da3dfdff4e23e1ad1e7be35fb9cc9404191a5d26801d4c32e9b3ca8e70a"),
        (keys.get(7), false, "5a0673f0c703cff1b5da83397ebc74f391b9e99db826bf6a025d436ee8b264ca"),
        (None, true, &"00".repeat(32)),
    ] {
        let mut bytes = Vec::new();
        introduction.encode(&negotiated, key, from_caller, &mut bytes);
        assert_eq!(bytes, [&[2], &body[..], &hex(proof)].concat());
    }

    // A later release may add a kind of rail, and fields at the end.
    let (start, standings) = body.split_at(body.len() - 9);
    let mut later = [start, &hex("20 09 03 1000"), &[0; 28], standings, b"a later field"].concat();
    later[71] += 1;
    assert_eq!(Introduction::decode(&later, address(5)), Some(introduction));
}
