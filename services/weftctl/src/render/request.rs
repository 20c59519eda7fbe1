//! Connection requests.

use weft_proto::v1::{self, watch_connection_requests_response::Change};

use super::{
    layout::{Table, line, row},
    value::{age, nonzero, private_data, remaining, word},
};

const WATCH_HEADINGS: [&str; 7] =
    ["ID", "STATE", "LISTENER", "CLIENT", "TRANSPORT", "CLIENT-ID", "PRIVATE-DATA"];
const WATCH_WIDTHS: [usize; 7] = [12, 9, 12, 21, 9, 9, 0];

pub(crate) fn list(response: &v1::ListConnectionRequestsResponse) -> String {
    let rows = response.requests.iter().map(|request| {
        [
            ("ID", request.id.clone()),
            ("LISTENER", request.listener.clone()),
            ("CLIENT", request.client_address.clone()),
            ("TRANSPORT", word::<v1::Transport>(request.transport)),
            ("PORT", request.port.clone()),
            (">WAITED", age(request.create_time)),
            (">EXPIRES-IN", remaining(request.expire_time)),
            (">CLIENT-ID", nonzero(request.client_id)),
            ("PRIVATE-DATA", private_data(&request.private_data)),
        ]
    });
    Table::from_iter(rows).list("waiting requests", &response.next_page_token)
}

pub(crate) fn accepted(response: &v1::AcceptConnectionRequestResponse) -> String {
    let Some(connection) = &response.connection else { return String::new() };
    let v1::Connection { id, peer_address, .. } = connection;
    line(format!("Accepted {peer_address} as connection {id}."))
}

pub(crate) fn rejected(id: &str) -> String {
    line(format!("Rejected request {id}."))
}

pub(crate) fn watch_heading() -> String {
    row(WATCH_WIDTHS, WATCH_HEADINGS)
}

pub(crate) fn watch_item(item: &v1::WatchConnectionRequestsResponse) -> String {
    match &item.change {
        Some(Change::Pending(request)) => row(
            WATCH_WIDTHS,
            [
                &request.id,
                "waiting",
                &request.listener,
                &request.client_address,
                &word::<v1::Transport>(request.transport),
                &nonzero(request.client_id),
                &private_data(&request.private_data),
            ],
        ),
        Some(Change::Ended(ended)) => {
            let mut outcome = word::<v1::RequestOutcome>(ended.outcome);
            if ended.reject_cause != 0 {
                outcome += &format!(" ({})", word::<v1::RejectCause>(ended.reject_cause));
            }
            row([WATCH_WIDTHS[0], 0], [&ended.id, &outcome])
        }
        Some(Change::Synced(_)) | None => String::new(),
    }
}
