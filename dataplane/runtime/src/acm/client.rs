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
    fast_path::{FastPath, MAX_GAP},
    job::{Job, PortSnapshot},
    service::Service,
    waiting::Waiting,
    watched_socket::WatchedSocket,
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
    pub(super) fn take_requests(
        &mut self,
        service: &Arc<Service>,
        snapshot: &PortSnapshot,
    ) -> usize {
        let mut taken = 0;
        while let Some((token, request)) = self.session.poll_request() {
            taken += 1;
            let mut job = Job::start(service, snapshot, self.requester, request);
            match (&mut job).now_or_never() {
                Some(reply) => self.session.handle_reply(token, &reply),
                None => self.waiting.push(token, job, service.request_timeout()),
            }
        }
        taken
    }
}

/// The event that woke a client's task.
enum Event {
    Closing,
    Replies,
    Writable,
    WriteTimedOut,
    Read(io::Result<usize>),
}

/// Serves a client. Returns `None` if the server has failed, and cannot continue with this client.
pub(super) async fn serve(
    connection: Connection,
    service: Arc<Service>,
    fast_path: FastPath,
    requester: Requester,
) -> Option<End> {
    let (mut watched_socket, service) = (WatchedSocket::new(connection).ok()?, &service);
    let mut client = Client { requester, session: Session::default(), waiting: Waiting::default() };
    let (mut buffer, mut busy) = ([0; READ_BYTES], BusyPoll::new(Instant::now(), MAX_GAP));
    let (mut close, mut closing) = (pin!(service.closing()), false);
    // A timer that runs while the socket is full.
    let mut stall = None;
    loop {
        let taken = client.take_requests(service, &PortSnapshot::default());
        let Client { session, waiting, .. } = &mut client;
        if closing {
            // After any failure, librdmacm asks the kernel instead.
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
            match watched_socket.connection().write(session.output()) {
                Ok(written) => {
                    session.handle_written(written);
                    stall = None;
                    continue;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    watched_socket = watched_socket.watch_writable().ok()?;
                    stall.get_or_insert_with(|| Box::pin(sleep(service.request_timeout())));
                }
                Err(_) => return Some(End::Finished),
            }
        }
        if session.is_finished()
            || (session.is_idle() && watched_socket.connection().handle_idle().is_err())
        {
            return Some(End::Finished);
        }
        if closing && session.is_idle() {
            return Some(End::Idle);
        }
        if session.is_idle()
            && let Some(permit) = fast_path.admit(&busy)
        {
            let connection;
            (connection, client) =
                fast_path.serve(permit, watched_socket.into_connection(), client).await?;
            watched_socket = WatchedSocket::new(connection).ok()?;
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
                if watched_socket.poll_writable(context).is_ready() {
                    return Poll::Ready(Event::Writable);
                } else if stall.poll_unpin(context).is_ready() {
                    return Poll::Ready(Event::WriteTimedOut);
                }
            }
            if session.wants_input() && (!closing || session.is_inside_request()) {
                return watched_socket.poll_read(context, &mut buffer).map(Event::Read);
            }
            Poll::Pending
        });
        match event.await {
            Event::Closing => closing = true,
            Event::Replies | Event::Writable => {}
            Event::WriteTimedOut => return Some(End::Dismissed(Dismissal::NotReading)),
            // Ending the task cancels the client's queries.
            Event::Read(Ok(0)) if watched_socket.connection().is_closed() => {
                return Some(End::Finished);
            }
            Event::Read(Ok(0)) => session.handle_end(),
            Event::Read(Ok(length)) => session.handle_input(&buffer[..length]),
            Event::Read(Err(_)) => return Some(End::Finished),
        }
    }
}

/// Reads and drops the requests of a client that gets no more replies. Closing its connection would
/// kill it with SIGPIPE.
pub(super) async fn discard(connection: Connection, service: Arc<Service>) -> Option<End> {
    let Ok(mut watched_socket) = WatchedSocket::new(connection) else { return Some(End::Finished) };
    let mut buffer = [0; READ_BYTES];
    let to_the_end = async {
        while let Ok(1..) = poll_fn(|context| watched_socket.poll_read(context, &mut buffer)).await
        {
        }
    };
    tokio::select! {
        () = to_the_end => Some(End::Finished),
        () = service.closing() => Some(End::Idle),
    }
}
