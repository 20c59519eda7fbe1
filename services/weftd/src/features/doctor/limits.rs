//! The process's limits on locked memory and on open files.

use nix::sys::resource::Resource;
use weft_base::findings::Report;
use weft_host::process::Status;

use super::findings::Kind;

const MIB: u64 = 1 << 20;
/// A device's completion queue, and the first buffers of one listener and of outgoing connections.
const CONNECTIONS_MEMORY: u64 = 4 * MIB;
/// A port's datagram buffers.
const MESSAGING_MEMORY: u64 = 3 * MIB;
/// Send buffers grow to 32 MiB for each listener on each device, and regions come on top.
const AMPLE_MEMORY: u64 = 1024 * MIB;

pub(super) fn check_locked_memory(report: &mut Report, has_messaging: bool) {
    let limit = weft_host::process::limit(Resource::RLIMIT_MEMLOCK);
    let messaging = if has_messaging { MESSAGING_MEMORY } else { 0 };
    let limit = limit.filter(|_| !Status::read().may_lock_any_memory());
    // Under `kubectl exec`, `weftd --check` lacks the capability that the pod's daemon is started with.
    if limit.is_some() && Status::of_first_instance().is_some_and(|it| it.may_lock_any_memory()) {
        return report.pass("locked memory", "no limit for this container's first weftd");
    }
    judge_locked_memory(report, limit, CONNECTIONS_MEMORY + messaging);
}

fn judge_locked_memory(report: &mut Report, limit: Option<u64>, needed: u64) {
    let gap = |allowed| format!("one port needs {needed} bytes, and the limit is {allowed} bytes");
    match limit {
        None => report.pass("locked memory", "no limit"),
        Some(allowed) if allowed < needed => report.find(Kind::MemlockTooLow, "", gap(allowed)),
        Some(allowed @ ..AMPLE_MEMORY) => {
            let message = format!("{}; more ports, listeners and load need more", gap(allowed));
            report.find(Kind::MemlockLimited, "", message);
        }
        Some(allowed) => report.pass("locked memory", format!("up to {} MiB", allowed / MIB)),
    }
}

pub(super) fn check_files(report: &mut Report, most: u64) {
    let Some(limit) = weft_host::process::limit(Resource::RLIMIT_NOFILE) else { return };
    let open = weft_host::process::open_files().unwrap_or(0);
    if open >= limit - limit / 20 {
        report.find(Kind::FilesExhausted, "", format!("{open} of {limit} files are open"));
    } else if limit < most {
        let message = format!(
            "{limit} files may be open, and connections.max allows {most} connections, each of \
             which takes one on sockets"
        );
        report.find(Kind::FilesLimited, "", message);
    } else {
        report.pass("open files", format!("{open} of {limit}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locked_memory_is_too_low_for_one_port_or_limited_or_ample() {
        let judge = |limit| {
            let mut report = Report::default();
            judge_locked_memory(&mut report, limit, 4 * MIB);
            report.summary().concat()
        };
        let limits = [4 * MIB - 1, 4 * MIB, 1024 * MIB - 1, 1024 * MIB];
        assert_eq!(
            limits.map(Some).map(judge),
            ["memlock.too_low", "memlock.limited", "memlock.limited", ""]
        );
        assert_eq!(judge(None), "");
    }
}
