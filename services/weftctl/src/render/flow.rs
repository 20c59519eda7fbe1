//! A connection's operations: their times, and the answers to flush, check, fence and purge.

use weft_proto::v1;

use super::{
    layout::{Table, line},
    value::{bytes, count, duration, span, to_duration, word},
};

pub(crate) fn flushed(_: &v1::FlushResponse) -> String {
    line("The peer has everything.")
}

pub(crate) fn checked(response: &v1::CheckResponse) -> String {
    line(format!("The peer answered in {}.", span(response.round_trip)))
}

pub(crate) fn fenced(_: &v1::FenceResponse) -> String {
    line("Later operations wait for the earlier ones.")
}

pub(crate) fn purged(response: &v1::PurgeResponse) -> String {
    line(format!("Cancelled {}.", count(response.count, "operation")))
}

pub(super) fn timings(timings: &[v1::OperationTiming]) -> String {
    let rows = timings.iter().map(|timing| {
        let total = timing.total.and_then(to_duration).filter(|_| timing.count > 0);
        let time = |text: String| if timing.count > 0 { text } else { String::new() };
        [
            word::<v1::OperationKind>(timing.kind),
            timing.count.to_string(),
            timing.failed.to_string(),
            bytes(timing.bytes),
            total.map(|total| duration(total.div_f64(timing.count as f64))).unwrap_or_default(),
            time(bound(timing, 0.5)),
            time(bound(timing, 0.99)),
            time(span(timing.slowest)),
        ]
    });
    let headings = ["OPERATION", ">DONE", ">FAILED", ">BYTES", ">MEAN", ">P50", ">P99", ">MAX"];
    Table::new(headings, rows).text()
}

/// An upper bound on a quantile, since a histogram's buckets give no exact value.
fn bound(timing: &v1::OperationTiming, quantile: f64) -> String {
    let rank = timing.count as f64 * quantile;
    let bucket = timing.buckets.iter().find(|bucket| bucket.count as f64 >= rank);
    let bounds = [bucket.and_then(|bucket| bucket.upper_bound), timing.slowest];
    let least = bounds.into_iter().flatten().filter_map(to_duration).min();
    least.map(|bound| format!("≤{}", duration(bound))).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_bounded_by_its_bucket_or_by_the_slowest() {
        let all: Vec<v1::OperationTiming> = serde_json::from_str(
            r#"[
                {"kind": "OPERATION_KIND_PUT", "count": "4", "bytes": "4096", "total": "0.000080s",
                 "slowest": "0.000060s", "buckets": [
                    {"upperBound": "0.000005s", "count": "1"},
                    {"upperBound": "0.000010s", "count": "3"},
                    {"upperBound": "0.000100s", "count": "4"}
                ]},
                {"kind": "OPERATION_KIND_GET", "failed": "2", "total": "0s", "slowest": "0s"}
            ]"#,
        )
        .unwrap();
        let expected = "\
OPERATION  DONE  FAILED  BYTES  MEAN    P50    P99   MAX
put           4       0   4KiB  20µs  ≤10µs  ≤60µs  60µs
get           0       2     0B     -      -      -     -
";
        assert_eq!(timings(&all), expected);
    }
}
