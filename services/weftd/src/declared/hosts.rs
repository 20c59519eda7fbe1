//! Looks up the hosts that the file names, apart from the passes, which a name server must not hold up.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use tonic::Status;
use weft::Address;

use crate::{config::Declared, grpc::address::resolve};

/// After this long, the answers so far are put to use.
const BATCH: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Hosts {
    questions: VecDeque<String>,
    answers: HashMap<String, Result<Address, Status>>,
}

impl Hosts {
    pub(super) fn of(declared: &Declared) -> Self {
        let listeners = declared.listeners.values().map(|listener| &listener.value.address);
        let all = listeners.chain(declared.peers.values().map(|peer| &peer.value.address));
        let names = all.filter(|text| !text.is_empty() && text.parse::<Address>().is_err());
        Self { questions: names.cloned().collect(), answers: HashMap::new() }
    }

    /// `None` until it has been looked up.
    pub(super) fn address(&self, text: &str) -> Option<Result<Address, Status>> {
        text.parse().ok().map(Ok).or_else(|| self.answers.get(text).cloned())
    }

    pub(super) fn has_questions(&self) -> bool {
        !self.questions.is_empty()
    }

    /// One at a time, since each holds one of the runtime's few blocking threads. Cancel safe.
    pub(super) async fn look_up_some(&mut self) {
        let start = Instant::now();
        while let Some(text) = self.questions.front().filter(|_| start.elapsed() < BATCH) {
            let answer = resolve("address", text).await;
            self.answers.extend(self.questions.pop_front().map(|text| (text, answer)));
        }
    }

    pub(super) fn ask_again(&mut self) {
        let failed = self.answers.iter().filter(|(_, answer)| answer.is_err());
        self.questions.extend(failed.map(|(text, _)| text.clone()));
    }
}
