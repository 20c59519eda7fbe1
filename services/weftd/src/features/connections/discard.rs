//! DiscardUnreadMessages: frees the room that ended connections hold.

use weft::{ConnectionFilter, Direction, State};
use weft_base::error::{ApiError, invalid, required};
use weft_proto::v1::{
    DiscardUnreadMessagesRequest, DiscardUnreadMessagesResponse,
    discard_unread_messages_request::Connections,
};

use super::Found;
use crate::dataplane::fields;

pub(super) async fn discard(
    connections: &super::Connections,
    request: DiscardUnreadMessagesRequest,
) -> Result<DiscardUnreadMessagesResponse, ApiError> {
    let mut filter = ConnectionFilter::default();
    (filter.states, filter.has_unread) = (vec![State::Closed, State::Failed], true);
    match request.connections {
        Some(Connections::Id(id)) => return discard_one(connections, &id).await,
        Some(Connections::Listener(name)) => filter.listener = Some(required("listener", name)?),
        Some(Connections::Outgoing(true)) => filter.direction = Some(Direction::Outgoing),
        _ => return Err(invalid("connections", "must be an id, a listener or the outgoing ones")),
    }
    let discard = connections.dataplane.call(move |node| {
        let all = node.connections(&filter, None, usize::MAX).into_iter();
        Ok(total(all.filter_map(|info| Some(node.connection(info.id)?.discard_unread()))))
    });
    discard.await
}

async fn discard_one(
    connections: &super::Connections,
    id: &str,
) -> Result<DiscardUnreadMessagesResponse, ApiError> {
    let found = connections.with_connection(fields::id("id", id)?, async |connection| {
        match connection.info().end {
            Some(_) => Ok(connection.discard_unread()),
            None => Err(invalid("id", "is of a connection that has not ended; close it first")),
        }
    });
    Ok(match found.await? {
        Found::Live(count) => total([count]),
        Found::History(_) => total([]),
    })
}

fn total(counts: impl IntoIterator<Item = u64>) -> DiscardUnreadMessagesResponse {
    let mut total = DiscardUnreadMessagesResponse::default();
    for count in counts {
        total.messages += count;
        total.connections += u64::from(count > 0);
    }
    total
}
