//! The worker's settings. The key file is read with them, so a bad one fails the start or reload.

use std::{
    ops::RangeInclusive,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use weft::{PollMode, messaging::Keyring};
use weft_base::settings::{
    Input,
    parse::{self, KIB, TIB},
};
use weft_client::text_file;

const POLL_MODES: &[(&str, PollMode)] =
    &[("adaptive", PollMode::Adaptive), ("sleep", PollMode::Sleep), ("spin", PollMode::Spin)];

const KEEPALIVE: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_hours(1);

weft_base::settings! {
    pub(crate) struct Settings {
        /// How the worker thread waits: `sleep`, `spin`, or `adaptive`, which polls for 200 µs and
        /// then sleeps.
        "worker.poll" => worker_poll: PollMode = "adaptive", parse::one_of(POLL_MODES), OnRestart;
        /// The most open connections.
        /// Past it, a connect fails with `LIMIT_REACHED` and a request is rejected.
        "connections.max" => connections_max: usize = "65536", parse::integer(1..=16_777_216), OnRestart;
        /// What one connection may borrow for [unread messages](../connections.md#flow-control).
        "connections.receive_buffer" => connections_receive_buffer: u64 = "64MiB", parse::size(256 * KIB..=TIB), OnRestart;
        /// What all live connections together may borrow. Ended ones have twice as much again.
        "connections.receive_budget" => connections_receive_budget: u64 = "256MiB", parse::size(256 * KIB..=TIB), OnRestart;
        /// How long a peer may be [silent](../connections.md#keepalive), or `"off"`.
        "connections.keepalive" => connections_keepalive: Option<Duration> = "30s", parse::or_off(parse::duration(KEEPALIVE)), OnRestart;
        /// Allows connections with peers that have no key yet, while a running cluster gets its first
        /// [cluster key](../security.md#the-cluster-key).
        "connections.allow_keyless" => connections_allow_keyless: bool = "false", parse::boolean, OnReload;
        /// The total size of all [regions](../memory.md).
        "connections.region_memory" => connections_region_memory: u64 = "1GiB", parse::size(0..=TIB), OnRestart;
        /// The [cluster keys](../security.md#the-cluster-key), which guard connections too.
        "messaging.key_file" => messaging_key_file: Option<KeyFile> = "off", parse::or_off(read_keys), OnReload;
    }
}

/// Neither `Debug` nor parse errors print a secret.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct KeyFile {
    pub(crate) path: PathBuf,
    pub(crate) keys: Keyring,
    /// Whether the file is world-readable.
    pub(crate) is_public: bool,
}

fn read_keys(input: &Input) -> Result<KeyFile, String> {
    let path = parse::path(input).ok().filter(|_| !may_be_a_key(input));
    let path = path.ok_or("expected the path of a file that holds the keys")?;
    let blame = |problem: &dyn ToString| format!("{}: {}", path.display(), problem.to_string());
    let text = text_file::read(&path).map_err(|error| blame(&error))?;
    let keys = text.parse().map_err(|error| blame(&error))?;
    let is_public = path.metadata().is_ok_and(|file| file.permissions().mode() & 0o004 != 0);
    Ok(KeyFile { path, keys, is_public })
}

/// An error must not repeat a key that was pasted in place of its file's path. A key has 32 bytes or more.
fn may_be_a_key(input: &Input) -> bool {
    let Ok(text) = input.text() else { return true };
    let mut folders = Path::new(text).ancestors().filter(|it| it.file_name().is_some());
    text.len() >= 32 && !folders.any(Path::exists)
}

impl Settings {
    pub(crate) fn cluster_keys(&self) -> Keyring {
        self.messaging_key_file.value.as_ref().map(|file| file.keys.clone()).unwrap_or_default()
    }

    pub(crate) fn describe_keys(&self) -> String {
        match self.cluster_keys().ids().collect::<Vec<_>>().as_slice() {
            [] => "without a cluster key".into(),
            [only] => format!("with cluster key {only}"),
            [preferred, other, ..] => {
                format!("with cluster keys {preferred} (preferred) and {other}")
            }
        }
    }
}
