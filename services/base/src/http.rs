//! The read-only HTTP endpoints. The page needs `view`; metrics and health checks are open to all.

use std::{io, net::SocketAddr, time::Duration};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
    serve::Listener,
};
use hyper::{Request, body::Incoming, server::conn::http1};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tower::ServiceExt;

use crate::{
    access::HttpClient,
    connection_limit::ConnectionLimit,
    health::Health,
    page::{self, Page},
    serving,
    telemetry::Metrics,
};

/// Limit (HTTP): Time to send the next request.
/// Past it: The connection is closed.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// Limit (HTTP): Clients (or a quarter of the open-file limit, if lower).
/// Past it: The oldest is closed.
const MAX_CLIENTS: usize = 128;
/// Limits a request's headers, with room for a proxy's cookies.
///
/// Limit (HTTP): Size of a request.
/// Past it: The connection is closed.
const MAX_BUFFER_BYTES: usize = 64 << 10;
/// The first byte of a TLS handshake, with which no HTTP request begins.
const TLS_HANDSHAKE: u8 = 0x16;

/// Serves until the process exits, so that probes see it drain. Returns the bound address.
pub fn serve(
    listener: TcpListener,
    health: Health,
    metrics: Metrics,
    page: Option<Page>,
) -> io::Result<SocketAddr> {
    let bound = listener.local_addr()?;
    let router = match page.clone() {
        Some(page) => Router::new().route("/", get(page::serve).with_state((page, health.clone()))),
        None => Router::new(),
    };
    let router = router
        .route("/metrics", get(scrape).with_state(metrics))
        .route("/healthz", get(alive).with_state(health.clone()))
        .route("/readyz", get(ready).with_state(health))
        .fallback((StatusCode::NOT_FOUND, "weftd serves /metrics, /healthz and /readyz\n"));
    tokio::spawn(accept(listener, router, page));
    Ok(bound)
}

/// `axum::serve` would let a silent client keep its descriptor for ever.
async fn accept(mut listener: TcpListener, router: Router, page: Option<Page>) {
    let limit = ConnectionLimit::new(MAX_CLIENTS);
    loop {
        // This `accept` pauses and tries again after an error.
        let (socket, _) = Listener::accept(&mut listener).await;
        let served = serve_socket(socket, router.clone(), page.clone());
        tokio::spawn(serving::for_client(limit.run(served)));
    }
}

/// One port serves both TLS, for the page, and plain HTTP, for scrapes and probes.
async fn serve_socket(socket: TcpStream, router: Router, page: Option<Page>) -> Option<()> {
    let mut first = [0];
    timeout(REQUEST_TIMEOUT, socket.peek(&mut first)).await.ok()?.ok()?;
    if first == [TLS_HANDSHAKE] {
        let (secured, client) = page?.access()?.secure_http(socket).await?;
        serve_requests(secured, client, router).await
    } else {
        let client = HttpClient::plain(&socket)?;
        serve_requests(socket, client, router).await
    }
}

async fn serve_requests(
    io: impl AsyncRead + AsyncWrite + Unpin,
    client: HttpClient,
    router: Router,
) -> Option<()> {
    let service = router.map_request(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(client.clone());
        request
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .max_buf_size(MAX_BUFFER_BYTES);
    http.serve_connection(TokioIo::new(io), TowerToHyperService::new(service)).await.ok()
}

async fn scrape(State(metrics): State<Metrics>) -> Response {
    match metrics.scrape().await {
        Ok(text) => {
            ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response()
        }
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")).into_response(),
    }
}

async fn alive(State(health): State<Health>) -> Response {
    verdict(health.alive().await.map(|()| health.warnings()))
}

async fn ready(State(health): State<Health>) -> Response {
    verdict(health.ready().await.map(|()| health.warnings()))
}

fn verdict(outcome: Result<Vec<String>, String>) -> Response {
    match outcome {
        Ok(warnings) => {
            let lines = warnings.iter().map(|warning| format!("warning: {warning}\n"));
            format!("ok\n{}", String::from_iter(lines)).into_response()
        }
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")).into_response(),
    }
}
