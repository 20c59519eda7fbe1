//! The task that serves one client.

use std::{
    future::poll_fn,
    io::{self, ErrorKind},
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
    connection::{Connection, READ_BYTES},
    express::{Express, MAX_GAP},
    job::{Job, Moment},
    service::Service,
    waiting::Waiting,
    wire::Wire,
};
use crate::busy_poll::BusyPoll;
use crate::sa::Requester;

/// Why a client's task has ended.
pub(super) enum End {
    /// The client has gone, or has had its last reply.
    Finished,
    Dismissed(Dismissal),
    /// The server is closing, and this client has no unanswered request.
    Idle,
}

/// All that the server holds for a client, apart from its socket.
pub(super) struct Client {
    requester: Requester,
    pub session: Session,
    waiting: Waiting,
}

impl Client {
    /// Starts the session's requests, and answers those that need no waiting. Returns how many it
    /// started.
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

/// Serves a client. Returns `None` if the server has failed, and cannot continue with this client.
pub(super) async fn serve(
    connection: Connection,
    service: Arc<Service>,
    express: Express,
    requester: Requester,
) -> Option<End> {
    let (mut wire, service) = (Wire::new(connection).ok()?, &service);
    let mut client = Client { requester, session: Session::default(), waiting: Waiting::default() };
    let (mut buffer, mut busy) = ([0; READ_BYTES], BusyPoll::new(Instant::now(), MAX_GAP));
    let (mut close, mut closing) = (pin!(service.closing()), false);
    // A timer that runs while the socket is full.
    let mut stall = None;
    loop {
        let taken = client.take_requests(service, &Moment::default());
        let Client { session, waiting, .. } = &mut client;
        if closing {
            // librdmacm takes any failure as a sign to ask the kernel.
            waiting.fail_all(session, Status::NotConnected);
        }
        if !waiting.is_empty() {
            busy.reset();
        } else if taken > 0 {
            busy.note_read(Instant::now());
        }
        if taken > 1 {
            yield_now().await;
        }
        if !session.output().is_empty() {
            match wire.connection().write(session.output()) {
                Ok(written) => {
                    session.handle_written(written);
                    stall = None;
                    continue;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    wire = wire.watch_for_room().ok()?;
                    stall.get_or_insert_with(|| Box::pin(sleep(service.patience())));
                }
                Err(_) => return Some(End::Finished),
            }
        }
        if session.is_finished() || (session.is_idle() && wire.connection().handle_idle().is_err())
        {
            return Some(End::Finished);
        }
        if closing && session.is_idle() {
            return Some(End::Idle);
        }
        if session.is_idle()
            && let Some(place) = express.place_for(&busy)
        {
            let connection;
            (connection, client) = express.serve(place, wire.into_connection(), client).await?;
            wire = Wire::new(connection).ok()?;
            busy.reset();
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
            // Ending the task cancels the client's queries.
            Event::Read(Ok(0)) if wire.connection().is_closed() => return Some(End::Finished),
            Event::Read(Ok(0)) => session.handle_end(),
            Event::Read(Ok(length)) => session.handle_input(&buffer[..length]),
            Event::Read(Err(_)) => return Some(End::Finished),
        }
    }
}

/// Reads and drops the requests of a client that gets no more replies. Closing its connection would
/// kill it with SIGPIPE.
pub(super) async fn discard(connection: Connection, service: Arc<Service>) -> Option<End> {
    let Ok(mut wire) = Wire::new(connection) else { return Some(End::Finished) };
    let mut buffer = [0; READ_BYTES];
    let to_the_end = async {
        while let Ok(1..) = poll_fn(|context| wire.poll_read(context, &mut buffer)).await {}
    };
    tokio::select! {
        () = to_the_end => Some(End::Finished),
        () = service.closing() => Some(End::Idle),
    }
}
