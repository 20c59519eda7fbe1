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
    bell::Bell,
    survey::{Survey, Surveyor},
};
use crate::{Helper, helpers::Pulse};

/// A device's removal may raise no event, and waits for this process to let go.
const LIST_INTERVAL: Duration = Duration::from_secs(1);
/// For whatever else raises none, such as a new MTU.
const SURVEY_INTERVAL: Duration = Duration::from_secs(10);
/// The shortest time between surveys, however many events come.
const MIN_INTERVAL: Duration = Duration::from_millis(250);

const DOUBT: Token = Token(0);
const DEVICE: Token = Token(1);

type Latest = Mutex<Option<Survey>>;

/// The thread ends within a second of this being dropped.
pub(super) struct Watch {
    latest: Arc<Latest>,
    waker: Waker,
}

impl Watch {
    /// `bell` rings at each new survey.
    pub(super) fn start(surveyor: Surveyor, bell: Arc<Bell>) -> io::Result<Self> {
        let poll = Poll::new()?;
        let watch = Self { latest: Arc::default(), waker: Waker::new(poll.registry(), DOUBT)? };
        let latest = Arc::downgrade(&watch.latest);
        let pulse = Pulse::new(Helper::Rails);
        pulse.beat();
        let run = move || follow(poll, surveyor, &latest, &bell, &pulse);
        thread::Builder::new().name("weft-rails".into()).spawn(run)?;
        Ok(watch)
    }

    pub(super) fn take_survey(&self) -> Option<Survey> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    /// Has the ports read again soon.
    pub(super) fn doubt(&self) {
        let _ = self.waker.wake();
    }
}

fn follow(
    mut poll: Poll,
    mut surveyor: Surveyor,
    latest: &Weak<Latest>,
    bell: &Bell,
    pulse: &Pulse,
) {
    let (mut events, mut surveyed) = (Events::with_capacity(64), Instant::now());
    let mut has_new_devices = true;
    while latest.strong_count() > 0 {
        pulse.beat();
        if std::mem::take(&mut has_new_devices) {
            for descriptor in surveyor.devices().map(AsRawFd::as_raw_fd) {
                // Most are there already. Whatever is not is read at each interval.
                let _ = poll.registry().register(
                    &mut SourceFd(&descriptor),
                    DEVICE,
                    Interest::READABLE,
                );
            }
        }
        let _ = poll.poll(&mut events, Some(LIST_INTERVAL));
        let is_doubted = events.iter().any(|event| event.token() == DOUBT);
        if !(surveyor.notice_changes() || is_doubted || surveyed.elapsed() >= SURVEY_INTERVAL) {
            continue;
        }
        thread::sleep(MIN_INTERVAL.saturating_sub(surveyed.elapsed()));
        if let Some((survey, latest)) = surveyor.survey().zip(latest.upgrade()) {
            let unread = latest.lock().unwrap_or_else(PoisonError::into_inner).replace(survey);
            drop(unread);
            bell.ring();
        }
        (surveyed, has_new_devices) = (Instant::now(), true);
    }
}
