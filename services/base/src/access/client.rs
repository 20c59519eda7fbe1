//! A gRPC connection whose caller is known.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, select},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Sleep, sleep},
};
use tokio_util::sync::CancellationToken;
use tonic::transport::server::Connected;

use super::{Caller, budget::Budget, limits::CallerPermit};
use crate::connection_limit::Permit;

/// Time to send the client its error before the connection closes.
const CLOSE_DELAY: Duration = Duration::from_secs(1);
/// This bounds the refusals that are queued for such a caller.
///
/// Limit (gRPC connections): Bytes read from a connection whose caller has no permission.
/// Past it: The connection is closed.
const MAX_UNAUTHORISED_BYTES: usize = 16 << 10;
/// Keepalive pings begin only after the preface.
///
/// Limit (gRPC connections): Time to send the HTTP/2 preface.
/// Past it: The connection is closed.
const PREFACE_TIMEOUT: Duration = Duration::from_secs(30);
const PREFACE_BYTES: usize = 24;

trait Io: AsyncRead + AsyncWrite + Send {}
impl<T: AsyncRead + AsyncWrite + Send> Io for T {}

pub(crate) struct Client {
    io: Pin<Box<dyn Io>>,
    session: Session,
    /// Completes when the connection must close, and is then `None`.
    end: Option<BoxFuture<'static, ()>>,
    bytes_read: usize,
    preface_due: Pin<Box<Sleep>>,
    _permit: Option<Arc<CallerPermit>>,
}

/// What each call learns of its connection.
#[derive(Clone)]
pub(crate) struct Session {
    pub(crate) caller: Arc<Caller>,
    /// Closes the connection, so that the client reconnects with its renewed certificate.
    pub(crate) close: CancellationToken,
    /// `None` if the connection is over a connection limit.
    pub(crate) budget: Option<Arc<Budget>>,
    /// Set if the connection is over a limit, or its caller had no permission when it connected.
    pub(crate) unauthorised: Option<Arc<Permit>>,
}

impl Client {
    pub(super) fn new(
        io: impl AsyncRead + AsyncWrite + Send + 'static,
        caller: Caller,
        permit: Option<Arc<CallerPermit>>,
        unauthorised: Option<Arc<Permit>>,
    ) -> Self {
        let close = CancellationToken::new();
        let closing = close.clone().cancelled_owned().then(|()| sleep(CLOSE_DELAY));
        let end = match &unauthorised {
            Some(unauthorised) => {
                select(closing.boxed(), unauthorised.evicted().boxed()).map(|_| ()).boxed()
            }
            None => closing.boxed(),
        };
        let budget = permit.as_ref().map(|permit| permit.budget.clone());
        let session = Session { caller: Arc::new(caller), close, budget, unauthorised };
        let preface_due = Box::pin(sleep(PREFACE_TIMEOUT));
        Self {
            io: Box::pin(io),
            session,
            end: Some(end),
            bytes_read: 0,
            preface_due,
            _permit: permit,
        }
    }

    /// Writes check for a close too, since the server stops reading from a client that does not read.
    fn open_io(&mut self, cx: &mut Context<'_>) -> io::Result<Pin<&mut (dyn Io + 'static)>> {
        self.end.take_if(|end| end.poll_unpin(cx).is_ready());
        match self.end {
            Some(_) => Ok(self.io.as_mut()),
            None => Err(io::ErrorKind::ConnectionAborted.into()),
        }
    }
}

impl Connected for Client {
    type ConnectInfo = Session;

    fn connect_info(&self) -> Session {
        self.session.clone()
    }
}

impl AsyncRead for Client {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let is_unauthorised = self
            .session
            .unauthorised
            .as_ref()
            .is_some_and(|unauthorised| !unauthorised.is_released());
        if is_unauthorised && self.bytes_read >= MAX_UNAUTHORISED_BYTES {
            self.session.close.cancel();
            self.open_io(cx)?;
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        let read = self.open_io(cx)?.poll_read(cx, buffer);
        if read.is_pending() && self.bytes_read < PREFACE_BYTES {
            return self.preface_due.poll_unpin(cx).map(|()| Err(io::ErrorKind::TimedOut.into()));
        }
        ready!(read)?;
        self.bytes_read = self.bytes_read.saturating_add(buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Client {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.open_io(cx)?.poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.open_io(cx)?.poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.open_io(cx)?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.open_io(cx)?.poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;
    use crate::connection_limit::ConnectionLimit;

    #[tokio::test]
    async fn a_client_that_does_not_read_is_displaced_all_the_same() {
        let (limit, (near, _far)) = (ConnectionLimit::new(1), duplex(1));
        let caller = Caller::Unknown(([127, 0, 0, 1], 1).into());
        let mut client = Client::new(near, caller, None, Some(limit.acquire()));
        assert!(client.write_all(b"stuck").now_or_never().is_none());
        limit.acquire();
        assert!(client.write_all(b"stuck").now_or_never().is_some_and(|it| it.is_err()));
    }

    #[tokio::test]
    async fn a_client_has_only_so_long_for_its_preface_and_may_then_be_silent() {
        for (sent, is_closed) in [(PREFACE_BYTES - 1, true), (PREFACE_BYTES, false)] {
            let (near, mut far) = duplex(100);
            let caller = Caller::Unknown(([127, 0, 0, 1], 1).into());
            let mut client = Client::new(near, caller, None, None);
            client.preface_due = Box::pin(sleep(Duration::ZERO));
            client.preface_due.as_mut().await;
            far.write_all(&vec![0; sent]).await.unwrap();
            assert_eq!(client.read(&mut [0; 100]).await.unwrap(), sent);
            let next = client.read_u8().now_or_never();
            assert_eq!(next.is_some_and(|read| read.is_err()), is_closed);
        }
    }
}
