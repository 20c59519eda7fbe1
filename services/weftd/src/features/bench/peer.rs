//! The inner loop for a peer: keeps a window of messages under way, and checks each echo and route.

use std::{cell::Cell, collections::VecDeque, time::Instant};

use bytes::Bytes;
use tokio::{sync::oneshot, task::spawn_local, time::timeout};
use weft::{
    Node, Transport,
    messaging::{Messenger, Route, SendOptions, Sending},
};
use weft_base::error::{ApiError, failure, stopping};
use weft_proto::v1::BenchmarkResult;

use super::{
    BenchReason,
    echo::{unless_silent, wrong_echo},
    meter::Meter,
    plan::Plan,
};
use crate::{
    dataplane::enums::ProtoEnum,
    features::messaging::{
        convert,
        echo::{ASKS_FOR_ROUTE, REPLY_CHANNEL, REQUEST_CHANNEL},
        errors::{call_error, messaging_off, send_error},
    },
};

/// One benchmark's messages to a peer that echoes.
pub(super) struct Conversation<'a> {
    messenger: Messenger,
    plan: &'a Plan,
    peer: &'a str,
    /// Separates this benchmark's echoes from those of others.
    tag: u64,
    /// The route that every message must take.
    route: Route,
    /// Dropping this without a send clears late echoes from the inbox.
    sweeper: oneshot::Sender<()>,
}

impl<'a> Conversation<'a> {
    /// First checks that the peer echoes, so that one which does not gets only one empty message.
    pub(super) async fn begin(
        node: &Node,
        plan: &'a Plan,
        peer: &'a str,
        transport: Option<Transport>,
    ) -> Result<Self, ApiError> {
        let messenger = node.messenger().ok_or_else(messaging_off)?;
        let has_ports = messenger.rails().iter().any(|rail| rail.route != Route::Udp);
        let wants_verbs = transport.map_or(has_ports, |transport| transport == Transport::Verbs);
        let tag = fastrand::u64(..) & !ASKS_FOR_ROUTE;
        let (sweeper, all_came) = oneshot::channel();
        let (inbox, limit) = (messenger.clone(), plan.timeout);
        let mut this = Self { messenger, plan, peer, tag, route: Route::Udp, sweeper };
        let first = this.send(tag | ASKS_FOR_ROUTE, Bytes::new())?;
        spawn_local(async move {
            if all_came.await.is_err() {
                let next = || timeout(limit, inbox.receive(REPLY_CHANNEL, Some(tag)));
                while let Ok(Some(_)) = next().await {}
            }
        });

        this.route = this.delivered(first).await?;
        let session = this.messenger.peer(peer).and_then(|peer| peer.session);
        let is_wanted = match this.route {
            Route::Verbs(_) => wants_verbs && session.is_some_and(|it| !it.is_fallback),
            Route::Udp => !wants_verbs,
            _ => false,
        };
        if !is_wanted {
            let wanted = if wants_verbs { "the first choice of RDMA port" } else { "udp" };
            return Err(this.wrong_route("to", &this.route.to_string(), wanted));
        }
        this.check_way_back().await?;
        Ok(this)
    }

    /// Sends until the meter reaches a limit, and returns when all echoes are back.
    pub(super) async fn exchange(&self, meter: &Meter) -> Result<(), ApiError> {
        let (plan, last_echo) = (self.plan, Cell::new(Instant::now()));
        let messages = async {
            let mut under_way = VecDeque::new();
            loop {
                while under_way.len() < plan.window as usize
                    && let Some(number) = meter.admit()
                {
                    let payload = plan.payloads.get(number);
                    under_way.push_back((number, Instant::now(), self.send(self.tag, payload)?));
                }
                let Some((number, queued, sending)) = under_way.pop_front() else { return Ok(()) };
                self.check_route(sending).await?;
                let echo = self.receive().await?;
                last_echo.set(meter.count_one());
                meter.round_trip.record(last_echo.get() - queued);
                if echo != plan.payloads.bytes(number) {
                    return Err(self.fault(BenchReason::WrongEcho, wrong_echo(number)));
                }
            }
        };
        unless_silent(plan, &last_echo, messages, |message| self.no_echo(message)).await
    }

    /// Checks the echoes' route again, and returns the result's fields about the peer.
    pub(super) async fn end(self) -> Result<BenchmarkResult, ApiError> {
        self.check_route(self.send(self.tag | ASKS_FOR_ROUTE, Bytes::new())?).await?;
        self.check_way_back().await?;
        let _ = self.sweeper.send(());
        let route = convert::route(&self.route);
        let transport =
            if self.route == Route::Udp { Transport::Sockets } else { Transport::Verbs };
        let peer = self.messenger.peer(self.peer).map(|peer| weft::Address::from(peer.address));
        Ok(BenchmarkResult {
            peer: self.peer.into(),
            peer_address: peer.map(|address| address.to_string()).unwrap_or_default(),
            transport: transport.number(),
            port: route.port.clone(),
            route: Some(route),
            ..Default::default()
        })
    }

    fn send(&self, tag: u64, payload: Bytes) -> Result<Sending, ApiError> {
        let mut options = SendOptions::default();
        (options.channel, options.tag, options.timeout) = (REQUEST_CHANNEL, tag, self.plan.timeout);
        let sending = self.messenger.send(self.peer, options, [payload]);
        sending.map_err(|error| call_error(self.peer, error))
    }

    async fn delivered(&self, sending: Sending) -> Result<Route, ApiError> {
        Ok(sending.await.map_err(|error| send_error(self.peer, REQUEST_CHANNEL, &error))?.route)
    }

    async fn receive(&self) -> Result<Bytes, ApiError> {
        let reply = self.messenger.receive(REPLY_CHANNEL, Some(self.tag)).await;
        Ok(reply.ok_or_else(stopping)?.data)
    }

    async fn check_route(&self, sending: Sending) -> Result<(), ApiError> {
        match self.delivered(sending).await? {
            route if route == self.route => Ok(()),
            route => Err(self.wrong_route("to", &route.to_string(), &self.route.to_string())),
        }
    }

    /// Reads the answer to [`ASKS_FOR_ROUTE`].
    async fn check_way_back(&self) -> Result<(), ApiError> {
        let (asked, no_echo) = (Instant::now().into(), |message| self.no_echo(message));
        let answer = unless_silent(self.plan, &asked, self.receive(), no_echo).await?;
        match convert::route_labels(&self.route) {
            (kind, _) if answer == kind => Ok(()),
            (kind, _) => Err(self.wrong_route("from", "another kind of route", &kind)),
        }
    }

    fn wrong_route(&self, direction: &str, found: &str, wanted: &str) -> ApiError {
        let message = format!("messages {direction} {} take {found}, and not {wanted}", self.peer);
        self.fault(BenchReason::WrongRoute, message)
    }

    fn no_echo(&self, message: String) -> ApiError {
        let message = format!("{message}; {} needs `messaging.echo = true`", self.peer);
        self.fault(BenchReason::NoEcho, message)
    }

    fn fault(&self, reason: BenchReason, message: String) -> ApiError {
        failure(reason, message, &[("peer", self.peer)])
    }
}
