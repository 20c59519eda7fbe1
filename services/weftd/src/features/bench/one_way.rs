//! The inner loop of a one-way benchmark: keeps a window of messages queued, and none comes back.

use std::{cell::Cell, collections::VecDeque, time::Instant};

use futures_util::FutureExt;
use weft::Connection;
use weft_base::error::ApiError;

use super::{
    echo::{no_echo, unless_silent},
    meter::Meter,
    plan::Plan,
};
use crate::features::connections::errors::transfer_error;

/// Sends until the meter reaches a limit, and returns when the peer has everything.
pub(super) async fn stream(
    connection: &Connection,
    plan: &Plan,
    meter: &Meter,
) -> Result<(), ApiError> {
    let failed = |error| transfer_error(connection.id(), error);
    let last_progress = Cell::new(Instant::now());
    let messages = async {
        let mut queued = VecDeque::new();
        loop {
            while queued.len() < plan.window as usize
                && let Some(number) = meter.admit()
            {
                queued.push_back(connection.send(number, plan.payloads.get(number)));
            }
            let Some(sending) = queued.pop_front() else { break };
            sending.await.map_err(failed)?;
            last_progress.set(meter.count_one());
            // Messages sent in the same write share one clock reading.
            while let Some(sent) = queued.front_mut().and_then(FutureExt::now_or_never) {
                sent.map_err(failed)?;
                queued.pop_front();
                meter.count_untimed();
            }
        }
        connection.flush().await.map_err(failed)?;
        meter.tick();
        Ok(())
    };
    unless_silent(plan, &last_progress, messages, |message| no_echo(connection, message)).await
}
