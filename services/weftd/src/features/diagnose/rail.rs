//! The tests of the rails to one peer, all at once.
//!
//! A rail's packets leave by its own interface, whatever other routes there are. A TCP reset counts
//! as an answer. Datagrams range from 64 bytes to full size, and the reliable connection has 64
//! bytes and 12 KiB echoed. A node with no RDMA port and no `mesh.interfaces` tests the interface
//! that leads to the peer.

use std::{
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::join_all};
use tokio::{net::TcpSocket, task::spawn_blocking, time::timeout_at};
use weft::messaging::Route;
use weft_proto::v1::{
    DatagramTest, EchoQuestion, NetworkFacts, RailEnd, RailTest, ReliableTest, TcpOutcome,
    inquiry::Body,
};

use super::{Diagnoser, datagrams, directory::ip_of, network, reliable};

/// A step that has less time left than this would fail on a sound path too.
const MIN_TIME: Duration = Duration::from_millis(1500);

pub(super) struct Rails<'a> {
    pub(super) diagnoser: &'a Diagnoser,
    pub(super) test: u64,
    pub(super) local: &'a NetworkFacts,
    /// The peer's name and its facts, if it has answered.
    pub(super) peer: Option<(&'a Arc<str>, &'a NetworkFacts)>,
    /// That of the peer's messaging, which a firewall is likeliest to let through.
    pub(super) tcp_port: u16,
    pub(super) deadline: Instant,
}

/// A rail's ends, as sockets take them: only a rail's are kept to their interfaces.
struct Ends {
    near: RailEnd,
    far: RailEnd,
    from: Option<IpAddr>,
    to: Option<IpAddr>,
    is_up: bool,
}

impl Rails<'_> {
    pub(super) async fn test(&self, tests: Vec<RailTest>) -> Vec<RailTest> {
        let ends: Vec<_> = tests.iter().map(|test| self.ends(test)).collect();
        let addressed = |wanted: fn(&Ends) -> bool| {
            let is_usable = |it: &&Ends| it.is_up && it.from.and(it.to).is_some() && wanted(it);
            let far = ends.iter().map(|it| Some(it).filter(is_usable).map(|it| it.far.clone()));
            EchoQuestion { ends: far.map(Option::unwrap_or_default).collect() }
        };
        let udp = self.ask(Body::EchoUdp, addressed(|_| true)).shared();
        let on_verbs = addressed(|it| !it.near.port.is_empty() && !it.far.port.is_empty());
        let reliable = async {
            let is_wanted =
                on_verbs.ends.iter().any(|end| !end.port.is_empty()) && self.peer.is_some();
            let wanted: Vec<_> =
                on_verbs.ends.iter().map(|end| is_wanted && !end.port.is_empty()).collect();
            let ports = self.ask(Body::EchoReliable, on_verbs).await;
            let worker = is_wanted.then(|| reliable::worker(self.diagnoser));
            let each = ends.iter().enumerate().map(async |(index, ends)| {
                let worker = worker.as_ref().filter(|_| wanted[index])?;
                Some(self.reliable(worker, ends, ports.get(index).copied()).await)
            });
            join_all(each).await
        };
        let others = tests.into_iter().zip(&ends).enumerate().map(async |(index, (test, ends))| {
            if !ends.is_up {
                return test;
            }
            let udp = async { self.udp(ends, *udp.clone().await.get(index)?).await };
            let (tcp, udp, datagrams) = tokio::join!(self.tcp(ends), udp, self.datagrams(ends));
            RailTest { tcp: tcp.into(), udp, datagrams, ..test }
        });
        let (mut tests, reliable) = tokio::join!(join_all(others), reliable);
        for ((test, reliable), ends) in tests.iter_mut().zip(reliable).zip(ends) {
            test.reliable = reliable;
            let (Some(to), true) =
                (ends.to, ends.is_up && (ends.from.is_some() || ends.near.port.is_empty()))
            else {
                continue;
            };
            let by = Some(ends.near.interface).filter(|name| !name.is_empty());
            let probed = self.local.interfaces.iter().filter(|it| it.probed).map(|it| &it.name);
            let rails = self.local.ports.iter().flat_map(|it| &it.interfaces).chain(probed);
            let rails = Vec::from_iter(rails.cloned());
            let look =
                move || network::route(to, ends.from, by.as_deref(), &rails).map(network::resolved);
            match spawn_blocking(look).await {
                Ok(Ok(hop)) => test.neighbour = Some(hop),
                Ok(Err(error)) => test.route_problem = error.to_string(),
                Err(_) => {}
            }
        }
        tests
    }

    fn ends(&self, test: &RailTest) -> Ends {
        let sockets = |end: &Option<RailEnd>, facts: Option<&NetworkFacts>| {
            let mut end = end.clone().unwrap_or_default();
            let own = facts.and_then(|it| it.interfaces.iter().find(|it| it.name == end.interface));
            let port = facts.and_then(|it| it.ports.iter().find(|it| it.name == end.port));
            let is_up = port.map_or(own.is_none_or(|it| it.has_link), |port| port.active);
            if port.is_none() && !own.is_some_and(|it| it.probed) {
                end.interface.clear();
            }
            (end.address.parse().ok(), end, is_up)
        };
        let (from, near, is_up) = sockets(&test.local, Some(self.local));
        let (to, far, is_far_up) = sockets(&test.remote, self.peer.map(|it| it.1));
        Ends { near, far, from, to, is_up: is_up && is_far_up && test.unused.is_empty() }
    }

    /// The port at which the peer echoes, for each end.
    async fn ask(&self, kind: fn(EchoQuestion) -> Body, question: EchoQuestion) -> Vec<u16> {
        let is_needed = question.ends.iter().any(|end| !end.address.is_empty());
        let Some((peer, _)) = self.peer.filter(|_| is_needed) else { return Vec::new() };
        let inquiries = &self.diagnoser.0.inquiries;
        match inquiries.ask(peer, self.test, kind(question), self.deadline - MIN_TIME).await {
            Ok(Body::Echoing(answer)) => {
                answer.ports.iter().map(|&it| it.try_into().unwrap_or(0)).collect()
            }
            _ => Vec::new(),
        }
    }

    async fn tcp(&self, ends: &Ends) -> TcpOutcome {
        let Some(to) = ends.to else { return TcpOutcome::Unspecified };
        connect((ends.from, &ends.near.interface), (to, self.tcp_port).into(), self.deadline).await
    }

    async fn udp(&self, ends: &Ends, port: u16) -> Option<DatagramTest> {
        let to = SocketAddr::new(ends.to.filter(|_| port != 0)?, port);
        let mtu = |facts: &NetworkFacts, address: &str| {
            let has = |own: &String| own.split('/').next() == Some(address);
            facts.interfaces.iter().find(|it| it.addresses.iter().any(has)).map(|it| it.mtu)
        };
        let own = mtu(self.local, &ends.near.address)?;
        let mtu = own.min(mtu(self.peer?.1, &ends.far.address).unwrap_or(own));
        let socket = datagrams::bind(&ends.near).await.ok()?;
        Some(datagrams::over_udp((socket, to), self.test, mtu, self.deadline).await)
    }

    /// `None` unless messaging uses both ports, and pairs them with each other.
    async fn datagrams(&self, ends: &Ends) -> Option<DatagramTest> {
        let ((peer, remote), deadline) = (self.peer?, self.deadline);
        let route = Route::Verbs(Arc::new(ends.near.port.parse().ok()?));
        let gids = &remote.ports.iter().find(|port| port.name == ends.far.port)?.gids;
        let (peer, gids): (_, Vec<_>) =
            (peer.clone(), gids.iter().filter_map(|it| ip_of(it)).collect());
        let measure = self.diagnoser.0.messaging.run(async move |messenger| {
            let paths = messenger.peer(&peer).and_then(|it| it.session).map(|it| it.paths);
            let path = paths.into_iter().flatten().find(|path| path.route == route);
            let path =
                path.filter(|path| ip_of(&path.address).is_some_and(|it| gids.contains(&it)));
            let Some(full) = path.map(|path| path.negotiated_mtu) else { return Ok(None) };
            Ok(Some(datagrams::over_verbs(&messenger, (&peer, route), full, deadline).await))
        });
        timeout_at((deadline + MIN_TIME / 4).into(), measure).await.ok()?.ok()?
    }

    async fn reliable(
        &self,
        worker: &Result<weft::Worker, weft::Error>,
        ends: &Ends,
        port: Option<u16>,
    ) -> ReliableTest {
        match (worker, ends.from.zip(ends.to).zip(port.filter(|&port| port != 0))) {
            (Err(error), _) => reliable::untried(error),
            (_, None) => reliable::untried("the peer could not open a listener in time"),
            (Ok(worker), Some(((from, to), port))) => {
                let class = self.diagnoser.0.messaging.traffic_class();
                reliable::connect(worker, (from, (to, port).into()), class, self.deadline).await
            }
        }
    }
}

/// Opens a TCP connection and closes it. `interface` may be empty.
pub(super) async fn connect(
    (from, interface): (Option<IpAddr>, &str),
    to: SocketAddr,
    deadline: Instant,
) -> TcpOutcome {
    let open = || {
        let socket = if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        if !interface.is_empty() {
            socket.bind_device(Some(interface.as_bytes()))?;
        }
        from.map(|from| socket.bind((from, 0).into())).transpose()?;
        std::io::Result::Ok(socket)
    };
    let Ok(socket) = open() else { return TcpOutcome::Unspecified };
    match timeout_at(deadline.into(), socket.connect(to)).await {
        Ok(Ok(_)) => TcpOutcome::Connected,
        Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => TcpOutcome::Refused,
        _ => TcpOutcome::Silent,
    }
}
