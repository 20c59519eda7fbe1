use pbjson_types::Timestamp;
use ratatui::backend::TestBackend;

use super::*;

/// A node that has been busy at a steady rate for `seconds`.
fn sample_at(start: Instant, seconds: u64) -> Sample {
    let counters = v1::PortCounters {
        read_time: Some(Timestamp { seconds: seconds as i64, nanos: 0 }),
        sent_bytes: Some(seconds * 12_500_000_000),
        received_bytes: Some(seconds * 250_000),
        sent_packets: Some(seconds * 3_000_000),
        received_packets: None,
        errors: [("symbol_error".into(), 100 + 3 * seconds), ("link_downed".into(), 1)].into(),
    };
    let (name, counters) = ("mlx5_0:1".into(), Some(counters));
    let port = v1::Port { name, active: true, rate_mbps: 400_000, counters, ..Default::default() };
    let sa_port = v1::SaPort {
        name: "mlx5_0:1".into(),
        queue_length: 70,
        in_flight: 4,
        depth: 4,
        counters: Some(v1::SaCounters { queries: 1500 * seconds, ..Default::default() }),
        ..Default::default()
    };
    let connection = |number: u64| v1::Connection {
        id: format!("1-{number}"),
        state: ConnectionState::Established.into(),
        peer_address: "10.0.0.2:7471".into(),
        port: "mlx5_0:1".into(),
        listener: "a\x1b[2J".into(),
        counters: Some(v1::ConnectionCounters {
            bytes_sent: (seconds * number) << 20,
            ..Default::default()
        }),
        ..Default::default()
    };
    let end =
        v1::ConnectionEnd { cause: v1::EndCause::NobodyListening.into(), ..Default::default() };
    Sample {
        time: start + Duration::from_secs(seconds),
        node: v1::Node { name: "gpu001".into(), ports: vec![port], ..Default::default() },
        sa_ports: vec![sa_port],
        jobs: Vec::new(),
        live: (1..=50).map(connection).collect(),
        failed: vec![v1::Connection { end: Some(end), ..connection(99) }],
    }
}

fn view_of(times: &[u64]) -> View {
    let start = Instant::now();
    let mut view = View::new(sample_at(start, times[0]));
    times[1..].iter().for_each(|&seconds| view.update(sample_at(start, seconds)));
    view
}

/// Its lines, with single spaces.
fn screen(view: &View, width: u16, height: u16) -> Vec<String> {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| draw::screen(frame, view)).unwrap();
    let rows = terminal.backend().buffer().content().chunks(width.max(1).into());
    let rows = rows.map(|row| row.iter().map(|cell| cell.symbol()).collect::<String>());
    rows.map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn it_shows_rates_new_errors_the_queue_the_busiest_connections_and_the_last_failure() {
    assert_eq!(
        screen(&view_of(&[10, 12, 14]), 120, 12)[2..],
        [
            "PORT STATE LINK SEND RECEIVE PKT/S ERRORS NEW ERRORS TREND",
            "mlx5_0:1 active 400Gb/s 100Gb/s 2.0Mb/s 3.0M 143 symbol_error +12 ██",
            "",
            "SA PORT QUEUE IN FLIGHT QUERIES/S RETRIES/S TIMEOUTS/S PROBLEM",
            "mlx5_0:1 70 4/4 1.5k 0 0 -",
            "",
            "ID STATE PEER OVER SEND RECEIVE AGE LISTENER",
            r"1-50 established 10.0.0.2:7471 mlx5_0:1 50MiB/s 0B/s - a\u{1b}[2J",
            r"1-49 established 10.0.0.2:7471 mlx5_0:1 49MiB/s 0B/s - a\u{1b}[2J",
            r"1-99 nobody listening 10.0.0.2:7471 mlx5_0:1 - - - a\u{1b}[2J",
        ]
    );
}

#[test]
fn a_first_reading_or_a_reset_has_no_rate_and_a_repeated_one_keeps_the_last() {
    let port = |view: &View| screen(view, 120, 12).remove(3);
    assert!(port(&view_of(&[10])).starts_with("mlx5_0:1 active 400Gb/s - - - 131"));
    assert!(port(&view_of(&[10, 12, 12])).contains("100Gb/s"));
    let mut view = view_of(&[10, 12]);
    let mut reset = sample_at(Instant::now(), 14);
    reset.node.ports[0].counters.as_mut().unwrap().sent_bytes = Some(5);
    view.update(reset);
    assert!(port(&view).starts_with("mlx5_0:1 active 400Gb/s - 2.0Mb/s"), "{}", port(&view));
}

#[test]
fn a_daemon_that_stops_answering_is_said_to_and_a_screen_of_any_size_will_do() {
    let mut view = view_of(&[1, 2]);
    view.problem = Some("lost contact".into());
    assert!(screen(&view, 80, 24)[0].starts_with("gpu001 OUT OF DATE: lost contact"));
    assert_eq!(screen(&view, 30, 24)[3], "mlx5_0:1 active 400Gb/s");
    for (width, height) in [(0, 0), (1, 1), (200, 3), (5, 100)] {
        assert_eq!(screen(&view, width, height).len(), usize::from(height));
    }
}

#[test]
fn a_stalled_job_comes_before_newer_ones() {
    let job = |name: &str, state: v1::JobState| v1::Job {
        name: name.into(),
        state: state.into(),
        ..Default::default()
    };
    let mut view = view_of(&[1]);
    view.sample.jobs =
        vec![job("pid:7", v1::JobState::Running), job("slurm:\x1b", v1::JobState::Stalled)];
    assert_eq!(
        screen(&view, 120, 20)[9..11],
        [r"slurm:\u{1b} - - stalled - 0 - -", "pid:7 - - running - 0 - -"]
    );
}
