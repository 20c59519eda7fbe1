//! Identifies the caller of each new connection, in a task of its own so that none blocks another.

use std::{io, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt, stream};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, sink},
    net::{TcpStream, UnixStream},
    task::JoinSet,
    time::{Instant, timeout_at},
};
use tokio_rustls::{TlsAcceptor, rustls::ServerConfig, server::TlsStream};
use tonic::Code;
use weft_host::sockets::Ends;

use super::{
    Access, Caller,
    accounts::LocalUser,
    client::Client,
    tls::{CertifiedClient, HandshakeFailure, Tls},
};
use crate::{connection_limit::ConnectionLimit, error::ApiError};

/// Limit (gRPC connections): Duration of a TLS handshake.
/// Past it: The connection is closed.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Per listening address. One more evicts the oldest, so silent clients cannot keep others out.
///
/// Limit (gRPC connections): TLS handshakes in progress, per listening address (or a quarter of the
/// open-file limit, if lower).
/// Past it: The oldest is closed.
const MAX_HANDSHAKES: usize = 512;
/// Above one user's connection limit. Without TLS, identification does not wait for the client.
///
/// Limit (gRPC connections): Clients whose user is still being looked up, per listening address (or
/// a quarter of the open-file limit, if lower).
/// Past it: The oldest is closed.
const MAX_UNIDENTIFIED: usize = 4096;
/// More than a client sends before it reads.
const MAX_DISCARDED_BYTES: u64 = 128 << 10;

pub(crate) fn identify_unix(
    incoming: impl Stream<Item = io::Result<UnixStream>>,
    access: Arc<Access>,
) -> impl Stream<Item = io::Result<Client>> {
    side_by_side(incoming, MAX_UNIDENTIFIED, || (), move |socket| on_unix(socket, access.clone()))
}

pub(crate) fn identify_tcp(
    incoming: impl Stream<Item = io::Result<TcpStream>>,
    access: Arc<Access>,
) -> impl Stream<Item = io::Result<Client>> {
    let counter = access.tls().map(|_| access.clone());
    let limit = if counter.is_some() { MAX_HANDSHAKES } else { MAX_UNIDENTIFIED };
    let displaced = move || {
        counter.iter().for_each(|it| it.count_failed_handshake(HandshakeFailure::Displaced));
    };
    side_by_side(incoming, limit, displaced, move |socket| on_tcp(socket, access.clone()))
}

fn side_by_side<S, F>(
    incoming: impl Stream<Item = io::Result<S>>,
    limit: usize,
    displaced: impl Fn(),
    handshake: impl Fn(S) -> F,
) -> impl Stream<Item = io::Result<Client>>
where
    F: Future<Output = Option<Client>> + Send + 'static,
{
    let (limit, mut incoming, mut tasks) =
        (ConnectionLimit::new(limit), Box::pin(incoming), JoinSet::new());
    stream::poll_fn(move |cx| {
        use std::task::Poll::{Pending, Ready};
        loop {
            match tasks.poll_join_next(cx) {
                Ready(Some(Ok(Some(Some(client))))) => return Ready(Some(Ok(client))),
                Ready(Some(Ok(None))) => displaced(),
                Ready(Some(_)) => {}
                Ready(None) | Pending => match std::task::ready!(incoming.poll_next_unpin(cx)?) {
                    Some(socket) => drop(tasks.spawn(limit.run(handshake(socket)))),
                    None => return Ready(None),
                },
            }
        }
    })
}

async fn on_unix(socket: UnixStream, access: Arc<Access>) -> Option<Client> {
    let peer = socket.peer_cred().ok()?;
    // A process in another pid namespace has 0.
    let pid = peer.pid().map(i32::unsigned_abs).filter(|&pid| pid != 0);
    let user = access.accounts.user(peer.uid(), Some(peer.gid()), pid);
    Some(receive_user(socket, user, &access).await)
}

async fn receive_user(
    socket: impl AsyncRead + AsyncWrite + Send + 'static,
    user: LocalUser,
    access: &Access,
) -> Client {
    let mut caller = Caller::Local(user);
    let permit = access.caller_limits.take(&caller);
    // Skip the lookup without a permit, so that one user cannot fill `MAX_UNIDENTIFIED`.
    if let (Caller::Local(user), Some(_)) = (&mut caller, &permit) {
        access.accounts.look_up(user).await;
    }
    access.new_client(socket, caller, permit)
}

async fn on_tcp(socket: TcpStream, access: Arc<Access>) -> Option<Client> {
    if let Some(tls) = access.tls() {
        let (secured, caller) = shake_hands(socket, &tls, &tls.for_grpc, &access).await?;
        return Some(access.receive(secured, caller));
    }
    let ends = ends_of(&socket)?;
    if ends.is_exposed() && access.settings.get().grpc_allow_insecure_remote.value {
        return Some(access.receive(socket, Caller::Insecure(ends.client)));
    }
    let uid = access.accounts.kernel.run(move || ends.client_uid()).await.flatten();
    // If this connection was reset meanwhile, the answer may be about a later one with its ports.
    socket.peer_addr().ok()?;
    Some(match uid {
        Some(uid) => receive_user(socket, access.accounts.user(uid, None, None), &access).await,
        None => access.receive(socket, Caller::Unknown(ends.client)),
    })
}

pub(super) async fn shake_hands(
    socket: TcpStream,
    tls: &Arc<Tls>,
    config: &Arc<ServerConfig>,
    access: &Access,
) -> Option<(TlsStream<TcpStream>, Caller)> {
    let (ends, deadline) = (ends_of(&socket)?, Instant::now() + HANDSHAKE_TIMEOUT);
    let handshake = TlsAcceptor::from(config.clone()).accept(socket).into_fallible();
    match timeout_at(deadline, handshake).await {
        Ok(Ok(secured)) => {
            let chain = secured.get_ref().1.peer_certificates().unwrap_or_default();
            match CertifiedClient::new(ends.client, chain, tls) {
                Some(client) => return Some((secured, Caller::Certified(client))),
                None => access.count_failed_handshake(HandshakeFailure::Untrusted),
            }
        }
        Ok(Err((error, mut socket))) => {
            let failure = HandshakeFailure::of(&error);
            access.count_failed_handshake(failure);
            tracing::debug!("TLS with {} failed: {error}", ends.client);
            if failure.is_about_certificate() {
                let denial = ApiError::without_reason(Code::Unauthenticated, &error);
                access.audit.deny(Caller::Unknown(ends.client).audited(), "TLS", &denial);
            }
            // Closing with bytes unread would reset the connection, and lose the alert that says why.
            let linger = async {
                socket.shutdown().await?;
                copy(&mut socket.take(MAX_DISCARDED_BYTES), &mut sink()).await
            };
            let _ = timeout_at(deadline, linger).await;
        }
        Err(_) => access.count_failed_handshake(HandshakeFailure::TimedOut),
    }
    None
}

pub(super) fn ends_of(socket: &TcpStream) -> Option<Ends> {
    Some(Ends { client: socket.peer_addr().ok()?, server: socket.local_addr().ok()? })
}
