//! A client written from `dataplane/protocol/wire-protocol.md` alone, which posts whatever it likes
//! to its device.

use std::{rc::Rc, sync::Arc, time::Duration};

use bytes::Buf;
use weft_proto::v1;
use weft_rdma::{
    cm::{CmId, EventChannel, EventKind},
    verbs::*,
};

use super::{Lab, operations::MAX_COPIED, order, target::SMALL_LEN};
use crate::harness::{ALL_RIGHTS, eventually, noise, peer};

const CREDIT: u8 = 3;
const FETCH: u8 = 9;
const OPEN_LANE: u8 = 11;
const REQUEST: u8 = 13;
const TIMEOUT: Duration = Duration::from_secs(60);

struct Rogue {
    messages: QueuePair,
    buffers: Rc<BufferPool>,
    completions: Rc<CompletionQueue>,
    domain: Arc<ProtectionDomain>,
    id: CmId,
    channel: EventChannel,
}

impl Rogue {
    async fn connect(lab: &Lab, listener: &str) -> Self {
        Self::connect_to(lab.target.address(listener)).await
    }

    async fn connect_to(address: weft::Address) -> Self {
        let channel = EventChannel::new().unwrap();
        let id = CmId::new(&channel, 0).unwrap();
        let event = async || eventually("rdma_cm", async || channel.poll().unwrap()).await.kind;
        id.resolve_address(None, (address.ip(), address.port()).into(), TIMEOUT).unwrap();
        assert!(matches!(event().await, EventKind::AddressResolved));
        id.route_resolver().unwrap().resolve(TIMEOUT).unwrap();
        assert!(matches!(event().await, EventKind::RouteResolved));

        let device = Arc::new(id.open_device().unwrap());
        let (domain, completions) =
            (ProtectionDomain::new(&device).unwrap(), CompletionQueue::new(&device).unwrap());
        let buffers = BufferPool::new(&domain, 16 << 10, 4).unwrap();
        let receives = Receives::Own { completions: &completions, buffers };
        let messages = QueuePair::new(&domain, 4, receives).unwrap();
        id.connect(&messages, b"WFTQ\x01\x02").unwrap();
        assert!(matches!(event().await, EventKind::ConnectResponse));
        messages.connect(&id).and_then(|()| id.establish()).unwrap();
        Self {
            messages,
            buffers: BufferPool::new(&domain, 4096, 4).unwrap(),
            completions,
            domain,
            id,
            channel,
        }
    }

    fn copied(&self, bytes: &[u8]) -> Source {
        let mut buffer = self.buffers.take().unwrap();
        buffer[..bytes.len()].copy_from_slice(bytes);
        Source::Copied { buffer, len: bytes.len() }
    }

    fn send(&self, frame: &[u8]) {
        self.messages.refill().and_then(|()| self.messages.send(self.copied(frame))).unwrap();
    }

    async fn completion(&self, pair: &QueuePair, kind: WorkKind) -> Completion {
        eventually("a completion", async || {
            let mut polled = Vec::new();
            self.completions.poll(&mut polled);
            polled
                .into_iter()
                .find(|completion| (completion.qp_number, completion.kind) == (pair.number(), kind))
        })
        .await
    }

    /// Sends a frame, and gives the `total`, `value` and body of the answer.
    async fn ask(&self, kind: u8, total: u32, body: &[u8]) -> (u32, u64, Vec<u8>) {
        let header = [[kind, 0, 0, body.len() as u8], total.to_be_bytes(), [0; 4], [0; 4]].concat();
        self.send(&[&header, body].concat());
        let completion = self.completion(&self.messages, WorkKind::Receive).await;
        let mut answer = &completion.result().unwrap()[4..];
        (answer.get_u32(), answer.get_u64(), answer.into())
    }

    async fn key_of(&self, region: &str) -> RemoteAddress {
        let (key, _, body) = self.ask(REQUEST, 0, &[&[0; 17], region.as_bytes()].concat()).await;
        assert_eq!(body[0], 0, "{region} is not granted");
        RemoteAddress { key, address: (&body[2..]).get_u64() }
    }

    /// Makes room for a large message, and gives where it can be read.
    async fn await_rendezvous(&self) -> RemoteAddress {
        self.send(&[[CREDIT, 0, 0, 0], [0; 4], [0; 4], [1, 0, 0, 0]].concat());
        eventually("a rendezvous", async || {
            let mut polled = Vec::new();
            self.completions.poll(&mut polled);
            let mut frames = polled.iter().flat_map(|it| it.result().unwrap().chunks(16));
            let mut fields = &frames.find(|frame| frame[0] == FETCH)?[4..];
            Some(RemoteAddress { key: fields.get_u32(), address: fields.get_u64() })
        })
        .await
    }

    async fn open_lane(&self) -> QueuePair {
        let lane = QueuePair::new(&self.domain, 1, Receives::Nothing(&self.completions)).unwrap();
        let (qp_number, first_packet, _) = self.ask(OPEN_LANE, lane.number(), &[]).await;
        let peer = PairAddress { qp_number, first_packet: first_packet as u32 };
        lane.connect_beside(&self.id, 0, peer, RemoteRights::default()).unwrap();
        lane
    }

    async fn read(&self, lane: &QueuePair, from: RemoteAddress) -> Vec<u8> {
        lane.read(from, 8, self.buffers.take().unwrap()).unwrap();
        let completion = self.completion(lane, WorkKind::Send).await;
        completion.result().map(|_| completion.fetched.to_vec()).unwrap()
    }

    /// Posts work on a new lane, and says whether the peer's device allowed it.
    async fn is_allowed(&self, post: impl FnOnce(&QueuePair)) -> bool {
        let lane = self.open_lane().await;
        post(&lane);
        let completion = self.completion(&lane, WorkKind::Send).await;
        completion.result().inspect_err(|status| assert!(status.is_refusal(), "{status}")).is_ok()
    }

    async fn may_write(&self, to: RemoteAddress) -> bool {
        self.is_allowed(|lane| lane.write(self.copied(&[0xff; 2048]), to).unwrap()).await
    }

    async fn may_read(&self, from: RemoteAddress) -> bool {
        self.is_allowed(|lane| lane.read(from, 8, self.buffers.take().unwrap()).unwrap()).await
    }

    async fn may_add(&self, at: RemoteAddress) -> bool {
        self.is_allowed(|lane| {
            lane.atomic(at, RemoteAtomic::FetchAdd(1), self.buffers.take().unwrap()).unwrap()
        })
        .await
    }
}

pub(super) async fn the_device_refuses_a_peer_that_skips_every_check(lab: Lab) {
    let (rogue, neighbour, bystander) = (
        Rogue::connect(&lab, "main").await,
        Rogue::connect(&lab, "other").await,
        lab.connect("main"),
    );
    let data = rogue.key_of("data").await;
    assert!(rogue.may_write(data).await && rogue.may_read(data).await && rogue.may_add(data).await);
    assert_eq!(bystander.region("data").get(7, 2).await.unwrap(), [0, 0xff][..]);

    let small = rogue.key_of("small").await;
    for shift in [-1, SMALL_LEN as i64 - 2047] {
        let address = small.address.wrapping_add_signed(shift);
        assert!(!rogue.may_write(RemoteAddress { address, ..small }).await);
    }
    let read_only = rogue.key_of("read-only").await;
    assert!(!rogue.may_write(read_only).await && !rogue.may_add(read_only).await);
    assert!(!rogue.may_read(rogue.key_of("write-only").await).await);
    assert!(!rogue.may_add(rogue.key_of("on-the-cpu").await).await);
    let private = neighbour.key_of("private").await;
    assert!(neighbour.may_read(private).await);
    assert!(!rogue.may_read(private).await && !rogue.may_write(private).await);
    let fleeting = rogue.key_of("fleeting").await;
    order(&bystander, "release fleeting").await;
    assert!(!rogue.may_write(fleeting).await);

    for name in ["small", "read-only", "on-the-cpu", "private", "fleeting"] {
        assert!(order(&bystander, &format!("read {name}")).await == vec![0; SMALL_LEN], "{name}");
    }
    bystander.region("small").put(0, "still fine").await.unwrap();
    assert!(rogue.channel.poll().unwrap().is_none(), "the rogue's own connection stays, too");

    // The queue pair for messages leads to no region at all.
    rogue.messages.write(rogue.copied(b"x"), data).unwrap();
    let completion = rogue.completion(&rogue.messages, WorkKind::Send).await;
    assert!(completion.result().is_err_and(Status::is_refusal));
}

mod roce {
    use super::*;

    #[tokio::test]
    #[ignore = "needs the Soft-RoCE lab"]
    async fn no_other_client_can_read_a_rendezvous_even_with_its_key_and_address() {
        let (_process, _, api) = peer::daemon_with("--set connections.keepalive=off").await;
        let address = format!("{}:0", peer::THERE);
        let listener = v1::Listener { name: "in".into(), address, ..Default::default() };
        let address: weft::Address = api.listen(listener).await.unwrap().address.parse().unwrap();
        api.create_region("shared", 8, "").await.unwrap();
        api.grant("shared", v1::grant::Grantee::Listener("in".into()), ALL_RIGHTS).await.unwrap();
        let connect = async || Rogue::connect_to(address.clone()).await;
        let (plain_neighbour, neighbour) = (connect().await, connect().await);
        assert!(neighbour.may_read(neighbour.key_of("shared").await).await);

        for uses_a_region in [false, true] {
            let (receiver, message) = (connect().await, noise(MAX_COPIED + 1));
            let id = api.settled().await.remove(0).id;
            if uses_a_region {
                receiver.key_of("shared").await;
            }
            let lane = receiver.open_lane().await;
            let under_way = async {
                let exposed = receiver.await_rendezvous().await;
                assert!(!plain_neighbour.may_read(exposed).await, "{uses_a_region}");
                assert!(!neighbour.may_read(exposed).await, "{uses_a_region}");
                assert_eq!(receiver.read(&lane, exposed).await, message[..8]);
            };
            tokio::select! {
                sent = api.send(&id, 0, message.clone()) => panic!("it was not read: {sent:?}"),
                () = under_way => {}
            }
        }
    }
}
