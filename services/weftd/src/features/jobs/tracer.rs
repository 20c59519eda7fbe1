//! Reads weft-tracer's stream, whichever of the two programs starts first.

use std::{
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    time::Duration,
};

use prost::Message;
use tokio::{
    io::{AsyncReadExt, BufReader},
    net::UnixStream,
    sync::{mpsc, watch},
};
use weft_base::findings::Report;
use weft_host::sysfs::Sysfs;
use weft_proto::v1::{TraceEvent, TraceFrame, TraceHookState, TracerStatus, trace_frame::Content};

/// Limit (The tracer): Events that weftd has read and not yet handled.
/// Past it: weftd stops reading, and events wait in the tracer.
const QUEUED_EVENTS: usize = 1024;
const MAX_FRAME: u32 = 64 << 10;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The tracer's last status, or why there is none.
type State = Result<TracerStatus, String>;

#[derive(Clone)]
pub(super) struct Tracer(watch::Receiver<State>);

/// Reads until the receiver is dropped.
pub(super) fn start(socket: PathBuf) -> (Tracer, mpsc::Receiver<TraceEvent>) {
    let (events, received) = mpsc::channel(QUEUED_EVENTS);
    let (state, watched) = watch::channel(Err("weft-tracer has not answered yet".into()));
    tokio::spawn(async move {
        let follow = async {
            loop {
                let Err(error) = read(&socket, &events, &state).await;
                let problem = match error.kind() {
                    ErrorKind::NotFound
                    | ErrorKind::ConnectionRefused
                    | ErrorKind::UnexpectedEof => "weft-tracer is not running".into(),
                    _ => format!("weft-tracer's {} cannot be read ({error})", socket.display()),
                };
                if state.send_replace(Err(problem.clone())).is_ok() {
                    tracing::warn!("{problem}");
                }
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        };
        tokio::select! {
            () = follow => {}
            () = events.closed() => {}
        }
    });
    (Tracer(watched), received)
}

async fn read(
    socket: &Path,
    events: &mpsc::Sender<TraceEvent>,
    state: &watch::Sender<State>,
) -> io::Result<std::convert::Infallible> {
    let mut stream = BufReader::new(UnixStream::connect(socket).await?);
    let mut frame = Vec::new();
    loop {
        let length = stream.read_u32().await?;
        if length > MAX_FRAME {
            return Err(io::Error::other(format!("a message claims to have {length} bytes")));
        }
        frame.resize(length as usize, 0);
        stream.read_exact(&mut frame).await?;
        match TraceFrame::decode(&frame[..]).map_err(io::Error::other)?.content {
            Some(Content::Status(status)) => drop(state.send_replace(Ok(status))),
            Some(Content::Event(event)) => events.send(event).await.map_err(io::Error::other)?,
            None => {}
        }
    }
}

/// For the doctor. A gap is only a note, since a node without the tracer is still fit for jobs.
pub(super) async fn check((tracer, sysfs): (Tracer, Sysfs)) -> Report {
    let mut report = Report::default();
    if sysfs.devices().is_ok_and(|devices| !devices.is_empty()) {
        let gaps = tracer.gaps();
        if gaps.is_empty() {
            report.pass("tracer", "weft-tracer is connected, and has missed nothing");
        }
        gaps.iter().for_each(|gap| report.skip("tracer", gap));
    }
    report
}

impl Tracer {
    /// `None` while no tracer is connected.
    pub(super) fn status(&self) -> Option<TracerStatus> {
        self.0.borrow().clone().ok()
    }

    /// What is not seen, and why. Empty if nothing is missing.
    pub(super) fn gaps(&self) -> Vec<String> {
        let status = match &*self.0.borrow() {
            Ok(status) => status.clone(),
            Err(problem) => {
                return vec![format!(
                    "{problem}, so failed set-up calls, short jobs and the peers of queue pairs \
                     made without rdma_cm are not seen"
                )];
            }
        };
        // Hooks often fail for one reason, which is then said once.
        let mut causes: Vec<((&str, &str), Vec<&str>)> = Vec::new();
        for hook in &status.hooks {
            let verb = match hook.state() {
                TraceHookState::Missing => "cannot see",
                TraceHookState::Partial => "sees only part of",
                _ => continue,
            };
            let cause = (verb, hook.problem.as_str());
            match causes.iter_mut().find(|(known, _)| *known == cause) {
                Some((_, purposes)) if purposes.contains(&hook.purpose.as_str()) => {}
                Some((_, purposes)) => purposes.push(&hook.purpose),
                None => causes.push((cause, vec![&hook.purpose])),
            }
        }
        let hooks = causes.iter().map(|((verb, problem), purposes)| {
            format!("weft-tracer {verb} {}: {problem}", purposes.join(", "))
        });
        let dropped = status.dropped_event_count;
        let lost = (dropped > 0)
            .then(|| format!("weft-tracer has dropped {dropped} events since it started"));
        hooks.chain(lost).collect()
    }
}

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncWriteExt, net::UnixListener};
    use weft_proto::v1::TraceHook;

    use super::*;

    async fn send(stream: &mut UnixStream, content: Content) {
        let frame = TraceFrame { content: Some(content) }.encode_to_vec();
        stream.write_u32(frame.len() as u32).await.unwrap();
        stream.write_all(&frame).await.unwrap();
    }

    async fn wait_for_gap(tracer: &mut Tracer, text: &str) {
        while !tracer.gaps().concat().contains(text) {
            let change = tokio::time::timeout(Duration::from_secs(60), tracer.0.changed());
            change.await.expect(text).unwrap();
        }
    }

    #[tokio::test]
    async fn a_tracer_that_starts_late_or_sends_nonsense_is_found_again() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("events.sock");
        let (mut tracer, mut events) = start(socket.clone());
        wait_for_gap(&mut tracer, "is not running").await;

        let listener = UnixListener::bind(&socket).unwrap();
        let mut stream = listener.accept().await.unwrap().0;
        stream.write_u32(u32::MAX).await.unwrap();
        wait_for_gap(&mut tracer, "claims to have 4294967295 bytes").await;
        assert_eq!(tracer.status(), None);

        let mut stream = listener.accept().await.unwrap().0;
        let event = TraceEvent { device: "rxe0".into(), ..TraceEvent::default() };
        send(&mut stream, Content::Status(TracerStatus::default())).await;
        send(&mut stream, Content::Event(event.clone())).await;
        assert_eq!(events.recv().await, Some(event));
        assert_eq!(tracer.gaps(), [""; 0]);
    }

    #[test]
    fn each_cause_of_a_gap_is_said_once() {
        let hook = |purpose: &str, state: TraceHookState| TraceHook {
            purpose: purpose.into(),
            state: state.into(),
            problem: "no BTF".into(),
            ..TraceHook::default()
        };
        let hooks = vec![
            hook("calls", TraceHookState::Missing),
            hook("calls", TraceHookState::Missing),
            hook("errors", TraceHookState::Missing),
            hook("events", TraceHookState::Waiting),
        ];
        let tracer = Tracer(watch::channel(Ok(TracerStatus { hooks, dropped_event_count: 3 })).1);
        let expected = [
            "weft-tracer cannot see calls, errors: no BTF",
            "weft-tracer has dropped 3 events since it started",
        ];
        assert_eq!(tracer.gaps(), expected);
    }
}
