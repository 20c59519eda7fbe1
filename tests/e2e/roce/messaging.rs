//! Messages between the two hosts over UD queue pairs, on two rails.

use weft_proto::v1::*;

use super::{Host, Impairment, KEY, SecondRail, here, there};
use crate::{
    bench,
    harness::{
        Api, Builder, Daemon, error_reason, eventually, millis, noise,
        peer::{self, HERE, Remote, THERE},
    },
    messaging::bench::request,
};

const TRAFFIC_CLASS: u8 = 104;
/// The ports on eth0 and on eth1.
const FIRST: &str = "rxe0:1";
const SECOND: &str = "rxe1:1";

/// A weftd on each host, named `here` and `there`, and a second rail between them.
struct Hosts {
    _rail: SecondRail,
    daemon: Daemon,
    near: Api,
    far: Api,
    _process: Remote,
}

impl Hosts {
    /// `mtus` are those of eth1, here and there.
    async fn start(mtus: [u32; 2], builder: Builder) -> Self {
        let _rail = SecondRail::set_up(mtus).await;
        let flags = |name, ip| {
            format!(
                "--name {name} --peer-listen {ip}:0 --cluster-key-file {KEY} --set messaging.echo=true \
                 --set messaging.peer_timeout=2m --set messaging.traffic_class={TRAFFIC_CLASS} \
                 --set messaging.service_level=3"
            )
        };
        let (near, far) = (builder.args(flags("here", HERE).split(' ')), flags("there", THERE));
        let (daemon, (_process, _, far)) = tokio::join!(near.start(), peer::daemon_with(&far));
        Self { near: daemon.api(), far, daemon, _process, _rail }
    }

    /// Begins a session, with this port as its first choice.
    async fn meet(&self, port: &str) {
        let address = self.far.messaging_status().await.address;
        let peer = Peer { name: "there".into(), address, port: port.into(), ..Default::default() };
        self.near.create_peer(peer, "").await.unwrap();
        self.near.ping("there").await.unwrap();
    }

    /// Sends messages of these lengths, which must arrive intact and in order.
    async fn carry(&self, lengths: &[usize]) {
        assert_carried((&self.near, "there"), &self.far, lengths).await;
    }

    /// The same, and most of their bytes must have left by this port. Not all: a guest that stalls
    /// for half a second looks like a dead rail, and another is used until it answers.
    async fn carry_over(&self, port: &str, lengths: &[usize]) {
        let before = self.bytes_sent(port).await;
        self.carry(lengths).await;
        let (sent, total) = (self.bytes_sent(port).await - before, lengths.iter().sum::<usize>());
        assert!(sent > 0.75 * total as f64, "{port} carried {sent} bytes of {total}");
        self.session_when(|session| session.route == Some(verbs(port))).await;
    }

    async fn bytes_sent(&self, port: &str) -> f64 {
        let labels = [("route", "verbs"), ("port", port)];
        self.daemon.metrics().await.value("weft_ud_sent_bytes_total", &labels).unwrap()
    }

    /// Keeps the session in use, since an idle one tests no path, until it is as `wanted`.
    async fn session_when(&self, wanted: impl Fn(&PeerSession) -> bool) -> PeerSession {
        eventually("the session to change", async || {
            self.carry(&[1]).await;
            self.near.peer("there").await.unwrap().session.filter(&wanted)
        })
        .await
    }
}

async fn assert_carried((from, peer): (&Api, &str), to: &Api, lengths: &[usize]) {
    let send = async {
        for &length in lengths {
            from.send_message(peer, length as u64, noise(length)).await.unwrap();
        }
    };
    let receive = async {
        for &length in lengths {
            let message = to.receive_message().await.unwrap();
            assert_eq!(message.tag, length as u64);
            assert!(message.data == noise(length), "the message of {length} bytes was damaged");
        }
    };
    tokio::join!(send, receive);
}

fn verbs(port: &str) -> Route {
    Route { kind: RouteKind::Verbs.into(), port: port.into() }
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn a_channel_that_nobody_reads_starves_no_other() {
    let hosts = Hosts::start([1500, 1500], Daemon::builder().set("messaging.inbox", "1MiB")).await;
    hosts.meet(FIRST).await;
    let unread = SendMessageRequest {
        peer: "here".into(),
        channel: 1,
        timeout: millis(2000),
        ..Default::default()
    };
    eventually("the channel to fill", async || {
        let sent = hosts.far.send_message_with(unread.clone(), noise(30_000)).await;
        sent.err().filter(|late| late.message().contains("no room"))
    })
    .await;
    assert_carried((&hosts.far, "here"), &hosts.near, &[1, 60_000]).await;
    let route = hosts.far.peer("here").await.unwrap().session.unwrap().route.unwrap();
    assert_eq!(route.kind(), RouteKind::Verbs);
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn probes_take_each_ports_queue_pair_and_fail_rather_than_fall_back() {
    // The two rails are different networks, which the mesh has to find out.
    let settings = "mesh.interval = '100ms'\nmesh.timeout = '3s'";
    let hosts = Hosts::start([1500, 1500], Daemon::builder().config(settings)).await;
    let address = hosts.far.messaging_status().await.address;
    hosts.daemon.reload(&format!("{settings}\nmesh.peers = '{address}'")).await;
    let path_when = async |port: &str, wanted: fn(&ProbePath) -> bool| {
        let is_wanted =
            |path: &ProbePath| path.rail == port && path.peer_rail == port && wanted(path);
        eventually(port, async || {
            hosts.near.probes().await.unwrap().paths.into_iter().find(is_wanted)
        })
        .await
    };
    for port in [FIRST, SECOND] {
        assert_eq!(path_when(port, |path| path.answered_count >= 5).await.peer, "there");
    }

    here("ip route del 203.0.113.0/24").await;
    path_when(SECOND, |path| path.no_route).await;
    assert!(!path_when(FIRST, |path| path.current).await.no_route);
    here("ip route add 203.0.113.0/24 dev eth1").await;
    let rails = hosts.near.probes().await.unwrap().rails;
    let second = rails.iter().find(|it| it.name == SECOND).unwrap();
    assert_eq!(second.hardware_address, here("cat /sys/class/net/eth1/address").await.trim());

    here("ip neighbour replace 203.0.113.2 dev eth1 lladdr 2:0:0:0:0:99").await;
    Impairment::cut("eth1").await;
    path_when(SECOND, |path| path.silent_hardware_addresses.contains(&"02:00:00:00:00:99".into()))
        .await;
    path_when(SECOND, |path| path.lost_unexplained_count >= 16).await;
    let finished = hosts.daemon.weftctl(&["mesh"]).await;
    let suspect = format!("path.loss: here {SECOND} to there {SECOND}");
    assert!(finished.stdout.contains(&suspect), "{finished:?}");
    let metrics = hosts.daemon.metrics().await;
    assert_eq!(metrics.value("weft_probe_sent_total", &[("route", "udp")]), None);

    here("ip address del 203.0.113.1/24 dev eth1").await;
    let having_lost = eventually("the loss of the address", async || {
        let rails = hosts.near.probes().await.unwrap().rails.into_iter();
        let names = rails.filter(|it| it.address_loss_time.is_some()).map(|it| it.name);
        Some(Vec::from_iter(names)).filter(|names| !names.is_empty())
    })
    .await;
    assert_eq!(having_lost, [SECOND]);
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn probes_take_the_class_of_rdma_cm_and_measure_a_black_hole_in_it() {
    let hosts = Hosts::start([1500, 1500], Daemon::builder().config("")).await;
    let folder = "/sys/kernel/config/rdma_cm/rxe1";
    here(&format!(
        "mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
         mkdir -p {folder}; echo 160 >{folder}/ports/1/default_roce_tos"
    ))
    .await;
    let only = format!("{} ip dscp 40 ip length > 600", Impairment::ROCE);
    let _hole = Impairment::add(Host::There, "eth1", &only, "loss 100%").await;
    let address = hosts.far.messaging_status().await.address;
    hosts.daemon.reload(&format!("mesh.interval = '100ms'\nmesh.peers = '{address}'")).await;
    let results = eventually("the black hole", async || {
        hosts.near.probes().await.ok().filter(|it| it.paths.iter().any(|it| it.passing_size > 0))
    })
    .await;
    here(&format!("echo 0 >{folder}/ports/1/default_roce_tos; rmdir {folder}")).await;

    let classes: Vec<_> = results.rails.iter().map(|it| (&*it.name, it.traffic_class)).collect();
    assert_eq!(classes, [(FIRST, TRAFFIC_CLASS.into()), (SECOND, 160)]);
    let path = |port: &str| results.paths.iter().find(|it| it.rail == port && it.peer_rail == port);
    let sizes = [FIRST, SECOND].map(|port| path(port).map(|it| (it.full_size, it.passing_size)));
    // IP, UDP and RoCE add 52 bytes.
    assert_eq!(sizes, [Some((1024, 0)), Some((1024, 548))]);
}

/// Waits until a node's port is as `wanted`.
async fn rail(api: &Api, port: &str, wanted: impl Fn(&Rail) -> bool) -> Rail {
    let is_wanted = |rail: &Rail| rail.route == Some(verbs(port)) && wanted(rail);
    eventually(port, async || api.messaging_status().await.rails.into_iter().find(is_wanted)).await
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn messages_survive_loss_and_reordering_on_either_rail() {
    // Emulation is slow for each packet, so these are as large as can be.
    tokio::join!(here("ip link set eth0 mtu 9000"), there("ip link set eth0 mtu 9000"));
    let hosts = Hosts::start([9000, 9000], Daemon::builder()).await;
    // Nothing is lost unless the packets have their traffic class.
    let marked = format!("{} ip dscp {}", Impairment::ROCE, TRAFFIC_CLASS >> 2);
    for (port, interface) in [(FIRST, "eth0"), (SECOND, "eth1")] {
        let lossy =
            |host| Impairment::add(host, interface, &marked, "loss 3% delay 2ms reorder 25%");
        let (_, outward) = tokio::join!(lossy(Host::Here), lossy(Host::There));
        hosts.meet(port).await;
        hosts.carry_over(port, &[0, 1, 1000, 5000, 8 << 20, 70_000]).await;
        let dropped = outward.dropped().await;
        let retransmits = hosts.near.delete_peer("there").await.unwrap().retransmits;
        assert!(
            dropped > 10 && retransmits > dropped / 2,
            "{retransmits} retransmits for {dropped}"
        );
    }
    let metrics = hosts.daemon.metrics().await;
    for cause in ["malformed", "unauthenticated"] {
        assert_eq!(metrics.value("weft_ud_packets_dropped_total", &[("cause", cause)]), Some(0.0));
    }
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn unequal_mtus_meet_at_the_smaller_and_a_black_hole_is_named() {
    let hosts = Hosts::start([9000, 1500], Daemon::builder()).await;
    rail(&hosts.near, SECOND, |rail| rail.mtu == 4096).await;
    rail(&hosts.far, SECOND, |rail| rail.mtu == 1024).await;
    hosts.meet(SECOND).await;
    let around = |mtu: usize| [mtu - 96, mtu - 64, mtu - 32, mtu - 1, mtu, mtu + 1];
    let lengths = [around(1024), around(4096), around(32 << 10)].concat();
    hosts.carry_over(SECOND, &lengths).await;
    let session = hosts.session_when(|session| session.mtu == 1024).await;
    assert_eq!((session.paths[0].negotiated_mtu, session.paths[0].black_hole), (1024, false));

    // Both ends now claim 4096, and the link drops IP packets from that length.
    let large = format!("{} ip length >= 4096", Impairment::ROCE);
    let black_hole = Impairment::add(Host::There, "eth1", &large, "loss 100%").await;
    there("ip link set eth1 mtu 9000").await;
    rail(&hosts.far, SECOND, |rail| rail.mtu == 4096).await;
    let session = hosts.session_when(|session| session.paths[0].black_hole).await;
    assert_eq!((session.paths[0].negotiated_mtu, session.paths[0].mtu), (4096, 2048));
    let event = hosts.daemon.event(|event| event.kind == "peer.black_hole").await;
    assert!(event.message.contains("4096 bytes") && event.message.contains(SECOND), "{event:?}");
    hosts.carry_over(SECOND, &lengths).await;

    black_hole.remove().await;
    hosts.session_when(|session| session.mtu == 4096 && !session.paths[0].black_hole).await;
    hosts.carry_over(SECOND, &lengths).await;
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn messages_leave_a_rail_that_goes_and_return_with_it() {
    let hosts = Hosts::start([1500, 1500], Daemon::builder()).await;
    hosts.meet(SECOND).await;
    let epoch = hosts.session_when(|session| session.route == Some(verbs(SECOND))).await.epoch;

    // The far link takes the start of a message and goes down, which this host learns only by silence.
    let before = hosts.bytes_sent(SECOND).await;
    let excess = Impairment::add(Host::There, "eth1", "quota over 64 kbytes", "loss 100%").await;
    tokio::join!(hosts.carry(&[300_000]), async {
        eventually("data", async || (hosts.bytes_sent(SECOND).await > before + 1e4).then_some(()))
            .await;
        there("ip link set eth1 down").await;
    });
    let session = hosts.session_when(|session| session.route == Some(verbs(FIRST))).await;
    assert!(session.fallback_reason.contains(SECOND), "{session:?}");
    let benchmark = async || bench::run(&hosts.near, request("there")).await;
    assert_eq!(error_reason(&benchmark().await.unwrap_err()), "WRONG_ROUTE");
    rail(&hosts.far, SECOND, |rail| rail.problem == "the port is down").await;
    excess.remove().await;
    there("ip link set eth1 up").await;
    hosts.session_when(|session| session.route == Some(verbs(SECOND))).await;
    let result = eventually("a benchmark", async || benchmark().await.ok()).await;
    assert_eq!((result.count, result.route), (10, Some(verbs(SECOND))));

    // This host's device is removed, which waits for weftd to let go of it.
    here("rdma link del rxe1").await;
    hosts.daemon.event(|event| event.kind == "rail.unusable" && event.subject == SECOND).await;
    hosts.carry_over(FIRST, &[100_000]).await;
    here("rdma link add rxe1 type rxe netdev eth1").await;
    let session = hosts.session_when(|session| session.route == Some(verbs(SECOND))).await;
    hosts.carry_over(SECOND, &[100_000]).await;
    assert_carried((&hosts.far, "here"), &hosts.near, &[100_000]).await;
    assert_eq!((session.epoch, hosts.near.peer("there").await.unwrap().last_error), (epoch, None));
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn each_port_that_cannot_be_used_says_why_and_the_rest_work() {
    here("ip link set eth1 up; rdma link add rxe1 type rxe netdev eth1").await;
    let node = here("grep -lx rxe1 /sys/class/infiniband_verbs/*/ibdev | cut -d/ -f5").await;
    let node = format!("/dev/infiniband/{}", node.trim());
    here(&format!("chmod 0 {node}")).await;
    let limited = [
        "prlimit",
        "--memlock=65536:unlimited",
        "setpriv",
        "--bounding-set=-ipc_lock,-dac_override",
    ];
    let hosts = Hosts::start([1500, 1500], Daemon::builder().prefix(limited)).await;

    let problem = async |port| rail(&hosts.near, port, |_| true).await.problem;
    let (memory, access) = (problem(FIRST).await, problem(SECOND).await);
    for part in ["needs 2826240 more bytes", "the limit is 65536 bytes", "ulimit -l"] {
        assert!(memory.contains(part), "{memory}");
    }
    assert!(access.contains(&format!("{node}: Permission denied")), "{access}");
    hosts.meet("").await;
    hosts.session_when(|session| session.route.as_ref().unwrap().kind() == RouteKind::Udp).await;

    // As much as it asked for is enough.
    here(&format!("prlimit --pid {} --memlock=2826240:", hosts.daemon.pid())).await;
    hosts.session_when(|session| session.route == Some(verbs(FIRST))).await;
    let events = hosts.daemon.events().await;
    assert_eq!(
        events.iter().filter(|event| event.kind == "rail.unusable").count(),
        2,
        "{events:#?}"
    );
}
