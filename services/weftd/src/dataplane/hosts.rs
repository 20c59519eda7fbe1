//! Resolves the file's host names outside the reconciler's passes, so that DNS cannot block them.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use weft::Address;
use weft_base::error::ApiError;

use super::address::HostAddress;

/// After this long, a pass runs with the answers so far.
const BATCH: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub(crate) struct Hosts {
    questions: VecDeque<HostAddress>,
    answers: HashMap<HostAddress, Result<Address, ApiError>>,
}

impl Hosts {
    pub(super) fn of<'a>(addresses: impl Iterator<Item = &'a HostAddress>) -> Self {
        let names = addresses.filter(|address| matches!(address, HostAddress::Host { .. }));
        Self { questions: names.cloned().collect(), answers: HashMap::new() }
    }

    /// `None` until `address` has been looked up.
    pub(crate) fn address(&self, address: &HostAddress) -> Option<Result<Address, ApiError>> {
        match address {
            HostAddress::Ip(address) => Some(Ok(address.clone())),
            HostAddress::Host { .. } => self.answers.get(address).cloned(),
        }
    }

    pub(super) fn has_questions(&self) -> bool {
        !self.questions.is_empty()
    }

    /// Resolves one name at a time, since each takes one of the few blocking threads. Cancel safe.
    pub(super) async fn look_up_some(&mut self) {
        let start = Instant::now();
        while let Some(address) = self.questions.front().filter(|_| start.elapsed() < BATCH) {
            let answer = address.resolve("address").await;
            self.answers.extend(self.questions.pop_front().map(|address| (address, answer)));
        }
    }

    pub(super) fn ask_again(&mut self) {
        let failed = self.answers.iter().filter(|(_, answer)| answer.is_err());
        self.questions.extend(failed.map(|(address, _)| address.clone()));
    }
}
