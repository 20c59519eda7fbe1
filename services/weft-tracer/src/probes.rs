//! Keeps each hook attached while its module is loaded.
//!
//! The hooks are kprobes, which hold no reference to a module. Tracepoints and fentry programs
//! would keep their modules from being unloaded, and probes made in tracefs would outlive the
//! process.

use std::{
    cell::LazyCell,
    fs,
    io::{self, ErrorKind},
    os::{
        fd::{AsRawFd, OwnedFd, RawFd},
        unix::fs::MetadataExt,
    },
};

use weft_proto::v1::{TraceEvent, TraceHook, TraceHookState, TracerStatus};

use crate::{
    btf::Btf,
    decode::Decoder,
    hooks::{HOOKS, Hook, When},
    kernel::{self, Counter, Kprobe, Ring},
    program::{self, Maps},
};

/// Limit (The tracer): Size of the kernel's buffer, in which an event takes about 1.5 KiB.
/// Past it: Further events are dropped, and counted.
const RING_LEN: usize = 4 << 20;
/// Limit (The tracer): Traced calls in progress.
/// Past it: Calls are missed. The kernel has its own limit for each function, of at least one call
/// per CPU. A call that the kernel misses is counted at its thread's next call.
const MAX_CALLS_IN_PROGRESS: u32 = 4096;

pub struct Probes {
    /// Or why nothing can be traced.
    shared: Result<Shared, String>,
    /// One for each of [`HOOKS`].
    probes: Vec<Probe>,
    decoder: Decoder,
}

/// What all programs use.
struct Shared {
    ring: Ring,
    calls: OwnedFd,
    dropped: Counter,
}

#[derive(Default)]
struct Probe {
    /// Its module's state when this was made.
    module: Module,
    state: TraceHookState,
    problem: String,
    _kprobes: Vec<Kprobe>,
}

impl Probe {
    fn new(state: TraceHookState, problem: String) -> Self {
        Self { state, problem, ..Self::default() }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Module {
    #[default]
    Unknown,
    /// Or built into the kernel.
    Absent,
    /// It is being loaded or unloaded.
    Changing,
    /// With a number that differs each time that it is loaded.
    Live(u64),
}

impl Module {
    fn read(name: &str) -> Self {
        let file = format!("/sys/module/{name}/initstate");
        match fs::metadata(&file) {
            Err(_) => Self::Absent,
            Ok(it) if fs::read(&file).is_ok_and(|state| state == b"live\n") => Self::Live(it.ino()),
            Ok(_) => Self::Changing,
        }
    }
}

fn explain(action: &str, error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::PermissionDenied => format!(
            "it may not {action}: it needs the host's CAP_BPF and CAP_PERFMON, and on some kernels \
             CAP_SYS_ADMIN"
        ),
        ErrorKind::Unsupported => format!("this kernel cannot {action}"),
        _ => format!("the kernel refused to {action}: {error}"),
    }
}

impl Probes {
    /// Attaches what it can. What it cannot is in the status.
    pub fn start() -> Self {
        let shared = || {
            let (key, value) = (program::CALL_KEY_LEN, program::CALL_LEN);
            let calls = kernel::create_lru_map(key, value, MAX_CALLS_IN_PROGRESS)?;
            Ok(Shared { ring: Ring::new(RING_LEN)?, calls, dropped: Counter::new()? })
        };
        let mut probes = Self {
            shared: match program::REGISTERS {
                Some(_) => shared().map_err(|error| explain("use eBPF", &error)),
                None => Err("it runs only on x86-64 and arm64".into()),
            },
            probes: HOOKS.iter().map(|_| Probe::default()).collect(),
            decoder: Decoder::new(kernel::page_size() as u64),
        };
        probes.follow_modules();
        probes
    }

    /// Attaches the hooks of each module that has been loaded, or loaded again, since the last call.
    pub fn follow_modules(&mut self) {
        let file = LazyCell::new(|| fs::read("/sys/kernel/btf/vmlinux").unwrap_or_default());
        let types = LazyCell::new(|| Btf::parse(&file, None));
        for ((index, hook), probe) in (0..).zip(HOOKS).zip(&mut self.probes) {
            let module = Module::read(hook.module);
            if probe.module == module {
                continue;
            }
            // First remove the old probes, which the kernel has disabled for good.
            *probe = Probe::default();
            let attached = (self.shared.as_ref().map_err(String::clone))
                .and_then(|shared| shared.attach(hook, index, || types.as_ref()));
            let missing = |problem| Probe::new(TraceHookState::Missing, problem);
            *probe = Probe { module, ..attached.unwrap_or_else(missing) };
        }
    }

    /// Becomes readable when there are events.
    pub fn descriptor(&self) -> Option<RawFd> {
        Some(self.shared.as_ref().ok()?.ring.descriptor())
    }

    /// Takes the events that are there now. Gives whether more have come meanwhile.
    pub fn drain(&mut self, mut take: impl FnMut(TraceEvent)) -> bool {
        let (Ok(shared), boot) = (&mut self.shared, kernel::boot_time()) else { return false };
        shared
            .ring
            .drain(|record| self.decoder.decode(record, boot).into_iter().for_each(&mut take))
    }

    pub fn status(&self) -> TracerStatus {
        let hooks = HOOKS.iter().zip(&self.probes);
        let hooks =
            hooks.filter(|(hook, probe)| !hook.optional || probe.state != TraceHookState::Waiting);
        let hooks = hooks.map(|(hook, probe)| TraceHook {
            function: hook.function.into(),
            purpose: hook.purpose.into(),
            state: probe.state.into(),
            problem: probe.problem.clone(),
        });
        let dropped = self.shared.as_ref().ok().and_then(|shared| shared.dropped.get().ok());
        TracerStatus { hooks: hooks.collect(), dropped_event_count: dropped.unwrap_or(0) }
    }
}

impl Shared {
    fn attach<'a>(
        &self,
        hook: &Hook,
        index: i32,
        kernel_types: impl FnOnce() -> Option<&'a Btf<'a>>,
    ) -> Result<Probe, String> {
        let Hook { function, module, .. } = *hook;
        let at_return = matches!(hook.when, When::Returned | When::Failed);
        let opened = Kprobe::open(function, at_return);
        // Asked afterwards, so that a module that has just appeared is not taken to be built in.
        let state = Module::read(module);
        let is_module = state != Module::Absent;
        let waiting = Ok(Probe::new(TraceHookState::Waiting, format!("{module} is not loaded")));
        let reporter = match opened {
            _ if state == Module::Changing => return waiting,
            Ok(kprobe) => kprobe,
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(explain("make kprobes", &error));
            }
            Err(_) if is_module && !hook.optional => {
                return Err(format!("{module} has no function {function}"));
            }
            Err(_) => return waiting,
        };

        let kernel =
            kernel_types().ok_or("the kernel has no usable BTF (CONFIG_DEBUG_INFO_BTF)")?;
        let file = fs::read(format!("/sys/kernel/btf/{module}")).unwrap_or_default();
        let own = Btf::parse(&file, Some(kernel));
        let types = if is_module { own.as_ref() } else { Some(kernel) };
        let plan = hook.plan(kernel, types);

        let maps = Maps {
            records: self.ring.descriptor(),
            calls: self.calls.as_raw_fd(),
            dropped: self.dropped.descriptor(),
        };
        let refused = |error| explain("load its programs", &error);
        reporter.run(&program::report(hook, index, &plan, &maps)).map_err(refused)?;
        let mut kprobes = vec![reporter];
        if at_return {
            let keeper =
                Kprobe::open(function, false).map_err(|it| explain("make kprobes", &it))?;
            keeper.run(&program::keep_arguments(index, &maps)).map_err(refused)?;
            kprobes.push(keeper);
        }
        let (state, problem) = match (plan.unread.first(), types) {
            (None, _) => (TraceHookState::Attached, String::new()),
            (Some(_), None) => (TraceHookState::Partial, format!("{module} has no BTF")),
            (Some((_, path)), _) => (TraceHookState::Partial, format!("the kernel has no {path}")),
        };
        Ok(Probe { _kprobes: kprobes, ..Probe::new(state, problem) })
    }
}
