//! When to read a counter again after it has failed.
//!
//! On a restricted function every read fails, and puts a firmware error in the kernel's log. So
//! a source that has never worked is tried once, each time that its port appears or becomes active.

use std::{
    collections::BTreeMap,
    io,
    time::{Duration, Instant},
};

use nix::libc;

const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// What one port's sources have done so far. A source is a file or a netlink request.
#[derive(Default)]
pub(super) struct Retries {
    sources: BTreeMap<String, State>,
}

#[derive(Clone, Copy)]
enum State {
    Works,
    /// It worked before. Each wait is as long as it has been failing.
    Failing {
        since: Instant,
        retry_at: Instant,
    },
    /// It has never worked.
    Refused,
}

impl Retries {
    /// Calls `read`, unless the source has to wait.
    pub(super) fn attempt<T>(
        &mut self,
        source: &str,
        now: Instant,
        read: impl FnOnce() -> io::Result<T>,
    ) -> Option<T> {
        let before = self.sources.get(source).copied();
        match before {
            Some(State::Failing { retry_at, .. }) if now < retry_at => return None,
            Some(State::Refused) => return None,
            _ => {}
        }
        let result = read();
        let state = match (&result, before) {
            (Ok(_), _) => State::Works,
            (Err(error), _) if is_local(error) => return None,
            (Err(_), Some(State::Works)) => State::Failing { since: now, retry_at: now },
            (Err(_), Some(State::Failing { since, .. })) => {
                State::Failing { since, retry_at: now + (now - since).min(LONGEST_WAIT) }
            }
            (Err(_), None | Some(State::Refused)) => State::Refused,
        };
        self.sources.insert(source.into(), state);
        result.ok()
    }

    pub(super) fn has_worked(&self, source: &str) -> bool {
        matches!(self.sources.get(source), Some(State::Works | State::Failing { .. }))
    }

    /// Has every source tried at its next attempt.
    pub(super) fn forget_failures(&mut self, now: Instant) {
        self.sources.retain(|_, state| {
            if let State::Failing { retry_at, .. } = state {
                *retry_at = now;
            }
            !matches!(state, State::Refused)
        });
    }
}

/// The process was short of something or was interrupted, which says nothing about the device.
fn is_local(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS | libc::EINTR)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: u64 = 3600;

    /// Reads `a`, `b` and `c` every 15 s for `seconds`. Gives the times at which each was tried.
    fn tries(seconds: u64, error: impl Fn(&str, u64) -> Option<i32>) -> [Vec<u64>; 3] {
        let (start, mut retries) = (Instant::now(), Retries::default());
        let mut tries: [Vec<u64>; 3] = Default::default();
        for second in (0..=seconds).step_by(15) {
            let now = start + Duration::from_secs(second);
            for (source, tries) in ["a", "b", "c"].into_iter().zip(&mut tries) {
                retries.attempt(source, now, || {
                    tries.push(second);
                    error(source, second).map(io::Error::from_raw_os_error).map_or(Ok(()), Err)
                });
            }
        }
        tries
    }

    #[test]
    fn a_source_that_never_worked_is_tried_once() {
        assert_eq!(tries(48 * HOUR, |_, _| Some(libc::EINVAL)), [[0]; 3]);
    }

    #[test]
    fn a_source_that_worked_waits_as_long_as_it_has_failed_and_at_most_an_hour() {
        let [brief, lasting, _] = tries(5 * HOUR, |source, second| {
            (second >= 15 && (second < 100 || source == "b")).then_some(libc::EINVAL)
        });
        assert_eq!(brief[..8], [0, 15, 30, 45, 75, 135, 150, 165]);
        assert_eq!(lasting.windows(2).map(|pair| pair[1] - pair[0]).max(), Some(HOUR));
    }

    #[test]
    fn a_lack_of_descriptors_is_not_held_against_a_source() {
        assert_eq!(tries(30, |_, _| Some(libc::EMFILE)), [[0, 15, 30]; 3]);
    }
}
