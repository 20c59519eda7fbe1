//! The SA's series, read from the engines at each scrape.

use weft::sa::{Port, Sa};

use crate::telemetry::metrics::Snapshot;

pub(super) fn read(engines: &Sa) -> Snapshot {
    let mut snapshot = Snapshot::default();
    for port in engines.ports() {
        add_port(&mut snapshot, &port);
    }
    snapshot
}

fn add_port(snapshot: &mut Snapshot, port: &Port) {
    let (status, number) = (port.status(), port.name().number.to_string());
    let counters = status.counters;
    let labels = [
        ("device", port.name().device.as_str()),
        ("port", &number),
        ("simulated", if port.is_simulated() { "true" } else { "false" }),
    ];

    let usable = status.problem.is_none().into();
    for (name, help, value) in [
        ("weft_sa_port_up", "Whether the port can query its SA.", usable),
        ("weft_sa_depth", "The most SA queries that may be in flight.", status.depth),
        ("weft_sa_in_flight", "SA queries in flight.", status.in_flight),
        ("weft_sa_queue_length", "SA queries waiting for their turn.", status.queue_length),
    ] {
        snapshot.gauge(name, help, &labels, value as f64);
    }
    for (name, help, value) in [
        ("weft_sa_mads_sent_total", "MADs sent to the SA, retries included.", counters.mads_sent),
        ("weft_sa_retries_total", "MADs sent again after silence.", counters.retries),
        (
            "weft_sa_stray_replies_total",
            "Replies dropped as late, duplicate, unknown or malformed.",
            counters.stray_replies,
        ),
    ] {
        snapshot.counter(name, help, &labels, value);
    }
    for (outcome, value) in [
        ("answered", counters.answered),
        ("timed_out", counters.timed_out),
        ("send_failed", counters.send_failed),
        ("queue_full", counters.queue_full),
        ("cancelled", counters.cancelled),
    ] {
        let labels = [&labels[..], &[("outcome", outcome)]].concat();
        snapshot.counter("weft_sa_queries_total", "SA queries that have ended.", &labels, value);
    }
    let help = "How long SA queries took, from their first send to their end.";
    snapshot.histogram("weft_sa_query_seconds", help, &labels, &status.flight_time);
    let help = "How long SA queries waited before their first send.";
    snapshot.histogram("weft_sa_queue_seconds", help, &labels, &status.queue_time);
}
