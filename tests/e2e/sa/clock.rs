//! Overrides under a wall clock that is stepped.

use std::fs;

use tempfile::TempDir;

use super::*;
use crate::{cli::table, harness::compile};

#[tokio::test]
async fn an_override_lasts_its_time_whichever_way_the_clock_steps() {
    let folder = TempDir::new().unwrap();
    let [preload, file] = ["clock.so", "step"].map(|name| folder.path().join(name));
    compile("clock.c", &preload, &[]).await;
    let builder = simulating(4).env("LD_PRELOAD", preload).env("CLOCK_STEP_FILE", &file);
    let mut daemon = builder.start().await;
    let step = |seconds: i32| {
        fs::write(file.with_extension("new"), seconds.to_string()).unwrap();
        fs::rename(file.with_extension("new"), &file).unwrap();
    };
    let retries = async |daemon: &Daemon| {
        Port(daemon, SIM).status().await.effective.unwrap().settings.unwrap().retries
    };

    table(&daemon, "sa set --retries 9 --for 30m").await;
    table(&daemon, "sa set --depth 77 --for 2s").await;
    step(-3600);
    Port(&daemon, SIM).until("the override to end", |port| port.depth != 77).await;

    // The stored end follows the clock, so the next start does not take the other for expired.
    step(3600);
    assert!(daemon.terminate().await.success());
    daemon.restart().await;
    assert_eq!(retries(&daemon).await, Some(9));
}
