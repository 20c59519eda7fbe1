use std::{
    fs::File,
    os::unix::fs::FileExt,
    sync::atomic::{AtomicU64, Ordering},
};

use bytes::Bytes;

use super::*;
use crate::verbs::{PairAddress, Pinned, RemoteAtomic, RemoteRights, Source, WorkKind};

fn pattern(len: usize) -> Bytes {
    (0..len).map(|index| (index % 251) as u8).collect()
}

/// Through the kernel, since valgrind does not see a device write and would call these undefined.
fn copy_of(bytes: &[u8]) -> Vec<u8> {
    let (memory, mut copy) = (File::open("/proc/self/mem").unwrap(), vec![0; bytes.len()]);
    memory.read_exact_at(&mut copy, bytes.as_ptr() as u64).unwrap();
    copy
}

#[test]
#[ignore = "needs the Soft-RoCE lab"]
fn each_form_of_send_arrives_and_a_flush_returns_the_buffers() {
    let host = Host::new();
    let (client, server) = host.connect();
    let data = pattern(BUFFER_LEN);
    let in_place =
        |range| Source::Gather(vec![Pinned::source(&host.domain, data.slice(range)).unwrap()]);
    // More than either side has receive buffers.
    for (from, to) in [(&client, &server), (&server, &client)].repeat(2) {
        let copied =
            |len: usize| (Source::Copied { buffer: host.buffer(&data), len }, &data[..len]);
        let part = in_place(7..1507);
        for (source, sent) in [copied(0), copied(128), copied(BUFFER_LEN), (part, &data[7..1507])] {
            from.pair.send(source).unwrap();
            let done = completions(&host.queue, 2);
            let received = done.iter().find(|it| it.kind == WorkKind::Receive).unwrap();
            assert_eq!((received.qp_number, received.result()), (to.pair.number(), Ok(sent)));
        }
        to.pair.refill().unwrap();
    }
    let whole = || Source::Copied { buffer: host.buffer(&data), len: BUFFER_LEN };
    client.pair.send_before_another(whole()).unwrap();
    client.pair.send_before_another(in_place(0..9)).unwrap();
    assert!(completions(&host.queue, 2).iter().all(|done| done.kind == WorkKind::Receive));
    assert_eq!(client.pair.sends_in_flight(), 2, "until a later request completes");
    server.pair.refill().unwrap();
    client.pair.probe().unwrap();
    assert_eq!(completions(&host.queue, 1)[0].result(), Ok(&[][..]));
    assert_eq!((host.buffers.in_use(), data.is_unique()), (0, true));
    assert_eq!(client.pair.sends_in_flight(), 0);

    client.id.disconnect().unwrap();
    assert!(matches!(host.event(), Event { kind: EventKind::Disconnected, token: 3, .. }));
    server.id.disconnect().and_then(|()| server.pair.flush()).unwrap();
    for flushed in completions(&host.queue, 4) {
        let status = flushed.result().unwrap_err();
        assert!(status.is_flush() && status.to_string().contains("Flush"), "{status}");
    }
}

#[test]
#[ignore = "needs the Soft-RoCE lab"]
fn remote_memory_is_written_read_and_changed_until_it_is_unpinned() {
    const LEN: usize = 4 * BUFFER_LEN;
    let host = Host::new();
    let (client, server) = host.connect();
    let rights = RemoteRights { read: true, write: true, atomic: true };
    let [lane, target] =
        [(); 2].map(|()| QueuePair::new(&host.domain, 4, Receives::Nothing(&host.queue)).unwrap());
    for (own, id, peer) in [(&lane, &client.id, &target), (&target, &server.id, &lane)] {
        let peer = PairAddress { qp_number: peer.number(), first_packet: 9 };
        own.connect_beside(id, 9, peer, rights).unwrap();
    }
    let words = Arc::new((0..LEN / 8).map(|_| AtomicU64::new(0)).collect::<Box<[_]>>());
    let region = Pinned::shared(&host.domain, words.clone(), LEN, rights).unwrap();
    let (remote, data) = (region.remote_address(), pattern(LEN));
    let fetched = |posted: crate::error::Result<()>| {
        posted.unwrap();
        let done = completions(&host.queue, 1).remove(0);
        done.result().map(|_| copy_of(&done.fetched))
    };

    let parts = [data.slice(..100), data.slice(100..)];
    let parts = parts.map(|part| Pinned::source(&host.domain, part).unwrap());
    fetched(lane.write(Source::Gather(parts.into()), remote)).unwrap();
    for len in [0, 100, LEN] {
        assert_eq!(fetched(lane.read(remote, len, host.buffer(&[]))).unwrap(), data[..len]);
    }
    words[0].store(40, Ordering::SeqCst);
    let swap = RemoteAtomic::CompareSwap { expected: 42, new: 7 };
    for (atomic, old) in [(RemoteAtomic::FetchAdd(2), 40u64), (swap, 42)] {
        let word = fetched(lane.atomic(remote, atomic, host.buffer(&[]))).unwrap();
        assert_eq!(word, old.to_ne_bytes());
    }
    assert_eq!(words[0].load(Ordering::SeqCst), 7);

    let message = Pinned::exposed(&host.domain, data.clone()).unwrap();
    assert_eq!(fetched(lane.read(message.remote_address(), LEN, host.buffer(&[]))).unwrap(), data);
    drop(region);
    assert!(fetched(lane.read(remote, LEN, host.buffer(&[]))).unwrap_err().is_refusal());
    assert_eq!(Arc::strong_count(&words), 1);
}
