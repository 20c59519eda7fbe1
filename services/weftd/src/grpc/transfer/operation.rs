//! What the calls that post one operation have in common.

use tokio::time::{Instant, timeout_at};
use tonic::{Code, Status};
use weft::{Connection, Id, Pending};

use super::Transfers;
use crate::{
    dataplane::{parse, status},
    grpc::{
        error::failure,
        payload::{DEFAULT_TIMEOUT, time_limit},
    },
};

/// A call's connection, and when it gives up.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub(super) connection: Id,
    pub(super) deadline: Instant,
}

impl Call {
    pub(super) fn new(
        connection_id: &str,
        timeout: Option<pbjson_types::Duration>,
    ) -> Result<Self, Status> {
        Ok(Self {
            connection: parse::id("connection_id", connection_id)?,
            deadline: Instant::now() + time_limit("timeout", timeout, DEFAULT_TIMEOUT)?,
        })
    }

    /// Cancelling this withdraws the operation, if it still can.
    pub(super) async fn finish<T>(self, mut pending: Pending<T>) -> Result<T, Status> {
        if let Ok(result) = timeout_at(self.deadline, &mut pending).await {
            return result.map_err(|error| status::of_transfer(self.connection, error));
        }
        let (reason, message) = match pending.withdraw() {
            true => ("OPERATION_TIMED_OUT", "the operation timed out, and has had no effect"),
            false => ("STILL_RUNNING", "the operation timed out, and may still take effect"),
        };
        let id = self.connection.to_string();
        Err(failure(Code::DeadlineExceeded, reason, message, &[("connection_id", &id)]))
    }
}

impl Transfers {
    /// Posts an operation, and waits for its result.
    pub(super) async fn complete<T: Send + 'static>(
        &self,
        call: Call,
        post: impl FnOnce(&Connection) -> Pending<T> + Send + 'static,
    ) -> Result<T, Status> {
        let job = async move |connection: Connection| call.finish(post(&connection)).await;
        self.dataplane.with_connection(call.connection, job).await?.live()
    }

    /// Posts an operation, and leaves its failure to the next flush.
    pub(super) async fn detach<T: 'static>(
        &self,
        call: Call,
        post: impl FnOnce(&Connection) -> Pending<T> + Send + 'static,
    ) -> Result<(), Status> {
        let job = async move |connection: Connection| {
            post(&connection).detach().map_err(|error| status::of_transfer(call.connection, error))
        };
        self.dataplane.with_connection(call.connection, job).await?.live()
    }
}
