//! Moves one client's bytes.

use std::{
    future::poll_fn,
    io::{self, ErrorKind},
    os::fd::OwnedFd,
    pin::pin,
    sync::Arc,
    task::Poll,
    time::Instant,
};

use futures_util::FutureExt;
use tokio::{task::yield_now, time::sleep};
use weft_protocol::acm::{Session, Status};

use super::{
    Dismissal,
    express::{Express, Streak},
    job::{Job, Moment},
    service::Service,
    stream::Stream,
    waiting::Waiting,
    wire::Wire,
};
use crate::sa::Requester;

/// More than the longest request, so that a short read shows that the socket is drained without a
/// second call. It is also all that a flooding client gets done in one turn: eleven requests.
pub(super) const READ_BYTES: usize = 1024;

/// How a connection ends, unless its client ends it.
pub(super) enum End {
    Dismissed(Dismissal),
    /// The server is closing, and owes this client nothing.
    Idle(OwnedFd),
}

/// All that the server holds for a client, apart from its socket.
pub(super) struct Client {
    requester: Requester,
    pub session: Session,
    waiting: Waiting,
}

impl Client {
    /// Answers those that it can at once. Returns how many it took.
    pub(super) fn take_requests(&mut self, service: &Arc<Service>, moment: &Moment) -> usize {
        let mut taken = 0;
        while let Some((ticket, request)) = self.session.poll_request() {
            taken += 1;
            let mut job = Job::start(service, moment, self.requester, request);
            match (&mut job).now_or_never() {
                Some(reply) => self.session.handle_reply(ticket, &reply),
                None => self.waiting.push(ticket, job, service.patience()),
            }
        }
        taken
    }
}

/// What a client's task has waited for.
enum Event {
    Closing,
    Replies,
    Room,
    NoRoomInTime,
    Read(io::Result<usize>),
}

pub(super) async fn serve(
    stream: Stream,
    service: Arc<Service>,
    express: Express,
    requester: Requester,
) -> Option<End> {
    let (mut wire, service) = (stream.into_descriptor().and_then(Wire::new).ok()?, &service);
    let mut client = Client { requester, session: Session::default(), waiting: Waiting::default() };
    let (mut buffer, mut streak) = ([0; READ_BYTES], Streak::default());
    let (mut close, mut closing) = (pin!(service.closing()), false);
    // Runs from when the socket is full until it takes something again.
    let mut stall = None;
    loop {
        let taken = client.take_requests(service, &Moment::default());
        let Client { session, waiting, .. } = &mut client;
        if closing {
            // librdmacm takes any failure as a sign to ask the kernel.
            waiting.fail_all(session, Status::NotConnected);
        }
        if !waiting.is_empty() {
            streak = Streak::default();
        } else if taken > 0 {
            streak.extend(Instant::now());
        }
        if taken > 1 {
            yield_now().await;
        }
        if !session.output().is_empty() {
            match wire.write(session.output()) {
                Ok(written) => {
                    session.handle_written(written);
                    stall = None;
                    continue;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    wire = wire.watch_for_room().ok()?;
                    stall.get_or_insert_with(|| Box::pin(sleep(service.patience())));
                }
                Err(_) => return None,
            }
        }
        if session.is_finished() {
            return None;
        }
        if closing && session.is_idle() {
            return Some(End::Idle(wire.into_descriptor()));
        }
        if session.is_idle()
            && let Some(place) = express.place_for(&streak)
        {
            let socket;
            (socket, client) = express.serve(place, wire.into_descriptor().into(), client).await?;
            (wire, streak) = (Wire::new(socket.into()).ok()?, Streak::default());
            continue;
        }
        let event = poll_fn(|context| {
            if waiting.poll(context, session).is_ready() {
                return Poll::Ready(Event::Replies);
            }
            if !closing && close.poll_unpin(context).is_ready() {
                return Poll::Ready(Event::Closing);
            }
            if let Some(stall) = &mut stall {
                if wire.poll_room(context).is_ready() {
                    return Poll::Ready(Event::Room);
                } else if stall.poll_unpin(context).is_ready() {
                    return Poll::Ready(Event::NoRoomInTime);
                }
            }
            if session.wants_input() && (!closing || session.is_inside_request()) {
                return wire.poll_read(context, &mut buffer).map(Event::Read);
            }
            Poll::Pending
        });
        match event.await {
            Event::Closing => closing = true,
            Event::Replies | Event::Room => {}
            Event::NoRoomInTime => return Some(End::Dismissed(Dismissal::NotReading)),
            Event::Read(read) => match read.ok()? {
                // That sheds its queries.
                0 if wire.is_closed() => return None,
                0 => session.handle_end(),
                length => session.handle_input(&buffer[..length]),
            },
        }
    }
}
