//! One test, from its first question to its report.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use futures_util::future::join_all;
use tokio::{task::spawn_blocking, time::timeout_at};
use weft::messaging::{PeerState, PingOptions, Route};
use weft_base::time::{own_duration, timestamp};
use weft_diagnosis::path::{Target, plan};
use weft_proto::v1::{
    FactsQuestion, NeighbourFacts, NetworkFacts, PathReport, PeerContact, RailTest, TcpOutcome,
    inquiry::Body,
};

use super::{
    Diagnoser,
    inquiry::Unanswered,
    network,
    rail::{self, Rails},
};
use crate::features::messaging::DEFAULT_PORT;

/// The first question, the tests and the last question fit in the ten seconds that the API promises.
const ASK_TIME: Duration = Duration::from_millis(3500);
const TEST_TIME: Duration = Duration::from_millis(3500);
const WHOLE_TIME: Duration = Duration::from_millis(9500);
/// How many other peers show that this node is not the one that is cut off.
const WITNESSES: usize = 3;

pub(super) struct Peer {
    /// `None` if it has yet to be met.
    pub(super) name: Option<Arc<str>>,
    /// That of its messaging.
    pub(super) address: SocketAddr,
}

pub(super) struct Test<'a> {
    pub(super) diagnoser: &'a Diagnoser,
    /// `None` tests every rail.
    pub(super) address: Option<IpAddr>,
    /// Empty for any.
    pub(super) port: &'a str,
    pub(super) start_time: SystemTime,
}

impl Test<'_> {
    /// Without a `peer`, nobody is asked.
    pub(super) async fn run(&self, mut peer: Option<Peer>) -> PathReport {
        let (shared, test, start) = (&self.diagnoser.0, fastrand::u64(..), Instant::now());
        let mut contact = peer.as_ref().map(|peer| PeerContact {
            address: peer.address.to_string(),
            known: peer.name.is_some(),
            ..PeerContact::default()
        });
        let asked =
            async { Some(self.first_question(peer.as_mut()?, test, start + ASK_TIME).await) };
        let (local, asked) = tokio::join!(self.local(), asked);
        let mut remote = None;
        match (asked, &mut contact) {
            (Some(Ok(facts)), _) => remote = Some(facts),
            (Some(Err(why)), Some(contact)) => {
                (contact.problem, contact.wrong_key) = (why.problem, why.is_wrong_key)
            }
            _ => {}
        }
        let name = peer.as_ref().and_then(|peer| peer.name.as_ref());
        let address = self.address.or(peer.as_ref().map(|peer| peer.address.ip()));
        let address = address.unwrap_or(IpAddr::from([0; 4]));

        let route = spawn_blocking(move || network::route(address, None, None, &[])).await;
        let routed_by = route.ok().and_then(Result::ok).map(|hop| hop.interface);
        let (routed_by, every_rail) = (routed_by.as_deref(), self.address.is_none());
        let rails = plan(
            &local,
            remote.as_ref(),
            Target { address, routed_by, every_rail, port: self.port },
        );
        let deadline = Instant::now() + TEST_TIME;
        let tests = Rails {
            diagnoser: self.diagnoser,
            test,
            local: &local,
            peer: name.zip(remote.as_ref()),
            tcp_port: peer.as_ref().map_or(DEFAULT_PORT, |peer| peer.address.port()),
            deadline,
        };
        let silent = peer.as_ref().zip(contact.as_mut()).filter(|_| remote.is_none());
        let signs = async {
            let (peer, contact) = silent?;
            self.signs_of_life(peer, contact, deadline).await;
            Some(())
        };
        let (rails, _) = tokio::join!(tests.test(rails), signs);

        let last = async {
            let (name, first) = name.zip(remote.as_ref())?;
            shared.directory.add_facts(name, first);
            let last =
                self.describe(name, test, own_addresses(&rails), start + WHOLE_TIME).await.ok()?;
            (own_duration(last.uptime) >= own_duration(first.uptime)).then_some(last)
        };
        let (last, now) = tokio::join!(last, timeout_at((start + WHOLE_TIME).into(), self.local()));
        contact.iter_mut().for_each(|contact| contact.answered_throughout = last.is_some());
        let unnamed = || {
            peer.as_ref()
                .filter(|_| every_rail)
                .map_or(address.to_string(), |it| it.address.to_string())
        };
        PathReport {
            start_time: Some(timestamp(self.start_time)),
            peer: name.map_or_else(unnamed, ToString::to_string),
            address: self.address.map(|it| it.to_string()).unwrap_or_default(),
            // The rails were planned from the first reading, so a later one cannot stand in for it.
            local: Some(now.ok().filter(|now| now.time.and(local.time).is_some()).unwrap_or(local)),
            remote: last.or(remote),
            contact,
            rails,
        }
    }

    /// Only the node's name, if a device does not answer.
    async fn local(&self) -> NetworkFacts {
        let name_only =
            || NetworkFacts { node: self.diagnoser.node().into(), ..Default::default() };
        self.diagnoser.network().await.unwrap_or_else(name_only)
    }

    /// Gives the peer its name, if it has none.
    async fn first_question(
        &self,
        peer: &mut Peer,
        test: u64,
        deadline: Instant,
    ) -> Result<NetworkFacts, Unanswered> {
        let name = match &peer.name {
            Some(name) => name,
            None => peer.name.insert(self.meet(peer.address, deadline).await?),
        };
        self.describe(name, test, Vec::new(), deadline).await
    }

    async fn meet(&self, address: SocketAddr, deadline: Instant) -> Result<Arc<str>, Unanswered> {
        let meet =
            self.diagnoser.0.messaging.run(async move |it| Ok(it.meet(&address.into()).await));
        let met = timeout_at(deadline.into(), meet)
            .await
            .map_err(|_| Unanswered::new("no answer in time"))?;
        met.map_err(Unanswered::new)?.map_err(Unanswered::new)?.map_err(|failure| (&failure).into())
    }

    async fn describe(
        &self,
        peer: &Arc<str>,
        test: u64,
        neighbours: Vec<NeighbourFacts>,
        deadline: Instant,
    ) -> Result<NetworkFacts, Unanswered> {
        let question = Body::Describe(FactsQuestion { neighbours });
        match self.diagnoser.0.inquiries.ask(peer, test, question, deadline).await? {
            Body::Facts(facts) => {
                let (node, time) = (peer.to_string(), Some(timestamp(SystemTime::now())));
                Ok(NetworkFacts { node, time, ..facts })
            }
            _ => Err(Unanswered::new("it answered another question")),
        }
    }

    /// Finds what can be known of a peer that has not answered.
    async fn signs_of_life(&self, peer: &Peer, contact: &mut PeerContact, deadline: Instant) {
        let (name, probed) = (peer.name.clone(), self.diagnoser.0.messaging.probe_interfaces());
        let pings = self.diagnoser.0.messaging.run(async move |messenger| {
            let ping = async |name: &str, route| {
                let mut options = PingOptions::default();
                options.timeout = deadline.saturating_duration_since(Instant::now());
                options.route = route;
                Some(messenger.ping(name, options).ok()?.await.ok()?.route)
            };
            let probed = probed.into_iter().map(|name| Route::Interface(name.into()));
            let routes =
                messenger.rails().into_iter().map(|rail| rail.route).chain(probed).map(Some);
            let own = name.iter().flat_map(|name| routes.clone().map(|route| ping(name, route)));
            let others = messenger.peers("", 64).into_iter();
            let others = others
                .filter(|it| it.state == PeerState::Connected && Some(&it.name) != name.as_ref());
            let others = others
                .take(WITNESSES)
                .map(async |it| ping(&it.name, None).await.map(|_| it.name.to_string()));
            let (own, others) = tokio::join!(join_all(own), join_all(others));
            Ok((own.iter().any(Option::is_some), others.into_iter().flatten().collect()))
        });
        let pings = timeout_at((deadline + Duration::from_millis(200)).into(), pings);
        let tcp = rail::connect((None, ""), peer.address, deadline);
        let rails = peer.name.as_deref().map(|name| self.diagnoser.0.directory.addresses_of(name));
        let on_rail = |ip| rail::connect((None, ""), (ip, peer.address.port()).into(), deadline);
        let rails = join_all(rails.unwrap_or_default().into_iter().map(on_rail));
        let (tcp, rails, met, pings) =
            tokio::join!(tcp, rails, self.meet(peer.address, deadline), pings);
        let is_answer = |it: &TcpOutcome| matches!(it, TcpOutcome::Connected | TcpOutcome::Refused);
        let is_on_rail = !is_answer(&tcp) && rails.iter().any(is_answer);
        let (is_pinged, others) = pings.ok().and_then(Result::ok).unwrap_or_default();
        contact.wrong_key |= met.as_ref().is_err_and(|why| why.is_wrong_key);
        (contact.heard, contact.answering_peers) = (met.is_ok() || is_pinged || is_on_rail, others);
        contact.set_tcp(tcp);
    }
}

/// This node's address on each rail, with the peer's interface on which to look it up.
fn own_addresses(rails: &[RailTest]) -> Vec<NeighbourFacts> {
    let entry = |rail: &RailTest| {
        let (interface, address) = (rail.remote.clone()?.interface, rail.local.clone()?.address);
        Some(NeighbourFacts { interface, address, ..NeighbourFacts::default() })
    };
    rails.iter().filter(|rail| rail.unused.is_empty()).filter_map(entry).collect()
}
