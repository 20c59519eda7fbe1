//! The standard health service, which answers as `/healthz` does until the daemon begins to stop.

use std::{future::pending, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Request, Response, Status};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse,
    health_check_response::ServingStatus,
    health_server::{self, HealthServer},
};

use super::stream::Statuses;
use crate::{error::ApiError, health::Health};

/// How often a watch checks health. Without a watch, no check runs.
const WATCH_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct Checks {
    health: Health,
    services: Arc<[&'static str]>,
    leaving: CancellationToken,
}

pub(super) fn service(
    health: Health,
    services: Arc<[&'static str]>,
    leaving: CancellationToken,
) -> HealthServer<Checks> {
    HealthServer::new(Checks { health, services, leaving })
}

impl Checks {
    /// The empty name means the whole server.
    fn require_known(&self, request: &HealthCheckRequest) -> Result<(), ApiError> {
        let is_known =
            request.service.is_empty() || self.services.contains(&request.service.as_str());
        if is_known {
            Ok(())
        } else {
            Err(ApiError::without_reason(Code::NotFound, "service not registered"))
        }
    }

    async fn status(&self) -> ServingStatus {
        tokio::select! {
            biased;
            () = self.leaving.cancelled() => ServingStatus::NotServing,
            alive = self.health.alive() => {
                if alive.is_ok() { ServingStatus::Serving } else { ServingStatus::NotServing }
            }
        }
    }

    async fn change_from(&self, last: Option<ServingStatus>) -> ServingStatus {
        loop {
            let status = self.status().await;
            if Some(status) != last {
                return status;
            }
            if status == ServingStatus::NotServing && self.leaving.is_cancelled() {
                return pending().await;
            }
            let _ = timeout(WATCH_INTERVAL, self.leaving.cancelled()).await;
        }
    }
}

#[tonic::async_trait]
impl health_server::Health for Checks {
    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        self.require_known(request.get_ref())?;
        Ok(Response::new(HealthCheckResponse { status: self.status().await.into() }))
    }

    type WatchStream = Statuses<HealthCheckResponse>;

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        self.require_known(request.get_ref())?;
        let changes = stream::unfold((self.clone(), None), |(checks, last)| async move {
            let status = checks.change_from(last).await;
            Some((Ok(HealthCheckResponse { status: status.into() }), (checks, Some(status))))
        });
        Ok(Response::new(changes.boxed()))
    }
}
