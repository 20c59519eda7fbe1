//! Moves one client's bytes.

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split},
    task::yield_now,
    time::timeout,
};
use weft_protocol::acm::Session;

use super::{Dismissal, lock, service::Service};
use crate::sa::Requester;

/// More than the longest request, so that a short read shows that the socket is drained without a
/// second call. It is also all that a flooding client gets done in one turn: eleven requests.
const READ_BYTES: usize = 1024;

/// Ends when the client does, or with the reason for cutting it off.
pub(super) async fn serve(
    stream: impl AsyncRead + AsyncWrite,
    service: Arc<Service>,
    requester: Requester,
) -> Option<Dismissal> {
    let (mut reader, mut writer) = split(stream);
    let (mut session, mut waiting) = (Session::default(), FuturesUnordered::new());
    let mut buffer = [0; READ_BYTES];
    loop {
        let mut taken = 0;
        while let Some((ticket, request)) = session.poll_request() {
            taken += 1;
            let mut answer = Box::pin(service.answer(requester, request));
            match answer.as_mut().now_or_never() {
                Some(reply) => session.handle_reply(ticket, &reply),
                None => waiting.push(answer.map(|reply| (ticket, reply))),
            }
        }
        if session.is_finished() {
            return None;
        }
        if taken > 1 {
            yield_now().await;
        }
        let patience = lock(&service.limits).timeout;
        let write = async { timeout(patience, writer.write(session.output())).await };
        tokio::select! {
            biased;
            Some((ticket, reply)) = waiting.next() => session.handle_reply(ticket, &reply),
            written = write, if !session.output().is_empty() => match written {
                Ok(written) => session.handle_written(written.ok()?),
                Err(_) => return Some(Dismissal::NotReading),
            },
            read = reader.read(&mut buffer), if session.wants_input() => match read.ok()? {
                0 => {
                    // This fails if the client has gone rather than finished asking, and then its
                    // queries are shed.
                    writer.write(&[]).now_or_never().transpose().ok()?;
                    session.handle_end();
                }
                length => session.handle_input(&buffer[..length]),
            },
            else => {}
        }
    }
}
