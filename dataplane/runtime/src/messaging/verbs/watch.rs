//! Follows the ports on a thread of its own, since reading one can wait for firmware or for the
//! kernel's network lock.

use std::{
    io,
    os::fd::AsRawFd,
    sync::{Arc, Mutex, PoisonError, Weak},
    thread,
    time::{Duration, Instant},
};

use mio::{Events, Interest, Poll, Token, Waker, unix::SourceFd};

use super::{
    scan::{PortScan, PortScanner},
    waker::FdWaker,
};
use crate::{Helper, helpers::Pulse};

/// A device's removal may raise no event, and waits for this process to let go.
const LIST_INTERVAL: Duration = Duration::from_secs(1);
/// Catches other changes that raise no event, such as a new MTU.
const SCAN_INTERVAL: Duration = Duration::from_secs(10);
/// The shortest time between scans, however many events come.
const MIN_INTERVAL: Duration = Duration::from_millis(250);

const RESCAN: Token = Token(0);
const DEVICE: Token = Token(1);

type Latest = Mutex<Option<PortScan>>;

/// The thread ends within a second of this being dropped.
pub(super) struct Watch {
    latest: Arc<Latest>,
    rescan: Waker,
}

impl Watch {
    /// `waker` is woken after each scan that finds a change.
    pub(super) fn start(scanner: PortScanner, waker: Arc<FdWaker>) -> io::Result<Self> {
        let poll = Poll::new()?;
        let watch = Self { latest: Arc::default(), rescan: Waker::new(poll.registry(), RESCAN)? };
        let latest = Arc::downgrade(&watch.latest);
        let pulse = Pulse::new(Helper::Rails);
        pulse.beat();
        let run = move || follow(poll, scanner, &latest, &waker, &pulse);
        thread::Builder::new().name("weft-rails".into()).spawn(run)?;
        Ok(watch)
    }

    pub(super) fn take_scan(&self) -> Option<PortScan> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    /// Asks for a scan soon.
    pub(super) fn rescan(&self) {
        let _ = self.rescan.wake();
    }
}

fn follow(
    mut poll: Poll,
    mut scanner: PortScanner,
    latest: &Weak<Latest>,
    waker: &FdWaker,
    pulse: &Pulse,
) {
    let (mut events, mut scanned) = (Events::with_capacity(64), Instant::now());
    let mut has_new_devices = true;
    while latest.strong_count() > 0 {
        pulse.beat();
        if std::mem::take(&mut has_new_devices) {
            for descriptor in scanner.devices().map(AsRawFd::as_raw_fd) {
                // Most are registered already. One that fails to register is still read at each
                // interval.
                let mut source = SourceFd(&descriptor);
                let _ = poll.registry().register(&mut source, DEVICE, Interest::READABLE);
            }
        }
        let _ = poll.poll(&mut events, Some(LIST_INTERVAL));
        let is_requested = events.iter().any(|event| event.token() == RESCAN);
        if !(scanner.notice_changes() || is_requested || scanned.elapsed() >= SCAN_INTERVAL) {
            continue;
        }
        thread::sleep(MIN_INTERVAL.saturating_sub(scanned.elapsed()));
        if let Some((scan, latest)) = scanner.scan().zip(latest.upgrade()) {
            let unread = latest.lock().unwrap_or_else(PoisonError::into_inner).replace(scan);
            drop(unread);
            waker.wake();
        }
        (scanned, has_new_devices) = (Instant::now(), true);
    }
}
