//! What the calls that post one operation have in common.

use tokio::time::{Instant, timeout_at};
use weft::{Connection, Id, Pending};
use weft_base::error::{ApiError, Reason, failure};

use super::{TransferReason, Transfers};
use crate::{
    dataplane::{
        errors::WorkerReason,
        fields,
        payload::{DEFAULT_TIMEOUT, time_limit},
    },
    features::connections::errors::transfer_error,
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
    ) -> Result<Self, ApiError> {
        Ok(Self {
            connection: fields::id("connection_id", connection_id)?,
            deadline: Instant::now() + time_limit("timeout", timeout, DEFAULT_TIMEOUT)?,
        })
    }

    /// Dropping this future withdraws the operation, if that is still possible.
    pub(super) async fn finish<T>(self, mut pending: Pending<T>) -> Result<T, ApiError> {
        if let Ok(result) = timeout_at(self.deadline, &mut pending).await {
            return result.map_err(|error| transfer_error(self.connection, error));
        }
        let (reason, message): (Reason, _) = match pending.withdraw() {
            true => (
                WorkerReason::OperationTimedOut.into(),
                "the operation timed out, and has had no effect",
            ),
            false => (
                TransferReason::StillRunning.into(),
                "the operation timed out, and may still take effect",
            ),
        };
        let id = self.connection.to_string();
        Err(failure(reason, message, &[("connection_id", &id)]))
    }
}

impl Transfers {
    /// Posts an operation, and waits for its result.
    pub(super) async fn complete<T: Send + 'static>(
        &self,
        call: Call,
        post: impl FnOnce(&Connection) -> Pending<T> + Send + 'static,
    ) -> Result<T, ApiError> {
        let job = async move |connection: Connection| call.finish(post(&connection)).await;
        self.connections.with_connection(call.connection, job).await?.live()
    }

    /// Posts an operation, and leaves its failure to the next flush.
    pub(super) async fn detach<T: 'static>(
        &self,
        call: Call,
        post: impl FnOnce(&Connection) -> Pending<T> + Send + 'static,
    ) -> Result<(), ApiError> {
        let job = async move |connection: Connection| {
            post(&connection).detach().map_err(|error| transfer_error(call.connection, error))
        };
        self.connections.with_connection(call.connection, job).await?.live()
    }
}
