//! IncidentService.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use weft_base::{
    calls,
    error::{Result, failure, required},
    grpc::pagination::Page,
    reasons,
    time::duration_from_proto,
};
use weft_proto::v1::*;

use crate::{table::Table, tracker::Record, watch::Shared};

const MAX_AGE: Duration = Duration::from_hours(100 * 365 * 24);

reasons! {
    enum Reason {
        /// There was no such incident, or the history no longer holds it.
        NotFound = "INCIDENT_NOT_FOUND", NotFound;
        /// No node of that name gave results in the last round.
        NodeNotSeen = "NODE_NOT_SEEN", Unavailable;
    }
}

calls! {
    impl incident_service_server::{IncidentService, IncidentServiceServer} for Incidents;

    list_incidents(ListIncidentsRequest) -> ListIncidentsResponse: View;
    get_incident(GetIncidentRequest) -> GetIncidentResponse: View;
    get_mark(GetMarkRequest) -> GetMarkResponse: View;
}

pub(crate) struct Incidents {
    pub(crate) table: Table,
    pub(crate) state: Shared,
}

impl Incidents {
    async fn list_incidents(&self, request: ListIncidentsRequest) -> Result<ListIncidentsResponse> {
        let scope = ("incidents", request.since.map(|it| (it.seconds, it.nanos)));
        let page = Page::<u64>::new(request.page_size, &request.page_token, scope)?;
        let age =
            request.since.map(|it| duration_from_proto("since", it, Duration::ZERO..=MAX_AGE));
        let since = age.transpose()?.and_then(|age| SystemTime::now().checked_sub(age));
        let last = page.after.map_or(u64::MAX, |id| id.saturating_sub(1));
        let mut incidents = self.list(last, since.unwrap_or(UNIX_EPOCH), page.limit()).await?;
        let next_page_token = page.finish(&mut incidents, |it| it.id);
        Ok(ListIncidentsResponse { incidents, next_page_token })
    }

    async fn get_incident(&self, request: GetIncidentRequest) -> Result<GetIncidentResponse> {
        let GetIncidentRequest { id } = request;
        match self.list(id, UNIX_EPOCH, 1).await?.pop().filter(|it| it.id == id) {
            None => Err(failure(Reason::NotFound, format!("there is no incident {id}"), &[])),
            incident => Ok(GetIncidentResponse { incident }),
        }
    }

    /// As [`Table::list`], with what a full disk has kept out of the database.
    async fn list(&self, last: u64, since: SystemTime, limit: usize) -> Result<Vec<Incident>> {
        let is_wanted = |it: &&Record| it.incident.end_time.is_none() || it.last_seen > since;
        let unsaved = {
            let state = self.state.lock();
            let wanted = state.unsaved.range(..=last).rev().map(|it| it.1).filter(is_wanted);
            Vec::from_iter(wanted.take(limit).map(|it| it.incident.clone()))
        };
        let stored = self.table.list(last, since, limit).await?;
        let all = BTreeMap::from_iter(stored.into_iter().chain(unsaved).map(|it| (it.id, it)));
        Ok(all.into_values().rev().take(limit).collect())
    }

    async fn get_mark(&self, request: GetMarkRequest) -> Result<GetMarkResponse> {
        let (node, state) = (required("node", request.node)?, self.state.lock());
        match state.policy.marks().get(&node) {
            None if !state.round.seen.contains(&node) => {
                let message = format!("weft-fleet has no recent results from a node named {node}");
                Err(failure(Reason::NodeNotSeen, message, &[]))
            }
            reason => Ok(GetMarkResponse { reason: reason.cloned().unwrap_or_default() }),
        }
    }
}
