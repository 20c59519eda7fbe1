//! The result of a benchmark.

use weft_proto::v1::{self, BenchmarkKind, run_benchmark_response::Item};

use super::{
    layout::{Table, fields, sections},
    value::{bytes, count, duration, span, to_duration, word},
};

pub(crate) fn result(response: &v1::RunBenchmarkResponse) -> String {
    let Some(Item::Result(result)) = &response.item else { return String::new() };
    let is_connect = result.kind() == BenchmarkKind::Connect;
    let noun = if is_connect { "connection" } else { "message" };
    let bandwidth = format!(
        "{}/s ({:.3} Gb/s) {} way",
        bytes(result.bytes_per_second as u64),
        result.bytes_per_second * 8e-9,
        if result.one_way { "one" } else { "each" },
    );
    let peer = if result.peer.is_empty() { &result.peer_address } else { &result.peer };
    let route = result.route.as_ref().map(|route| word::<v1::RouteKind>(route.kind));
    let summary = fields([
        ("Benchmark", word::<BenchmarkKind>(result.kind)),
        ("Peer", peer.clone()),
        ("Transport", word::<v1::Transport>(result.transport)),
        ("Route", route.unwrap_or_default()),
        ("Port", result.port.clone()),
        ("Size", bytes(result.size)),
        ("Window", result.window.to_string()),
        ("Measured", format!("{} in {}", count(result.count, noun), span(result.elapsed))),
        ("Rate", format!("{:.1} {noun}s/s", result.per_second)),
        ("Bandwidth", if is_connect { String::new() } else { bandwidth }),
    ]);
    let rows = [
        row("set-up", result.setup, 1),
        row("round trip", result.round_trip, 1),
        row("half of it", result.round_trip.filter(|_| result.kind() == BenchmarkKind::Latency), 2),
        row("whole cycle", result.cycle, 1),
    ];
    let headings = ["TIME", ">MIN", ">MEAN", ">P50", ">P90", ">P99", ">P99.9", ">MAX"];
    let times = Table::new(headings, rows.into_iter().flatten());
    if result.one_way { summary } else { sections([summary, times.text()]) }
}

fn row(name: &str, times: Option<v1::Percentiles>, divisor: u32) -> Option<[String; 8]> {
    let v1::Percentiles { min, mean, p50, p90, p99, p999, max } = times?;
    let [min, mean, p50, p90, p99, p999, max] = [min, mean, p50, p90, p99, p999, max].map(|time| {
        time.and_then(to_duration).map(|time| duration(time / divisor)).unwrap_or_default()
    });
    Some([name.to_owned(), min, mean, p50, p90, p99, p999, max])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latency_shows_the_round_trip_and_its_half() {
        let response = serde_json::from_str(
            r#"{"result": {
                "kind": "BENCHMARK_KIND_LATENCY", "peerAddress": "192.0.2.2:7471",
                "transport": "TRANSPORT_VERBS", "port": "mlx5_0:1", "size": "1024", "window": 1,
                "count": "250000", "elapsed": "2s", "perSecond": 125000, "bytesPerSecond": 128e6,
                "roundTrip": {"min": "0.000005s", "p50": "0.000008s", "max": "0.001s"}
            }}"#,
        );
        let expected = "\
Benchmark  latency
Peer       192.0.2.2:7471
Transport  verbs
Port       mlx5_0:1
Size       1KiB
Window     1
Measured   250000 messages in 2s
Rate       125000.0 messages/s
Bandwidth  122MiB/s (1.024 Gb/s) each way

TIME          MIN  MEAN  P50  P90  P99  P99.9    MAX
round trip    5µs     -  8µs    -    -      -    1ms
half of it  2.5µs     -  4µs    -    -      -  500µs
";
        assert_eq!(result(&response.unwrap()), expected);
    }
}
