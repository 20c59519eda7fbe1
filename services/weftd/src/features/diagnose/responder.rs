//! Answers the questions of a peer that is testing its way to this node.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, mpsc},
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use weft_proto::v1::{EchoAnswer, Inquiry, RailEnd, inquiry::Body};

use super::{Diagnoser, datagrams, reliable};

/// When this node's link fails, all of its peers ask at once.
///
/// Limit (Tests of a path): Questions from peers that wait for an answer.
/// Past it: Further questions get no answer.
const MAX_QUESTIONS: usize = 256;
const MAX_ANSWERING: usize = 32;
/// Limit (Tests of a path): Peers' tests that this node echoes for on UDP.
/// Past it: The peer's test skips that step.
const MAX_UDP_ECHOES: usize = 8;
/// Limit (Tests of a path): Peers' tests that this node echoes for on verbs.
/// Past it: The peer's test skips that step.
const MAX_RELIABLE_ECHOES: usize = 4;
const MAX_ENDS: usize = 32;
/// A test has ended by then, even if its last question is lost.
///
/// Limit (Tests of a path): Time that this node echoes for one test.
/// Past it: The echo ends.
const LIFETIME: Duration = Duration::from_secs(10);

/// The testing node, and its number for the test.
type TestId = (Arc<str>, u64);

struct Responder {
    diagnoser: Diagnoser,
    /// Ends a test's echoes.
    echoing: Arc<Mutex<HashMap<TestId, CancellationToken>>>,
    udp: Arc<Semaphore>,
    reliable: Arc<Semaphore>,
}

pub(super) async fn serve(diagnoser: Diagnoser) {
    let (sender, mut questions) = mpsc::channel(MAX_QUESTIONS);
    let responder = Responder {
        diagnoser,
        echoing: Arc::default(),
        udp: Semaphore::new(MAX_UDP_ECHOES).into(),
        reliable: Semaphore::new(MAX_RELIABLE_ECHOES).into(),
    };
    let (responder, answering) = (Arc::new(responder), Arc::new(Semaphore::new(MAX_ANSWERING)));
    let answer = async {
        while let Some((asker, question)) = questions.recv().await
            && let Ok(permit) = answering.clone().acquire_owned().await
        {
            let responder = responder.clone();
            tokio::spawn(async move {
                responder.answer(asker, question).await;
                drop(permit);
            });
        }
    };
    tokio::join!(responder.diagnoser.0.inquiries.receive(sender), answer);
}

impl Responder {
    async fn answer(&self, asker: Arc<str>, Inquiry { test, id, body }: Inquiry) {
        let (shared, key) = (&self.diagnoser.0, (asker.clone(), test));
        let deadline = Instant::now() + LIFETIME;
        let body = match body {
            Some(Body::Describe(question)) => {
                self.echoing.lock().remove(&key).iter().for_each(CancellationToken::cancel);
                let Some(facts) = shared.network.facts(&question.neighbours).await else { return };
                Body::Facts(facts)
            }
            Some(Body::EchoUdp(question)) => self.echo_udp(key, question.ends).await,
            Some(Body::EchoReliable(question)) => self.echo_reliable(key, question.ends).await,
            _ => return,
        };
        // The asker has its own deadline.
        let _ =
            shared.inquiries.send(&asker, &Inquiry { test, id, body: Some(body) }, deadline).await;
    }

    async fn echo_udp(&self, key: TestId, ends: Vec<RailEnd>) -> Body {
        let Ok(permit) = self.udp.clone().try_acquire_owned() else { return echoing(Vec::new()) };
        let mut sockets = Vec::new();
        for end in &ends[..ends.len().min(MAX_ENDS)] {
            sockets.push(datagrams::bind(end).await.ok());
        }
        let bound = sockets.iter().map(|socket| socket.as_ref()?.local_addr().ok());
        let ports = bound.map(|address| address.map_or(0, |it| it.port())).collect();
        let echoes = join_all(sockets.into_iter().flatten().map(|it| datagrams::echo(it, key.1)));
        self.keep(key, async move {
            let _permit = permit;
            echoes.await;
        });
        echoing(ports)
    }

    async fn echo_reliable(&self, key: TestId, mut ends: Vec<RailEnd>) -> Body {
        let Ok(permit) = self.reliable.clone().try_acquire_owned() else {
            return echoing(Vec::new());
        };
        ends.truncate(MAX_ENDS);
        let listening = timeout(LIFETIME, reliable::listen(&self.diagnoser, ends)).await;
        let Ok(Ok((worker, ports))) = listening else { return echoing(Vec::new()) };
        self.keep(key, async move {
            let _held = (permit, worker);
            std::future::pending().await
        });
        echoing(ports)
    }

    /// Runs `echo` until the test ends.
    fn keep(&self, key: TestId, echo: impl Future<Output = ()> + Send + 'static) {
        let echoing = self.echoing.clone();
        let stopping = &self.diagnoser.0.context.stopping;
        let ended =
            echoing.lock().entry(key.clone()).or_insert_with(|| stopping.child_token()).clone();
        tokio::spawn(async move {
            let _ = timeout(LIFETIME, ended.run_until_cancelled(echo)).await;
            echoing.lock().remove(&key);
        });
    }
}

fn echoing(ports: Vec<u16>) -> Body {
    Body::Echoing(EchoAnswer { ports: ports.into_iter().map(Into::into).collect() })
}
