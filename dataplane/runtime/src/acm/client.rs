//! Moves one client's bytes.

use std::{io::ErrorKind, os::fd::OwnedFd, pin::pin, sync::Arc};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::{task::yield_now, time::timeout};
use weft_protocol::acm::{Reply, Session, Status};

use super::{Dismissal, lock, service::Service, stream::Stream, wire::Wire};
use crate::sa::Requester;

/// More than the longest request, so that a short read shows that the socket is drained without a
/// second call. It is also all that a flooding client gets done in one turn: eleven requests.
const READ_BYTES: usize = 1024;

/// How a connection ends, unless its client ends it.
pub(super) enum End {
    Dismissed(Dismissal),
    /// The server is closing, and owes this client nothing.
    Idle(OwnedFd),
}

pub(super) async fn serve(
    stream: Stream,
    service: Arc<Service>,
    requester: Requester,
) -> Option<End> {
    let (mut wire, service) = (stream.into_descriptor().and_then(Wire::new).ok()?, &service);
    let (mut session, mut waiting) = (Session::default(), FuturesUnordered::new());
    let mut buffer = [0; READ_BYTES];
    let (mut close, mut closing) = (pin!(service.closing()), false);
    loop {
        let mut taken = 0;
        while let Some((ticket, request)) = session.poll_request() {
            taken += 1;
            let mut answer = Box::pin(service.answer(requester, request));
            match answer.as_mut().now_or_never() {
                Some(reply) => {
                    session.handle_reply(ticket, &reply);
                    service.wakefulness.note_answer();
                }
                None => waiting.push(async move {
                    // librdmacm takes any failure as a sign to ask the kernel.
                    tokio::select! {
                        biased;
                        reply = answer => (ticket, reply),
                        () = service.closing() => (ticket, Reply::Failure(Status::NotConnected)),
                    }
                }),
            }
        }
        if session.is_finished() {
            return None;
        }
        if closing && session.is_idle() {
            return Some(End::Idle(wire.into_descriptor()));
        }
        if taken > 1 {
            yield_now().await;
        }
        // Nearly every reply fits at once, and needs no deadline. The write below meets any error.
        if !session.output().is_empty()
            && let Ok(written @ 1..) = wire.write_now(session.output())
        {
            session.handle_written(written);
            continue;
        }
        let patience = lock(&service.limits).timeout;
        let write = async { timeout(patience, wire.write(session.output())).await };
        let reading = session.wants_input() && (!closing || session.is_inside_request());
        tokio::select! {
            biased;
            () = &mut close, if !closing => closing = true,
            Some((ticket, reply)) = waiting.next() => session.handle_reply(ticket, &reply),
            written = write, if !session.output().is_empty() => match written {
                Ok(Err(error)) if error.kind() == ErrorKind::WouldBlock => {
                    wire = wire.watch_for_room().ok()?;
                }
                Ok(written) => session.handle_written(written.ok()?),
                Err(_) => return Some(End::Dismissed(Dismissal::NotReading)),
            },
            read = wire.read(&mut buffer), if reading => match read.ok()? {
                // That sheds its queries.
                0 if wire.is_closed() => return None,
                0 => session.handle_end(),
                length => session.handle_input(&buffer[..length]),
            },
            else => {}
        }
    }
}
