//! The limits of docs/reference/limits.md, and what happens past them. The values are written out
//! here, so that a change to one fails a test.

mod bounds;
mod crowds;
mod stuck;

pub(crate) use stuck::hold;
use tempfile::TempDir;
use tokio::{net::UnixDatagram, sync::watch};

use crate::harness::{Builder, Daemon, in_time};

const MAX_REQUEST_BYTES: usize = 4 << 20;
/// For prlimit: a daemon dies if it takes more than 1 GiB.
const MEMORY_CAP: &str = "--data=1073741824";

fn capped() -> Builder {
    Daemon::builder().prefix(["prlimit", MEMORY_CAP])
}

/// Hears what a daemon tells systemd, whose watchdog it feeds ten times a second.
struct Watchdog {
    folder: TempDir,
    latest: watch::Receiver<String>,
}

impl Watchdog {
    fn new() -> Self {
        let (folder, (heard, latest)) = (TempDir::new().unwrap(), watch::channel(String::new()));
        let socket = UnixDatagram::bind(folder.path().join("notify")).unwrap();
        tokio::spawn(async move {
            let mut text = [0; 4096];
            while let Ok(length) = socket.recv(&mut text).await {
                heard.send_replace(String::from_utf8_lossy(&text[..length]).into());
            }
        });
        Self { folder, latest }
    }

    fn serve(&self, daemon: Builder) -> Builder {
        daemon
            .env("NOTIFY_SOCKET", self.folder.path().join("notify"))
            .env("WATCHDOG_USEC", "400000")
    }

    /// Waits for a new message that has `text`, and gives it.
    async fn next(&self, text: &str) -> String {
        let mut latest = self.latest.clone();
        latest.mark_unchanged();
        let wait = async {
            loop {
                latest.changed().await.unwrap();
                let message = latest.borrow_and_update().clone();
                if message.contains(text) {
                    return message;
                }
            }
        };
        in_time(text, wait).await
    }
}
