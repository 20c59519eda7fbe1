//! Sends a benchmark's messages back, while `messaging.echo` is on.

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::task::coop::unconstrained;
use weft::messaging::{Message, Messenger, SendOptions, Sending};

use super::{Messaging, convert};

pub(crate) const REQUEST_CHANNEL: u32 = u32::MAX;
/// Replies use another channel, or two echoing nodes would loop for ever.
pub(crate) const REPLY_CHANNEL: u32 = u32::MAX - 1;
/// In a request's tag, asks for the kind of route that replies take, in place of an echo.
pub(crate) const ASKS_FOR_ROUTE: u64 = 1;

pub(super) async fn follow(messaging: Messaging) {
    let mut live = messaging.settings.clone();
    loop {
        live.wait_for(|settings| settings.messaging_echo.value).await;
        let echo = messaging.run(async |messenger| {
            serve(&messenger).await;
            Ok(())
        });
        tokio::select! {
            _ = echo => return,
            () = live.wait_for(|settings| !settings.messaging_echo.value) => {}
        }
    }
}

/// Echoes until the messenger stops. The outbox bounds the replies in flight.
async fn serve(messenger: &Messenger) {
    let mut replies = FuturesUnordered::new();
    while let Some(request) = messenger.receive(REQUEST_CHANNEL, None).await {
        replies.extend(reply(messenger, request));
        // Dropping a reply would cancel it, so each is kept until it has ended.
        forget_ended(&mut replies);
    }
}

/// Bypasses tokio's budget, which would let finished replies pile up while requests keep coming.
fn forget_ended(replies: &mut FuturesUnordered<impl Future>) {
    while let Some(Some(_)) = unconstrained(replies.next()).now_or_never() {}
}

/// A reply that cannot be sent is dropped, and its benchmark misses it.
fn reply(messenger: &Messenger, Message { origin, tag, mut data, .. }: Message) -> Option<Sending> {
    if tag & ASKS_FOR_ROUTE != 0 {
        data = convert::route_labels(&messenger.peer(&origin)?.session?.route).0.into();
    }
    let mut options = SendOptions::default();
    (options.channel, options.tag) = (REPLY_CHANNEL, tag & !ASKS_FOR_ROUTE);
    messenger.send(&origin, options, [data]).ok()
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn every_reply_that_has_ended_is_forgotten_however_many_there_are() {
        let (mut outcomes, mut replies): (Vec<_>, FuturesUnordered<_>) =
            (0..1000).map(|_| oneshot::channel::<()>()).unzip();
        outcomes.truncate(1);
        forget_ended(&mut replies);
        assert_eq!(replies.len(), 1);
    }
}
