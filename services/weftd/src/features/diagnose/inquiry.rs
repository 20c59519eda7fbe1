//! Questions to a peer and their answers. They are messages, so they take any route that works.
//!
//! Each is an `Inquiry` of `diagnose.proto`. No count of messages includes them.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message as _;
use tokio::sync::{mpsc, oneshot};
use weft::messaging::{Failure, INQUIRY, Refusal, SendOptions, Stall};
use weft_proto::v1::{Inquiry, inquiry::Body};

use crate::features::messaging::Messaging;

/// weftd takes only messages with both, so programs keep the channel's other tags.
const CHANNEL: u32 = INQUIRY.0;
const TAG: u64 = INQUIRY.1;
/// Several times the largest facts.
const MAX_BYTES: usize = 256 << 10;

type Answers = Arc<Mutex<HashMap<(Arc<str>, u64), oneshot::Sender<Body>>>>;

pub(super) struct Inquiries {
    messaging: Messaging,
    waiting: Answers,
}

/// Why a peer gave no answer.
pub(super) struct Unanswered {
    pub(super) problem: String,
    pub(super) is_wrong_key: bool,
}

impl From<&Failure> for Unanswered {
    fn from(failure: &Failure) -> Self {
        use Refusal::{NoCommonKey, WrongKey};
        let is_wrong_key =
            matches!(failure, Failure::Impostor | Failure::Refused(NoCommonKey | WrongKey));
        Self { problem: failure.to_string(), is_wrong_key }
    }
}

impl Unanswered {
    pub(super) fn new(problem: impl ToString) -> Self {
        Self { problem: problem.to_string(), is_wrong_key: false }
    }
}

impl Inquiries {
    pub(super) fn new(messaging: Messaging) -> Self {
        Self { messaging, waiting: Answers::default() }
    }

    /// Hands answers to those who wait for them, and questions to `questions` while that has room.
    pub(super) async fn receive(&self, questions: mpsc::Sender<(Arc<str>, Inquiry)>) {
        let waiting = self.waiting.clone();
        let receive = self.messaging.run(async move |messenger| {
            while let Some(message) = messenger.receive(CHANNEL, Some(TAG)).await {
                let data = Some(message.data).filter(|data| data.len() <= MAX_BYTES);
                match data.and_then(|data| Inquiry::decode(data).ok()) {
                    Some(Inquiry {
                        id,
                        body: Some(body @ (Body::Facts(_) | Body::Echoing(_))),
                        ..
                    }) => {
                        if let Some(asker) = waiting.lock().remove(&(message.origin, id)) {
                            // It may have run out of time.
                            let _ = asker.send(body);
                        }
                    }
                    Some(question) => drop(questions.try_send((message.origin, question))),
                    None => {}
                }
            }
            Ok(())
        });
        // It ends only with the worker.
        let _ = receive.await;
    }

    pub(super) async fn ask(
        &self,
        peer: &Arc<str>,
        test: u64,
        body: Body,
        deadline: Instant,
    ) -> Result<Body, Unanswered> {
        let (id, (asker, answer)) = (fastrand::u64(..), oneshot::channel());
        {
            let mut waiting = self.waiting.lock();
            waiting.retain(|_, asker| !asker.is_closed());
            waiting.insert((peer.clone(), id), asker);
        }
        self.send(peer, &Inquiry { test, id, body: Some(body) }, deadline).await?;
        let answer = tokio::time::timeout_at(deadline.into(), answer).await;
        let late = || Unanswered::new("its weftd took the question, and gave no answer in time");
        answer.ok().and_then(Result::ok).ok_or_else(late)
    }

    pub(super) async fn send(
        &self,
        peer: &Arc<str>,
        inquiry: &Inquiry,
        deadline: Instant,
    ) -> Result<(), Unanswered> {
        let (peer, data) = (peer.clone(), Bytes::from(inquiry.encode_to_vec()));
        let send = self.messaging.run(async move |messenger| {
            loop {
                let mut options = SendOptions::default();
                (options.channel, options.tag) = (CHANNEL, TAG);
                options.timeout = deadline.saturating_duration_since(Instant::now());
                let failure = match messenger.send(&peer, options, [data.clone()]) {
                    Ok(sending) => sending.await.err().map(|it| it.cause),
                    Err(error) => return Ok(Err(Unanswered::new(error))),
                };
                return Ok(match failure {
                    None => Ok(()),
                    // The session was an old one, and the next message makes another.
                    Some(Failure::Restarted | Failure::Reset) => continue,
                    Some(failure @ Failure::TimedOut(Stall::NoContact | Stall::NoAnswer)) => {
                        let last = messenger.peer(&peer).and_then(|it| it.last_error);
                        let last = last.filter(|(time, _)| time.elapsed() < RECENT);
                        Err(Unanswered::from(&last.map_or(failure, |(_, last)| last)))
                    }
                    Some(failure) => Err(Unanswered::from(&failure)),
                });
            }
        });
        // A send that has begun may outlast its timeout, while it finds out how it ended.
        match tokio::time::timeout_at((deadline + SLACK).into(), send).await {
            Ok(sent) => sent.map_err(Unanswered::new)?,
            Err(_) => Err(Unanswered::from(&Failure::TimedOut(Stall::NoAnswer))),
        }
    }
}

/// A failed dial of this age says more than the timeout of the question.
const RECENT: Duration = Duration::from_secs(3);
const SLACK: Duration = Duration::from_millis(100);
