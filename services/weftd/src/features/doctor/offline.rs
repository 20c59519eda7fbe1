//! `weftd --check`: the doctor without a daemon. It binds nothing and changes nothing, so it can run
//! beside one.

use std::time::Duration;

use tokio::{
    task::spawn_blocking,
    time::{Instant, timeout, timeout_at},
};
use weft::sa::{Config, Sa};
use weft_base::{process, text};
use weft_proto::v1::{DiagnoseResponse, Finding, Severity};

use super::{DEFAULT_TIMEOUT, Examiner, Setup, findings::Kind};
use crate::features::paths;

/// The SA's ports wait half a second for replies that are due.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) async fn run(setup: Setup, sa: Config) -> DiagnoseResponse {
    // As the daemon would.
    process::raise_file_limit();
    let deadline = Instant::now() + DEFAULT_TIMEOUT;
    // Before sysfs is read: ibsim's preload does not survive two threads that start it at once.
    let (engines, ()) =
        tokio::join!(start_sa(sa), setup.history.peek(&setup.state_dir, DEFAULT_TIMEOUT / 2));
    let sa_ports = engines.as_ref().map(Sa::ports).map_err(Clone::clone);
    let examiner = Examiner::new(setup);
    let folder = &examiner.setup.state_dir;
    let (mut report, stored) = tokio::join!(
        examiner.examine(sa_ports, deadline),
        timeout_at(deadline, paths::peek_sa_overrides(folder)),
    );
    match stored {
        Ok(Ok(overrides)) => report.add(&paths::check_overrides(&overrides)),
        Ok(Err(error)) => report.find(Kind::StateDatabase, folder.display(), format!("{error:#}")),
        Err(_) => report.find(Kind::Unfinished, "database", "it is locked, or does not answer"),
    }
    let _ = timeout(CLOSE_TIMEOUT, spawn_blocking(move || drop(engines))).await;
    report.finish()
}

async fn start_sa(config: Config) -> Result<Sa, String> {
    let started = timeout(DEFAULT_TIMEOUT / 2, spawn_blocking(|| Sa::start(config))).await;
    let started = started.ok().and_then(Result::ok).ok_or("its ports do not answer")?;
    started.map_err(|error| error.to_string())
}

/// As comments, so that the whole output stays a valid configuration file.
pub(crate) fn comments(diagnosis: &DiagnoseResponse) -> String {
    let passed = diagnosis.passed.iter().map(|it| format!("ok: {}: {}", it.subject, it.message));
    let found = diagnosis.findings.iter().flat_map(|it| {
        let severity = format!("{:?}", it.severity()).to_lowercase();
        [format!("{severity}: {}", describe(it)), format!("  fix: {}", it.fix)]
    });
    passed.chain(found).map(|line| format!("# {}\n", text::line(&line))).collect()
}

/// Fails with the errors, if there are any.
pub(crate) fn verdict(diagnosis: &DiagnoseResponse) -> Result<(), String> {
    let errors = diagnosis.findings.iter().filter(|it| it.severity() == Severity::Error);
    let errors: Vec<_> = errors.map(describe).collect();
    if errors.is_empty() { Ok(()) } else { Err(errors.join("; ")) }
}

fn describe(Finding { id, subject, message, .. }: &Finding) -> String {
    if subject.is_empty() {
        format!("{id}: {message}")
    } else {
        format!("{id}: {subject}: {message}")
    }
}
