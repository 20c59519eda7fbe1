//! The read-only HTTP endpoints.

mod page;

use std::{io, net::SocketAddr, time::Duration};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
    serve::Listener,
};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::net::TcpListener;

pub(crate) use self::page::Page;
use crate::{health::Health, lobby::Lobby, serving, telemetry::Metrics};

/// How long a client may take to send its next request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CLIENTS: usize = 128;
/// For a request's headers, with room for a proxy's cookies.
const MAX_BUFFER_BYTES: usize = 64 << 10;

/// Serves until the process exits, so that probes see it drain. Returns the bound address.
pub(crate) fn serve(
    listener: TcpListener,
    health: Health,
    metrics: Metrics,
    page: Option<Page>,
) -> io::Result<SocketAddr> {
    let bound = listener.local_addr()?;
    let router = match page {
        Some(page) => Router::new().route("/", get(page::serve).with_state(page)),
        None => Router::new(),
    };
    let router = router
        .route("/metrics", get(scrape).with_state(metrics))
        .route("/healthz", get(alive).with_state(health.clone()))
        .route("/readyz", get(ready).with_state(health))
        .fallback((StatusCode::NOT_FOUND, "weftd serves /metrics, /healthz and /readyz\n"));
    tokio::spawn(accept(listener, router));
    Ok(bound)
}

/// `axum::serve` would let a silent client keep its descriptor for ever.
async fn accept(mut listener: TcpListener, router: Router) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .max_buf_size(MAX_BUFFER_BYTES);
    let lobby = Lobby::new(MAX_CLIENTS);
    loop {
        // This `accept` pauses and tries again after an error.
        let (client, _) = Listener::accept(&mut listener).await;
        let service = TowerToHyperService::new(router.clone());
        let served = http.serve_connection(TokioIo::new(client), service);
        tokio::spawn(serving::for_client(lobby.host(served)));
    }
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
