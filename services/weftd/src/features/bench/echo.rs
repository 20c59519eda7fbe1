//! The inner loop: keeps a window of messages under way, and checks each echo.

use std::{cell::Cell, collections::VecDeque, time::Instant};

use bytes::Bytes;
use humantime::format_duration;
use tokio::time::sleep_until;
use weft::{Connection, TagFilter};
use weft_base::error::{ApiError, failure};

use super::{BenchReason, meter::Meter, plan::Plan};
use crate::features::connections::errors::transfer_error;

/// Payloads repeat after this many messages. That exceeds any window, so another message cannot be mistaken
/// for an echo.
const VARIANTS: usize = 2048;
/// A cache line, so that payloads are aligned as an application's would be.
const STRIDE: usize = 64;

/// Gives each message its own bytes, without copying any.
pub(super) struct Payloads {
    noise: Bytes,
    size: usize,
}

impl Payloads {
    pub(super) fn new(size: usize) -> Self {
        let mut noise = vec![0; size + VARIANTS * STRIDE];
        fastrand::fill(&mut noise);
        Self { noise: noise.into(), size }
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    pub(super) fn get(&self, number: u64) -> Bytes {
        self.noise.slice_ref(self.bytes(number))
    }

    pub(super) fn bytes(&self, number: u64) -> &[u8] {
        &self.noise[(number % VARIANTS as u64) as usize * STRIDE..][..self.size]
    }
}

/// Sends a message for each number that `next` gives, and returns when all have come back.
pub(super) async fn exchange(
    connection: &Connection,
    plan: &Plan,
    meter: &Meter,
    mut next: impl FnMut() -> Option<u64>,
) -> Result<(), ApiError> {
    let failed = |error| transfer_error(connection.id(), error);
    let last_echo = Cell::new(Instant::now());
    let messages = async {
        let mut under_way = VecDeque::new();
        loop {
            while under_way.len() < plan.window as usize
                && let Some(number) = next()
            {
                let payload = plan.payloads.get(number);
                under_way.push_back((number, Instant::now(), connection.send(number, payload)));
            }
            let Some((number, queued, sending)) = under_way.pop_front() else { return Ok(()) };
            sending.await.map_err(failed)?;
            let echo = connection.receive(TagFilter::ANY).await.map_err(failed)?;
            last_echo.set(meter.count_one());
            meter.round_trip.record(last_echo.get() - queued);
            if echo.tag != number || echo.payload != plan.payloads.bytes(number) {
                return Err(fault(connection, BenchReason::WrongEcho, wrong_echo(number)));
            }
        }
    };
    unless_silent(plan, &last_echo, messages, |message| no_echo(connection, message)).await
}

pub(super) fn wrong_echo(number: u64) -> String {
    format!("what came back for message {number} is not what was sent")
}

/// Fails after `plan.timeout` without progress. One timer costs less than one per message.
pub(super) async fn unless_silent<T>(
    plan: &Plan,
    last_progress: &Cell<Instant>,
    messages: impl Future<Output = Result<T, ApiError>>,
    no_echo: impl FnOnce(String) -> ApiError,
) -> Result<T, ApiError> {
    let silence = async {
        while last_progress.get().elapsed() < plan.timeout {
            sleep_until((last_progress.get() + plan.timeout).into()).await;
        }
        let what = if plan.one_way { "was taken" } else { "came back" };
        no_echo(format!("no message {what} within {}", format_duration(plan.timeout)))
    };
    tokio::select! {
        biased;
        result = messages => result,
        status = silence => Err(status),
    }
}

pub(super) fn no_echo(connection: &Connection, message: String) -> ApiError {
    fault(connection, BenchReason::NoEcho, message)
}

pub(super) fn fault(connection: &Connection, reason: BenchReason, message: String) -> ApiError {
    failure(reason, message, &[("connection_id", &connection.id().to_string())])
}
