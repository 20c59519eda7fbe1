//! The read-only HTTP endpoints.

use std::net::SocketAddr;

use anyhow::Context;
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use tokio::net::TcpListener;

use crate::{health::Health, telemetry::Metrics};

/// Serves until the process exits, so that probes see it drain. Returns the bound address.
pub(crate) async fn serve(
    address: SocketAddr,
    health: Health,
    metrics: Metrics,
) -> anyhow::Result<SocketAddr> {
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot serve HTTP on {address} (see --http)"))?;
    let bound = listener.local_addr()?;
    let router = Router::new()
        .route("/metrics", get(scrape).with_state(metrics))
        .route("/healthz", get(alive).with_state(health.clone()))
        .route("/readyz", get(ready).with_state(health))
        .fallback((StatusCode::NOT_FOUND, "weftd serves /metrics, /healthz and /readyz\n"));
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(bound)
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
    verdict(health.alive().await)
}

async fn ready(State(health): State<Health>) -> Response {
    verdict(health.ready().await)
}

fn verdict(outcome: Result<(), String>) -> Response {
    match outcome {
        Ok(()) => "ok\n".into_response(),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")).into_response(),
    }
}
