//! The SA's settings: their layers, their expiry, and what survives a restart.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pbjson_types::FieldMask;

use super::*;

const NODE: &str = "";

fn set(port: &str, settings: SaSettings) -> UpdateSaSettingsRequest {
    UpdateSaSettingsRequest { port: port.into(), settings: Some(settings), ..Default::default() }
}

fn set_for(port: &str, settings: SaSettings, ttl: Duration) -> UpdateSaSettingsRequest {
    UpdateSaSettingsRequest { ttl: Some(ttl.into()), ..set(port, settings) }
}

fn reset(port: &str, field: &str) -> UpdateSaSettingsRequest {
    let update_mask = Some(FieldMask { paths: vec![field.into()] });
    UpdateSaSettingsRequest { port: port.into(), update_mask, ..Default::default() }
}

async fn update(daemon: &Daemon, request: UpdateSaSettingsRequest) {
    daemon.sa().update_sa_settings(request).await.unwrap();
}

/// The depth that the port's engine has, and where it is said to come from.
async fn depth_in_force(daemon: &Daemon) -> (u32, SettingSource) {
    let status = Port(daemon, SIM).status().await;
    let effective = status.effective.unwrap();
    assert_eq!(effective.settings.unwrap().depth, depth(status.depth).depth);
    (status.depth, effective.depth_origin.unwrap().source())
}

async fn sa_events(daemon: &Daemon) -> Vec<String> {
    let events = daemon.events().await.into_iter();
    events.filter(|event| event.kind.starts_with("sa.")).map(|event| event.message).collect()
}

#[tokio::test]
async fn a_port_beats_the_node_which_beats_the_file_even_after_sighup() {
    let daemon = simulating(4).config("sa.depth = 2").start().await;
    assert_eq!(depth_in_force(&daemon).await, (2, SettingSource::File));
    update(&daemon, set(NODE, depth(3))).await;
    assert_eq!(depth_in_force(&daemon).await, (3, SettingSource::NodeOverride));
    let effective = Port(&daemon, SIM).set(depth(4)).await;
    let origins = [effective.depth_origin, effective.timeout_origin, effective.retries_origin];
    assert_eq!(
        origins.map(|origin| origin.unwrap().source()),
        [SettingSource::PortOverride, SettingSource::Flag, SettingSource::Default]
    );

    daemon.reload("sa.depth = 5\nsa.retries = 7").await;
    daemon.event(|event| event.message.contains("retries set to 7")).await;
    let port = Port(&daemon, SIM);
    port.until("the reload", |port| port.effective.unwrap().settings.unwrap().retries == Some(7))
        .await;
    assert_eq!(depth_in_force(&daemon).await, (4, SettingSource::PortOverride));
    update(&daemon, reset(SIM, "depth")).await;
    assert_eq!(depth_in_force(&daemon).await, (3, SettingSource::NodeOverride));
    update(&daemon, reset(NODE, "*")).await;
    assert_eq!(depth_in_force(&daemon).await, (5, SettingSource::File));
    assert_eq!(
        sa_events(&daemon).await,
        [
            "SA settings of the node: depth set to 3",
            "SA settings of sim0:1: depth set to 4",
            "SA settings of the node: depth set to 5 from the file, under an override",
            "SA settings of the node: retries set to 7 from the file",
            "SA settings of sim0:1: depth reset",
            "SA settings of the node: depth reset, timeout reset, retries reset",
        ]
    );
}

#[tokio::test]
async fn acknowledged_settings_are_back_after_kill_9() {
    let mut daemon = simulating(4).start().await;
    update(&daemon, set(NODE, SaSettings { retries: Some(0), ..timeout(1500) })).await;
    update(&daemon, set_for(SIM, depth(32), Duration::from_secs(3600))).await;
    update(&daemon, set(SIM, timeout(9))).await;
    update(&daemon, reset(SIM, "timeout")).await;
    let before = Port(&daemon, SIM).status().await;
    daemon.kill().await;

    daemon.restart().await;
    assert_eq!(Port(&daemon, SIM).status().await, before);
    assert_eq!(depth_in_force(&daemon).await, (32, SettingSource::PortOverride));
    let effective = before.effective.unwrap();
    let expected = SaSettings { depth: depth(32).depth, retries: Some(0), ..timeout(1500) };
    assert_eq!(effective.settings, Some(expected));
    assert!(effective.depth_origin.unwrap().expire_time.is_some());
}

#[tokio::test]
async fn an_automatic_depth_is_an_override_like_any_and_obeys_its_ceiling() {
    let mut daemon = simulating(4).config("sa.depth = 32").start().await;
    update(&daemon, set(SIM, auto_depth())).await;
    daemon.kill().await;

    daemon.restart().await;
    let port = Port(&daemon, SIM);
    let status = port.status().await;
    let effective = status.effective.unwrap();
    assert_eq!((effective.settings.unwrap().depth, status.max_depth), (auto_depth().depth, 16));
    assert_eq!(effective.depth_origin.unwrap().source(), SettingSource::PortOverride);
    assert_eq!(sa_events(&daemon).await, ["SA settings of sim0:1: depth set to auto"]);

    daemon.reload("sa.max_depth = 2").await;
    port.until("the reload", |port| port.max_depth == 2).await;
    port.ask_sa(vec![2; 200]).await;
    assert!((1..=2).contains(&port.status().await.peak_in_flight));
}

#[tokio::test]
async fn an_override_runs_out_while_the_daemon_runs() {
    let daemon = simulating(4).start().await;
    update(&daemon, set(NODE, depth(3))).await;
    update(&daemon, set_for(SIM, depth(9), Duration::from_millis(50))).await;
    let event = daemon.event(|event| event.kind == "sa.settings_expired").await;
    assert_eq!(event.subject, SIM);
    assert_eq!(depth_in_force(&daemon).await, (3, SettingSource::NodeOverride));
}

#[tokio::test]
async fn an_override_runs_out_once_while_the_daemon_is_down() {
    let mut daemon = simulating(4).set("sa.depth", "1").start().await;
    let request = set_for(NODE, depth(9), Duration::from_secs(1));
    update(&daemon, request).await;
    let expiry = SystemTime::now().duration_since(UNIX_EPOCH).unwrap() + Duration::from_secs(1);
    daemon.kill().await;
    eventually("the time to pass", async || (UNIX_EPOCH.elapsed().unwrap() > expiry).then_some(()))
        .await;

    for _ in 0..2 {
        daemon.restart().await;
        assert_eq!(depth_in_force(&daemon).await, (1, SettingSource::Flag));
        assert_eq!(
            sa_events(&daemon).await,
            [
                "SA settings of the node: depth set to 9 for 1s",
                "SA settings of the node: the override of depth ran out",
            ]
        );
        daemon.kill().await;
    }
}

#[tokio::test]
async fn a_port_that_is_absent_keeps_its_override_until_it_is_reset() {
    let with_port = "simulated_subnet.hosts = 4";
    let mut daemon = Daemon::builder().config(with_port).start().await;
    update(&daemon, set(SIM, SaSettings { retries: Some(9), ..depth(6) })).await;
    daemon.reload("").await;
    daemon.kill().await;

    daemon.restart().await;
    let refused = daemon.sa().update_sa_settings(set(SIM, depth(7))).await.unwrap_err();
    assert_eq!(refused.code(), Code::NotFound);
    update(&daemon, reset(SIM, "retries")).await;
    daemon.reload(with_port).await;
    daemon.kill().await;

    daemon.restart().await;
    let settings = Port(&daemon, SIM).status().await.effective.unwrap().settings.unwrap();
    assert_eq!((settings.depth, settings.retries), (depth(6).depth, Some(2)));
}

#[tokio::test]
async fn a_bad_update_names_its_field_and_changes_nothing() {
    let daemon = simulating(4).start().await;
    let list =
        async || daemon.sa().list_sa_ports(ListSaPortsRequest {}).await.unwrap().into_inner();
    let refusal = async |request| daemon.sa().update_sa_settings(request).await.unwrap_err();
    let before = list().await;
    let no_choice = SaSettings { depth: Some(SaDepth::default()), ..Default::default() };
    let minute = Some(Duration::from_secs(60).into());
    for (request, field) in [
        (set(NODE, depth(0)), "settings.depth"),
        (set(SIM, depth(1025)), "settings.depth"),
        (set(NODE, no_choice), "settings.depth"),
        (set(NODE, timeout(0)), "settings.timeout"),
        (set(NODE, timeout(60_001)), "settings.timeout"),
        (set(NODE, SaSettings { retries: Some(16), ..depth(8) }), "settings.retries"),
        (set(NODE, SaSettings::default()), "update_mask"),
        (reset(NODE, "speed"), "update_mask"),
        (set_for(NODE, depth(8), Duration::ZERO), "ttl"),
        (UpdateSaSettingsRequest { ttl: minute, ..reset(NODE, "depth") }, "ttl"),
        (set("sim0", depth(8)), "port"),
    ] {
        assert_eq!(bad_field(&refusal(request).await), field);
    }
    for request in [set("absent0:1", depth(8)), reset("absent0:1", "depth")] {
        let status = refusal(request).await;
        assert_fails(&status, Code::NotFound, "PORT_NOT_FOUND");
    }
    assert_eq!((list().await, sa_events(&daemon).await), (before, vec![]));
}
