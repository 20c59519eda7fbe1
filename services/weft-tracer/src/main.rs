//! Kernel events in, a read-only stream out.

use std::{
    convert::Infallible,
    env,
    io::{self, ErrorKind, Write},
    path::PathBuf,
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use mio::{Events, Interest, Poll, Token, unix::SourceFd};
use nix::sys::signal::{SigSet, Signal};
use weft_proto::v1::TraceHook;
use weft_tracer::{kernel, probes::Probes, stream::Stream};

const DEFAULT_SOCKET: &str = "/run/weft-tracer/events.sock";
const MODULE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Only a record in an empty ring wakes the tracer. Letting them gather spares a busy job that cost.
const GATHERING_TIME: Duration = Duration::from_millis(10);
const RING: Token = Token(1);

const USAGE: &str = "\
Passes the kernel's RDMA set-up events to weftd

Usage: weft-tracer [--help] [--version]

It needs CAP_BPF and CAP_PERFMON, and on some kernels CAP_SYS_ADMIN.

Environment:
  WEFT_TRACER_SOCKET  Where weftd reads the events [default: /run/weft-tracer/events.sock]";

fn main() -> ExitCode {
    let Some(argument) = env::args_os().nth(1) else {
        let Err(error) = run();
        log(&format!("weft-tracer: {error}"));
        return ExitCode::FAILURE;
    };
    let text = match argument.to_str() {
        Some("--help" | "-h") => USAGE,
        Some("--version" | "-V") => concat!("weft-tracer ", env!("CARGO_PKG_VERSION")),
        _ => {
            log(&format!("weft-tracer: unexpected argument {argument:?}\n\n{USAGE}"));
            return ExitCode::from(2);
        }
    };
    writeln!(io::stdout(), "{text}").map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// A log that cannot be written is no reason to stop.
fn log(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

fn run() -> io::Result<Infallible> {
    let path = PathBuf::from(env::var_os("WEFT_TRACER_SOCKET").unwrap_or(DEFAULT_SOCKET.into()));
    let mut poll = Poll::new()?;
    let mut stream = Stream::bind(&path, poll.registry()).map_err(|error| {
        io::Error::other(format!("cannot listen on {}: {error}", path.display()))
    })?;
    // Capabilities belong to a thread, so this comes before there is a second.
    kernel::drop_privileges()?;
    exit_on_signal()?;

    let mut probes = Probes::start();
    if let Some(ring) = probes.descriptor() {
        poll.registry().register(&mut SourceFd(&ring), RING, Interest::READABLE)?;
    }
    let (mut events, mut hooks, mut next_check) =
        (Events::with_capacity(8), vec![], Instant::now());
    loop {
        if next_check <= Instant::now() {
            probes.follow_modules();
            let status = probes.status();
            log_changes(&hooks, &status.hooks);
            hooks.clone_from(&status.hooks);
            stream.set_status(status);
            next_check = Instant::now() + MODULE_CHECK_INTERVAL;
        }
        let has_more = probes.drain(|event| stream.push(event));
        stream.serve(poll.registry());
        let wait = if has_more { GATHERING_TIME } else { next_check - Instant::now() };
        match poll.poll(&mut events, Some(wait)) {
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
            _ if events.iter().any(|it| it.token() == RING) => thread::sleep(GATHERING_TIME),
            _ => {}
        }
    }
}

/// As a container's first process, the tracer would otherwise ignore these. There is nothing to clean up.
fn exit_on_signal() -> io::Result<()> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    thread::Builder::new().spawn(move || std::process::exit(signals.wait().is_err().into()))?;
    Ok(())
}

fn log_changes(old: &[TraceHook], new: &[TraceHook]) {
    for hook in new.iter().filter(|hook| !old.contains(hook)) {
        let state =
            hook.state().as_str_name().trim_start_matches("TRACE_HOOK_STATE_").to_lowercase();
        let separator = if hook.problem.is_empty() { "" } else { ": " };
        log(&format!("{} is {state}{separator}{}", hook.function, hook.problem));
    }
}
