//! `top`: a live view of one node.
//!
//! `rates` turns samples into what is shown, and `draw` puts that on a screen. Neither does any I/O.

mod draw;
mod rates;

use std::{
    io::{self, IsTerminal},
    pin::pin,
    thread,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use ratatui::{
    Terminal,
    backend::TermionBackend,
    termion::{event::Key, input::TermRead, raw::IntoRawMode, screen::IntoAlternateScreen},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};
use weft_client::{Daemon, Error::Timeout, rpc::answer};
use weft_proto::v1::{self, ConnectionState};

use self::rates::{Sample, View};
use crate::{
    error::{Error, Result},
    output::Output,
    parse,
};

/// The newest live connections, which are one page. The busiest of them are shown.
const LIVE_CONNECTIONS: i32 = 1000;
const LIVE_JOBS: i32 = 1000;
const FAILED_CONNECTIONS: i32 = 3;
/// If a sample takes longer, the screen says that it is out of date.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(5);

/// Watch each port's rates and errors, the SA's queue, the jobs and the connections
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  weftctl top\n  weftctl -s gpu002 top --interval 5s")]
pub(crate) struct Top {
    /// The time between readings, from 100ms
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = parse::duration)]
    interval: Duration,
}

impl Top {
    pub(crate) async fn run(
        &self,
        daemon: impl Future<Output = weft_client::Result<Daemon>>,
        output: Output,
    ) -> Result<()> {
        if self.interval < Duration::from_millis(100) {
            return Err(Error::Usage("--interval must be at least 100ms".into()));
        } else if output == Output::Json || !io::stdout().is_terminal() {
            let advice = "a script can use `-o json status`, or the metrics";
            return Err(Error::Usage(format!("`top` draws on a terminal; {advice}")));
        }
        let daemon = daemon.await?;
        let view = View::new(sample(&daemon).await?);
        self.show(&daemon, view).await.map_err(Error::Output)
    }

    /// The terminal is put back as it was when the screen is dropped.
    async fn show(&self, daemon: &Daemon, mut view: View) -> io::Result<()> {
        let mut resizes = signal(SignalKind::window_change())?;
        let mut interrupts = signal(SignalKind::interrupt())?;
        let mut terminations = signal(SignalKind::terminate())?;
        let screen = io::stdout().into_raw_mode()?.into_alternate_screen()?;
        let (mut terminal, mut quits) = (Terminal::new(TermionBackend::new(screen))?, quits());
        let mut samples = pin!(stream::repeat(()).then(async |()| {
            tokio::time::sleep(self.interval).await;
            tokio::time::timeout(SAMPLE_TIMEOUT, sample(daemon))
                .await
                .unwrap_or(Err(Timeout(SAMPLE_TIMEOUT)))
        }));
        loop {
            terminal.draw(|frame| draw::screen(frame, &view))?;
            tokio::select! {
                Some(sample) = samples.next() => match sample {
                    Ok(sample) => view.update(sample),
                    Err(error) => view.problem = Some(error.to_string()),
                },
                Some(()) = quits.recv() => return Ok(()),
                _ = resizes.recv() => {}
                _ = interrupts.recv() => return Ok(()),
                _ = terminations.recv() => return Ok(()),
            }
        }
    }
}

/// The keys that end the view. The thread blocks in its read until the process exits.
fn quits() -> mpsc::Receiver<()> {
    let (sender, quits) = mpsc::channel(1);
    thread::spawn(move || {
        let mut keys = io::stdin().keys().map_while(io::Result::ok);
        keys.any(|key| matches!(key, Key::Char('q') | Key::Esc | Key::Ctrl('c')))
            .then(|| sender.blocking_send(()))
    });
    quits
}

async fn sample(daemon: &Daemon) -> weft_client::Result<Sample> {
    let list = async |states: &[ConnectionState], page_size| {
        let request = v1::ListConnectionsRequest {
            page_size,
            states: parse::codes(states),
            ..Default::default()
        };
        answer(daemon.connections().list_connections(request)).await.map(|page| page.connections)
    };
    let live =
        [ConnectionState::Connecting, ConnectionState::Established, ConnectionState::Closing];
    let jobs = v1::ListJobsRequest { page_size: LIVE_JOBS, ..Default::default() };
    let (node, sa, jobs, live, failed) = tokio::try_join!(
        async { answer(daemon.node().get_node(v1::GetNodeRequest {})).await },
        async { answer(daemon.sa().list_sa_ports(v1::ListSaPortsRequest {})).await },
        async { answer(daemon.jobs().list_jobs(jobs)).await },
        list(&live, LIVE_CONNECTIONS),
        list(&[ConnectionState::Failed], FAILED_CONNECTIONS),
    )?;
    let mut node = node.node.unwrap_or_default();
    // Ports that weftd cannot open still have counters, and other programs may be using them.
    node.ports.append(&mut node.unopened_ports);
    Ok(Sample { time: Instant::now(), node, sa_ports: sa.ports, jobs: jobs.jobs, live, failed })
}

#[cfg(test)]
mod tests;
