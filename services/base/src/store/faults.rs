//! Reports database faults to the log, the events and the health check.

use std::{convert::Infallible, sync::atomic::Ordering::Relaxed, time::Duration};

use sqlx::Connection;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{LEAST_ROOM, Store, StoreError, inspect, progress::WRITER_TIMEOUT, runs::Ending};
use crate::{event_kinds, events::Event, health::Health};

/// How often a full disk's free space is checked. Changes do not wait for the check.
const ROOM_INTERVAL: Duration = Duration::from_millis(500);
const STALLED: &str =
    "the disk of the state folder does not answer, so changes fail and history waits";

event_kinds! {
    pub(crate) enum StoreEvent {
        /// The last run ended in a kill, a crash, a power cut or a failed start.
        UncleanStop = "daemon.unclean_stop", Warning;
        /// The state folder's disk is full.
        Full = "store.full", Error;
        /// That disk has room again.
        Recovered = "store.recovered", Warning;
        /// A write to that disk has hung.
        Stalled = "store.stalled", Error;
        /// That disk answers again.
        Resumed = "store.resumed", Warning;
        /// The database is damaged, so nothing more is stored.
        Damaged = "store.damaged", Error;
    }
}

impl Store {
    /// Reports on the last run, and follows the database until `stopping` is cancelled.
    pub fn report_faults(&self, health: &Health, stopping: &CancellationToken) {
        if let Some(run) = self.0.unclean_run {
            let message = format!(
                "run {run} ended in a kill, a crash, a power cut or a failed start; the history lacks \
                 its last moments"
            );
            self.0.events.record(StoreEvent::UncleanStop, "", message);
        }
        tokio::spawn(
            stopping.clone().run_until_cancelled_owned(follow(self.clone(), health.clone())),
        );
    }
}

async fn follow(store: Store, health: Health) {
    let damage = tokio::select! {
        never = follow_room(&store, &health) => match never {},
        never = follow_writer(&store, &health) => match never {},
        Some(damage) = store.check_history() => damage,
    };
    // Writing to a damaged file can spread the damage.
    let damage = store.0.damage.get_or_init(|| damage);
    store.record_run(Ending::Damaged).await;
    health.warn("store.damaged", format!("nothing can be stored: {damage}"));
    store.0.events.record(StoreEvent::Damaged, "", damage);
}

async fn follow_room(store: &Store, health: &Health) -> Infallible {
    let events = &store.0.events;
    let mut is_full = store.0.is_full.subscribe();
    loop {
        // This fails only without a sender, and the store has one.
        let _ = is_full.wait_for(|&is_full| is_full).await;
        let began = Instant::now();
        let message = "the disk of the state folder is full, so changes fail and history is lost";
        health.warn("store.full", message);
        events.record(StoreEvent::Full, "", message);
        let recovery = loop {
            sleep(ROOM_INTERVAL).await;
            if store.free_bytes().await.is_ok_and(|free| free >= LEAST_ROOM) {
                store.0.is_full.send_replace(false);
                let recovery = [recovered(began.elapsed())];
                if store.append_events(&recovery).await.is_ok() {
                    break recovery;
                }
            }
        };
        recovery.iter().for_each(|event| events.committed(event));
        // The full disk may have prevented writing the run file too.
        store.record_run(Ending::Unknown).await;
        health.end_warning("store.full");
    }
}

/// A stall is only a warning: a restart would end the connections, then wait for the same disk.
async fn follow_writer(store: &Store, health: &Health) -> Infallible {
    let events = &store.0.events;
    loop {
        store.writer_stalls().await;
        let began = Instant::now();
        store.0.is_stalled.store(true, Relaxed);
        health.warn("store.stalled", STALLED);
        events.record(StoreEvent::Stalled, "", STALLED);
        store.writer_resumes().await;
        store.0.is_stalled.store(false, Relaxed);
        health.end_warning("store.stalled");
        let period = whole_seconds(WRITER_TIMEOUT + began.elapsed());
        let message = format!("the disk of the state folder answers again, after {period}");
        events.record(StoreEvent::Resumed, "", message);
    }
}

fn whole_seconds(period: Duration) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(period.as_secs().max(1)))
}

fn recovered(after: Duration) -> Event {
    let period = whole_seconds(after);
    let message = format!(
        "the disk of the state folder has room again, after {period}; the log has the events and \
         the audit records that the database missed"
    );
    Event::new(StoreEvent::Recovered, "", message)
}

impl Store {
    /// The damage that the background check of a large database found, if any.
    pub fn damage(&self) -> Option<&str> {
        self.0.damage.get().map(String::as_str)
    }

    /// A warning, while a write is stalled.
    pub fn stall(&self) -> Option<&'static str> {
        self.0.is_stalled.load(Relaxed).then_some(STALLED)
    }

    /// Checks the history that start-up skipped, and describes any damage.
    async fn check_history(&self) -> Option<String> {
        if !self.0.has_unchecked_history {
            return None;
        }
        let store = self.clone();
        let check = self.0.long_reads.spawn(async move {
            let mut database = store.connect_for_long_read(store.0.closing.clone()).await?;
            let verdict = inspect::check_all(&mut database).await;
            database.close().await?;
            verdict
        });
        let error = check.await.ok()?.err()?;
        if matches!(error.downcast_ref(), Some(StoreError::Damaged)) {
            return Some(format!("{error:#}"));
        }
        tracing::warn!("the database's history could not be checked: {error:#}");
        None
    }
}
