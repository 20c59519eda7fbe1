//! Just enough HTTP to probe and scrape a daemon.

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};

use super::in_time;

/// The status and the body.
pub(crate) async fn get(address: &str, path: &str) -> (u16, String) {
    ask(TcpStream::connect(address).await.unwrap(), path, "").await.expect("no HTTP answer")
}

/// The same on any connection. Each of `headers` ends its line.
pub(crate) async fn ask(
    io: impl AsyncRead + AsyncWrite + Unpin,
    path: &str,
    headers: &str,
) -> Option<(u16, String)> {
    exchange(io, path, format!("GET {path} HTTP/1.0\r\n{headers}\r\n")).await
}

/// The status.
pub(crate) async fn post_json(address: &str, path: &str, body: &serde_json::Value) -> u16 {
    let (io, body) = (TcpStream::connect(address).await.unwrap(), body.to_string());
    let headers = format!("Content-Type: application/json\r\nContent-Length: {}\r\n", body.len());
    let request = format!("POST {path} HTTP/1.0\r\n{headers}\r\n{body}");
    exchange(io, path, request).await.expect("no HTTP answer").0
}

async fn exchange(
    mut io: impl AsyncRead + AsyncWrite + Unpin,
    path: &str,
    request: String,
) -> Option<(u16, String)> {
    io.write_all(request.as_bytes()).await.ok()?;
    let mut response = String::new();
    in_time(path, io.read_to_string(&mut response)).await.ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.into()))
}

/// One scrape, as text.
#[derive(Clone, Debug)]
pub(crate) struct Metrics(pub(crate) String);

impl Metrics {
    /// Each name with its labels, and its value.
    pub(crate) fn series(&self) -> impl Iterator<Item = (&str, f64)> {
        let lines = self.0.lines().filter(|line| !line.starts_with('#'));
        let pairs = lines.filter_map(|line| line.rsplit_once(' '));
        pairs.map(|(series, value)| (series, value.parse().unwrap()))
    }

    /// The sum of the series of `name` that have all of `labels`, or `None` if there are none.
    pub(crate) fn value(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let values = self.series().filter_map(|(series, value)| {
            let (found, rest) = series.split_once('{').unwrap_or((series, ""));
            let rest = format!(",{rest}");
            let has = |(label, value): &(&str, &str)| rest.contains(&format!(",{label}={value:?}"));
            (found == name && labels.iter().all(has)).then_some(value)
        });
        values.reduce(|sum, value| sum + value)
    }
}
