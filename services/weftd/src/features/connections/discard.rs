//! DiscardUnreadMessages: frees the room that ended connections hold.

use weft::{Connection, ConnectionFilter, Direction, State};
use weft_base::error::{Result, invalid, required};
use weft_proto::v1::{
    DiscardUnreadMessagesRequest, DiscardUnreadMessagesResponse,
    discard_unread_messages_request::Connections,
};

use super::Found;
use crate::dataplane::fields;

impl super::Connections {
    pub(super) async fn discard_unread_messages(
        &self,
        request: DiscardUnreadMessagesRequest,
    ) -> Result<DiscardUnreadMessagesResponse> {
        let mut filter = ConnectionFilter::default();
        (filter.states, filter.has_unread) = (vec![State::Closed, State::Failed], true);
        match request.connections {
            Some(Connections::Id(id)) => return self.discard_one(&id).await,
            Some(Connections::Listener(name)) => {
                filter.listener = Some(required("listener", name)?)
            }
            Some(Connections::Outgoing(true)) => filter.direction = Some(Direction::Outgoing),
            _ => {
                let problem = "must be an id, a listener or the outgoing ones";
                return Err(invalid("connections", problem));
            }
        }
        let discard = self.dataplane.call(move |node| {
            let all = node.connections(&filter, None, usize::MAX).into_iter();
            Ok(total(all.filter_map(|info| Some(node.connection(info.id)?.discard_unread()))))
        });
        discard.await
    }

    async fn discard_one(&self, id: &str) -> Result<DiscardUnreadMessagesResponse> {
        let discard = async |connection: Connection| match connection.info().end {
            Some(_) => Ok(connection.discard_unread()),
            None => Err(invalid("id", "is of a connection that has not ended; close it first")),
        };
        Ok(match self.with_connection(fields::id("id", id)?, discard).await? {
            Found::Live(count) => total([count]),
            Found::History(_) => total([]),
        })
    }
}

fn total(counts: impl IntoIterator<Item = u64>) -> DiscardUnreadMessagesResponse {
    let mut total = DiscardUnreadMessagesResponse::default();
    for count in counts {
        total.messages += count;
        total.connections += u64::from(count > 0);
    }
    total
}
