//! A gRPC connection whose caller is known.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::CancellationToken;
use tonic::transport::server::Connected;

use super::Caller;

/// Time for a dismissed client to be told why.
const FAREWELL: Duration = Duration::from_secs(1);

trait Io: AsyncRead + AsyncWrite + Send {}
impl<T: AsyncRead + AsyncWrite + Send> Io for T {}

pub(crate) struct Client {
    io: Pin<Box<dyn Io>>,
    session: Session,
    /// `None` once it has come.
    dismissal: Option<BoxFuture<'static, ()>>,
}

/// What each call learns of its connection.
#[derive(Clone)]
pub(crate) struct Session {
    pub(super) caller: Arc<Caller>,
    /// Closes the connection, so that the client comes back with its renewed certificate.
    pub(super) dismiss: CancellationToken,
}

impl Client {
    pub(super) fn new(io: impl AsyncRead + AsyncWrite + Send + 'static, caller: Caller) -> Self {
        let session = Session { caller: Arc::new(caller), dismiss: CancellationToken::new() };
        let dismissed = session.dismiss.clone().cancelled_owned();
        let dismissal = dismissed.then(|()| tokio::time::sleep(FAREWELL)).boxed();
        Self { io: Box::pin(io), session, dismissal: Some(dismissal) }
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
        self.dismissal.take_if(|dismissal| dismissal.poll_unpin(cx).is_ready());
        if self.dismissal.is_none() {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        self.io.as_mut().poll_read(cx, buffer)
    }
}

impl AsyncWrite for Client {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.io.as_mut().poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.io.as_mut().poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io.as_mut().poll_shutdown(cx)
    }
}
