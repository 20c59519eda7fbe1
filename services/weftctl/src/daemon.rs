//! The clients of one daemon, and what all calls have in common: deadlines, pages and request ids.

use std::{num::NonZeroUsize, time::Duration};

use tonic::{Response, Status, transport::Channel};
use weft_proto::v1::{
    bench_service_client::BenchServiceClient, connection_service_client::ConnectionServiceClient,
    listener_service_client::ListenerServiceClient,
    messaging_service_client::MessagingServiceClient, node_service_client::NodeServiceClient,
    probe_service_client::ProbeServiceClient, sa_service_client::SaServiceClient,
    transfer_service_client::TransferServiceClient,
};

use crate::{
    error::{Error, Result},
    server::Server,
    tls::Tls,
};

/// How long the daemon may take beyond any wait that it was asked for. A write to a busy disk can
/// take seconds.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_PAGE_SIZE: usize = 1000;
/// A page of long allow-lists, rails or grants is over gRPC's usual 4 MiB.
const MAX_PAGE_BYTES: usize = 64 << 20;

pub(crate) struct Daemon(Channel);

impl Daemon {
    /// Connects to `server`, or to this machine's daemon.
    pub(crate) async fn connect(server: Option<Server>, tls: Option<&Tls>) -> Result<Self> {
        match server {
            Some(server) => server.open(tls).await.map(Self),
            None => Server::discover().await.map(Self),
        }
    }

    pub(crate) fn node(&self) -> NodeServiceClient<Channel> {
        NodeServiceClient::new(self.0.clone())
    }

    pub(crate) fn listeners(&self) -> ListenerServiceClient<Channel> {
        ListenerServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_PAGE_BYTES)
    }

    pub(crate) fn connections(&self) -> ConnectionServiceClient<Channel> {
        ConnectionServiceClient::new(self.0.clone())
    }

    pub(crate) fn transfers(&self) -> TransferServiceClient<Channel> {
        TransferServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_PAGE_BYTES)
    }

    pub(crate) fn benchmarks(&self) -> BenchServiceClient<Channel> {
        BenchServiceClient::new(self.0.clone())
    }

    pub(crate) fn messaging(&self) -> MessagingServiceClient<Channel> {
        MessagingServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_PAGE_BYTES)
    }

    pub(crate) fn probes(&self) -> ProbeServiceClient<Channel> {
        ProbeServiceClient::new(self.0.clone())
    }

    pub(crate) fn sa(&self) -> SaServiceClient<Channel> {
        SaServiceClient::new(self.0.clone())
    }
}

/// The answer to a call that the daemon has no reason to hold.
pub(crate) async fn answer<T>(
    call: impl Future<Output = std::result::Result<Response<T>, Status>>,
) -> Result<T> {
    after(Duration::ZERO, call).await.map(Response::into_inner)
}

/// The result of something that the daemon may rightly hold for `wait`.
pub(crate) async fn after<T>(
    wait: Duration,
    call: impl Future<Output = std::result::Result<T, Status>>,
) -> Result<T> {
    let deadline = wait.saturating_add(PATIENCE);
    Ok(tokio::time::timeout(deadline, call).await.or(Err(Error::Silent(deadline)))??)
}

/// Follows a list to its end or to `limit`, and gives its items and the token to go on from.
///
/// `fetch` takes a page's size and token, and gives its items and the next token.
pub(crate) async fn pages<T>(
    limit: Option<NonZeroUsize>,
    fetch: impl AsyncFn(i32, String) -> Result<(Vec<T>, String)>,
) -> Result<(Vec<T>, String)> {
    let limit = limit.map_or(usize::MAX, NonZeroUsize::get);
    let (mut items, mut token) = (Vec::new(), String::new());
    loop {
        let (page, next) = fetch((limit - items.len()).min(MAX_PAGE_SIZE) as i32, token).await?;
        items.extend(page);
        if next.is_empty() || items.len() >= limit {
            return Ok((items, next));
        }
        token = next;
    }
}

/// A value that makes a create safe for a proxy to retry.
pub(crate) fn request_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn numbers(limit: usize) -> (Vec<i32>, String) {
        let fetch = async |size: i32, token: String| {
            assert!((1..=1000).contains(&size));
            let start = token.parse().unwrap_or(0);
            let end = (start + size).min(2500);
            Ok(((start..end).collect(), if end < 2500 { end.to_string() } else { String::new() }))
        };
        pages(NonZeroUsize::new(limit), fetch).await.unwrap()
    }

    #[tokio::test]
    async fn pages_are_merged_up_to_the_limit() {
        assert_eq!(numbers(0).await, ((0..2500).collect(), String::new()));
        assert_eq!(numbers(9000).await, ((0..2500).collect(), String::new()));
        assert_eq!(numbers(1001).await, ((0..1001).collect(), "1001".to_owned()));
    }
}
