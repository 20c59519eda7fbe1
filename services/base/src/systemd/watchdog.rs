//! Feeds systemd's watchdog for as long as `/healthz` would pass.

use std::time::Duration;

use sd_notify::NotifyState::Watchdog;
use tokio::time::sleep;

use super::notify;
use crate::health::Health;

/// Several, so that one slow check does not get the daemon killed.
const CHECKS_PER_LIMIT: u32 = 4;

/// What one check has to tell systemd.
#[derive(Debug, PartialEq)]
struct Report {
    is_alive: bool,
    status: Option<String>,
}

/// Runs until the process exits, if the unit has `WatchdogSec`.
pub async fn feed_watchdog(health: Health) {
    let Some(limit) = sd_notify::watchdog_enabled().filter(|&limit| limit > Duration::ZERO) else {
        return;
    };
    let mut was_alive = true;
    loop {
        let Report { is_alive, status } = check(&health, was_alive).await;
        notify(is_alive.then_some(Watchdog).into_iter().collect(), status.as_deref()).await;
        was_alive = is_alive;
        sleep(limit / CHECKS_PER_LIMIT).await;
    }
}

async fn check(health: &Health, was_alive: bool) -> Report {
    match health.alive().await {
        Ok(()) => Report { is_alive: true, status: (!was_alive).then(|| "healthy again".into()) },
        Err(why) => {
            tracing::error!("not feeding systemd's watchdog: {why}");
            Report { is_alive: false, status: Some(why) }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use super::*;

    #[tokio::test]
    async fn a_stuck_part_starves_the_watchdog_and_is_named() {
        let health = Health::waiting_for("the database", Default::default);
        assert_eq!(check(&health, true).await, Report { is_alive: true, status: None });
        assert_eq!(check(&health, false).await.status.unwrap(), "healthy again");
        health.add_check("the worker", || ready(false));
        let status = Some("the worker does not answer".into());
        assert_eq!(check(&health, true).await, Report { is_alive: false, status });
    }
}
