//! Gathers what the node knows of a connection, for `weft_diagnosis` to explain it.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tokio::time::timeout;
use weft::{Id, Outcome, RequestInfo};
use weft_base::{
    error::{Code, Result},
    time::{duration_to_proto, timestamp},
};
use weft_diagnosis::connection::{self, Facts, unexplained_at};
use weft_proto::v1::{self, Connection, Diagnosis, ExplainConnectionResponse};

use super::{Connections, errors::unrecorded_connection};
use crate::{
    dataplane::{enums::ProtoEnum, fields::text},
    features::diagnose::Known,
};

/// Limit (Tests of a path): Rejected requests that can be explained.
/// Past it: The oldest is forgotten.
const MAX_REFUSED: usize = 4096;
/// A test, and the wait for its turn.
const TEST_TIMEOUT: Duration = Duration::from_secs(20);

/// The latest requests that were not accepted. They are not in the history, which a client that
/// keeps trying would fill. Cheap to clone.
#[derive(Clone, Default)]
pub(super) struct Refused(Arc<Mutex<VecDeque<Refusal>>>);

type Refusal = (Arc<RequestInfo>, Outcome, SystemTime);

impl Refused {
    pub(super) fn add(&self, request: Arc<RequestInfo>, outcome: Outcome) {
        let mut all = self.0.lock();
        if all.len() == MAX_REFUSED {
            all.pop_front();
        }
        all.push_back((request, outcome, SystemTime::now()));
    }

    /// As the connection that it would have been.
    fn find(&self, id: Id) -> Option<Connection> {
        let (request, outcome, time) = self.0.lock().iter().find(|it| it.0.id == id)?.clone();
        let mut end = v1::ConnectionEnd { message: outcome.to_string(), ..Default::default() };
        match outcome {
            Outcome::Rejected(rejection) => {
                (end.reject_cause, end.reject_reason) =
                    (rejection.cause.number(), rejection.reason);
                end.set_cause(v1::EndCause::Rejected);
            }
            _ => end.set_cause(v1::EndCause::PeerClosed),
        }
        let decision = v1::SetupStep {
            kind: v1::SetupStepKind::Decision.into(),
            transport: request.transport.number(),
            duration: time.duration_since(request.created).ok().map(duration_to_proto),
        };
        Some(Connection {
            id: id.to_string(),
            state: v1::ConnectionState::Failed.into(),
            direction: v1::Direction::Incoming.into(),
            listener: request.listener.clone(),
            transport: decision.transport,
            peer_address: request.client.to_string(),
            port: text(request.port.as_ref()),
            client_id: request.client_id,
            setup_steps: vec![decision],
            create_time: Some(timestamp(request.created)),
            end_time: Some(timestamp(time)),
            end: Some(end),
            ..Connection::default()
        })
    }
}

impl Connections {
    /// Has the path tested, if the connection has failed for no known cause.
    pub(super) fn test_path(&self, connection: &Connection) {
        // One that fell back long ago was tested then.
        let moment = unexplained_at(connection)
            .filter(|it| it.elapsed().is_ok_and(|age| age < TEST_TIMEOUT));
        if let Some(peer) = moment.and(connection::ip(&connection.peer_address)) {
            drop(self.diagnoser.test_soon(peer, &connection.port));
        }
    }

    pub(super) async fn explain(&self, id: Id) -> Result<ExplainConnectionResponse> {
        let connection = match self.describe(id).await {
            Err(error) if error.code() == Code::NotFound => {
                self.refused.find(id).ok_or_else(|| unrecorded_connection(id))?
            }
            found => found?,
        };
        let (moment, peer) =
            (unexplained_at(&connection), connection::ip(&connection.peer_address));
        let known = match moment.zip(peer) {
            Some((moment, peer)) => {
                self.diagnoser.known_at(moment, (peer, &connection.port)).await?
            }
            None => Known::default(),
        };
        let is_needed = known.report.is_none() && connection::needs_network(&connection);
        let now = if is_needed { self.diagnoser.network().await } else { None };
        let then = known.report.as_ref().and_then(|report| report.local.clone()).or(known.network);
        let name = peer.and_then(|ip| self.diagnoser.name_at(ip));
        let facts = Facts {
            peer: name.as_deref(),
            node: self.diagnoser.node(),
            network: &Vec::from_iter(then.into_iter().chain(now)),
            report: known.report.as_ref(),
            is_test_pending: known.is_test_pending,
            events: &known.events,
        };
        Ok(connection::explain(connection, SystemTime::now(), &facts))
    }

    /// Waits for a test of the path of a connection that has failed, or has stopped carrying data.
    /// `None` unless that finds the cause.
    pub(crate) async fn cause_of_failure(&self, id: Id) -> Option<Diagnosis> {
        let record = self.describe(id).await.ok()?;
        if unexplained_at(&record).is_none() && record.establish_time.is_none() {
            return None;
        }
        let test = self.diagnoser.test_soon(connection::ip(&record.peer_address)?, &record.port)?;
        let report = timeout(TEST_TIMEOUT, test).await.ok()??;
        connection::cause_of_stall(record, &report)
    }
}
