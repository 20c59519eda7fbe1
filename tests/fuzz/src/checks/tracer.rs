//! What weft-tracer reads from the kernel: its probes' records, and the descriptions of structures.

use std::{
    net::{Ipv6Addr, SocketAddr},
    time::Duration,
};

use weft_proto::v1::trace_event::Detail;
use weft_tracer::{
    btf::{Btf, Location},
    decode::Decoder,
    record::{Bytes, Kind, Number, RECORD_LEN},
};

pub(super) fn check_record(input: &[u8]) {
    let (decoder, boot) = (Decoder::new(4096), Duration::from_secs(1 << 30));
    assert!(input.len() == RECORD_LEN || decoder.decode(input, boot).is_none());
    let mut record = input.to_vec();
    record.resize(RECORD_LEN, 0);
    let Some(event) = decoder.decode(&record, boot) else { return };

    assert!(event.time.is_some_and(|time| time.seconds >= 1 << 30));
    assert!(!event.device.contains('\0'));
    if let Some(process) = event.process {
        assert!(process.pid != 0 && process.cgroup.starts_with('/'));
        assert!(!process.name.contains('\0') && !process.cgroup.contains('\0'));
    }
    match event.detail.unwrap() {
        Detail::QpModified(change) => {
            assert!(change.mtu.is_none_or(|mtu| [256, 512, 1024, 2048, 4096].contains(&mtu)));
            let path = change.path.unwrap_or_default();
            assert!(change.error == 0 || path.local_gid.is_empty());
            for gid in [path.local_gid, path.peer_gid] {
                assert!(gid.is_empty() || gid.parse::<Ipv6Addr>().is_ok());
            }
        }
        Detail::CmStep(step) => {
            assert!(step.kind != 0 && step.kind() as i32 == step.kind);
            for address in [step.local_address, step.peer_address] {
                assert!(address.is_empty() || address.parse::<SocketAddr>().is_ok());
            }
        }
        _ => {}
    }
}

pub(super) fn records() -> Vec<Vec<u8>> {
    let record = |kind: Kind| {
        let mut record = vec![0; RECORD_LEN];
        let ones = [Number::Pid, Number::LeaderPid, Number::Event, Number::Mtu, Number::PathFlags];
        for field in ones.into_iter().chain([Number::PathType]) {
            record[field.range().start] = 1;
        }
        record[Number::Kind.range().start] = kind as u8;
        record[Number::ThirdArgument.range()].fill(0xff);
        record[Bytes::PeerGid.range()].fill(0xfd);
        record[Bytes::LocalAddress.range().start] = 2;
        record[Bytes::PeerAddress.range().start] = 10;
        record[Bytes::Cgroup(0).range()].fill(b'x');
        record
    };
    Kind::ALL.map(record).into()
}

fn file(types: &[&[u32]], strings: &str) -> Vec<u8> {
    let (types, length) = (types.concat(), strings.len() as u32);
    let header = [0x01_eb9f, 24, 0, 4 * types.len() as u32, 4 * types.len() as u32, length];
    header.iter().chain(&types).flat_map(|word| word.to_le_bytes()).chain(strings.bytes()).collect()
}

/// `struct s { const int n; struct s *p; union { int a[4]; }; int b: 3; }`
fn kernel() -> Vec<u8> {
    let types: [&[u32]; 6] = [
        &[0, 1 << 24, 4, 32],
        &[1, 0x84 << 24 | 4, 40, 3, 3, 0, 5, 4, 64, 0, 5, 128, 9, 1, 3 << 24 | 256],
        &[0, 10 << 24, 1],
        &[0, 2 << 24, 2],
        &[0, 5 << 24 | 1, 16, 7, 6, 0],
        &[0, 3 << 24, 0, 1, 1, 4],
    ];
    file(&types, "\0s\0n\0p\0a\0b\0")
}

/// A module's own `struct s { struct s *q; int n; }`, where `q` points to the kernel's.
fn module() -> Vec<u8> {
    file(&[&[1, 4 << 24 | 2, 16, 11, 4, 0, 3, 1, 64]], "q\0")
}

pub(super) fn check_btf(input: &[u8]) {
    let kernel = kernel();
    let kernel = Btf::parse(&kernel, None).unwrap();
    for btf in [None, Some(&kernel)].into_iter().filter_map(|base| Btf::parse(input, base)) {
        for path in ["s", "s.n", "s.b", "s.p.p.a.3", "s.x|q.a"] {
            let pointers = btf.locate(path).map_or(0, |location| location.pointers.len());
            assert!(pointers <= path.matches('.').count());
        }
    }
}

pub(super) fn btf_files() -> Vec<Vec<u8>> {
    let files = [kernel(), module()];
    let kernel = Btf::parse(&files[0], None).unwrap();
    let module = Btf::parse(&files[1], Some(&kernel)).unwrap();
    let int = |pointers: &[u32], offset| {
        Some(Location { pointers: pointers.into(), offset, size: 4, is_pointer: false })
    };
    assert_eq!(kernel.locate("s.p.p.a.3"), int(&[8, 8], 28));
    assert_eq!([kernel.locate("s.a.4"), kernel.locate("s.b")], [None, None]);
    assert_eq!([module.locate("s.n"), module.locate("s.x|q.n")], [int(&[], 8), int(&[0], 0)]);
    files.to_vec()
}
