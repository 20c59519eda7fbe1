//! Sets up a service's process: threads, descriptors, signals and its state folder.

use std::{
    fs::{DirBuilder, File, TryLockError},
    io::{self, Write},
    num::NonZero,
    os::unix::fs::DirBuilderExt,
    path::Path,
    thread,
};

use anyhow::{Context, bail};
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    signal::{SIGHUP, SigSet},
};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// These threads serve only the APIs, and the node's other cores belong to its jobs.
///
/// Limit (Threads and lookups): Threads that serve the APIs.
/// Past it: Work waits.
const MAX_API_THREADS: usize = 4;
/// These threads exit when idle.
///
/// Limit (Threads and lookups): Threads for lookups and files.
/// Past it: Work waits.
const MAX_BLOCKING_THREADS: usize = 32;

/// Runs the daemon on a runtime of its own.
pub fn block_on(daemon: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.min(MAX_API_THREADS))
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .thread_name("weftd-api")
        .enable_all()
        .build()
        .context("cannot start threads")?;
    let outcome = runtime.block_on(daemon);
    // Dropping the runtime would wait for a hung name lookup.
    runtime.shutdown_background();
    outcome
}

/// Each connection on sockets takes a descriptor, and the usual soft limit is 1024.
pub fn raise_file_limit() {
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(error) = raised {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}

/// The most descriptors that one kind of client may use: a quarter of the limit.
pub fn share_of_files() -> usize {
    weft_host::process::limit(Resource::RLIMIT_NOFILE)
        .and_then(|all| (all / 4).try_into().ok())
        .unwrap_or(usize::MAX)
}

/// Keeps a SIGHUP pending until [`catch_hangups`], so that it cannot kill a daemon that is starting.
/// Threads inherit the signal mask, so call this before starting any.
pub fn defer_hangups() {
    // This fails only for a bad argument.
    let _ = SigSet::from(SIGHUP).thread_block();
}

/// Catches every SIGHUP, including a pending one. The calling thread receives them, so it must not exit.
pub fn catch_hangups() -> io::Result<Signal> {
    let hangups = signal(SignalKind::hangup())?;
    SigSet::from(SIGHUP).thread_unblock()?;
    Ok(hangups)
}

/// The signals that stop the daemon.
pub struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    /// Waits for the next signal, and returns its name.
    pub async fn next(&mut self) -> &'static str {
        tokio::select! {
            _ = self.terminate.recv() => "SIGTERM",
            _ = self.interrupt.recv() => "SIGINT",
        }
    }
}

/// Creates `folder` and its parents, for this user alone. One that exists keeps its mode.
pub fn create_private_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Keeps other daemons out of the state folder until the result is dropped or the process dies.
pub fn lock_state_folder(folder: &Path) -> anyhow::Result<File> {
    let unusable = || format!("cannot use the state folder {} (see --state-dir)", folder.display());
    create_private_folder(folder).with_context(unusable)?;
    let mut file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(folder.join("weftd.lock"))
        .with_context(unusable)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::Error(error)) => return Err(error).with_context(unusable),
        Err(TryLockError::WouldBlock) => {
            let pid = io::read_to_string(&file).ok().and_then(|pid| pid.trim().parse::<u32>().ok());
            bail!(
                "another {}{} is using the state folder {}; stop it, or give this one its own \
                 --state-dir",
                crate::program(),
                pid.map(|pid| format!(" (pid {pid})")).unwrap_or_default(),
                folder.display(),
            );
        }
    }
    // The pid only improves that message, and a full disk must not keep weftd from starting.
    let pid = format!("{}\n", std::process::id());
    let _ = file.write_all(pid.as_bytes()).and_then(|()| file.set_len(pid.len() as u64));
    Ok(file)
}
