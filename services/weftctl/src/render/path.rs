//! Resolved paths.

use std::time::Duration;

use weft_proto::v1::{self, path_result::Outcome};

use super::{
    layout::{Table, line, sections},
    value::{count, duration, nonzero, port, span, word},
};

/// The paths that were found, and then the destinations that have none.
pub(crate) fn results(response: &v1::ResolvePathsResponse) -> String {
    let (mut paths, mut failures) = (Vec::new(), Vec::new());
    for result in &response.results {
        let destination = result.destination.clone();
        match &result.outcome {
            Some(Outcome::Path(path)) => paths.push([
                destination,
                path.destination_lid.to_string(),
                path.destination_gid.clone(),
                format!("{:#06x}", path.pkey),
                path.service_level.to_string(),
                nonzero(path.mtu),
                rate(path),
                span(result.queue_duration),
                span(result.flight_duration),
            ]),
            Some(Outcome::Failure(failure)) => {
                let cause = word::<v1::PathFailureCause>(failure.cause);
                failures.push([destination, cause, failure.message.clone()]);
            }
            None => failures.push([destination, "unknown".to_owned(), String::new()]),
        }
    }
    let headings =
        ["DESTINATION", ">LID", "GID", "P_KEY", ">SL", ">MTU", ">RATE", ">QUEUED", ">IN-FLIGHT"];
    sections([
        Table::new(headings, paths).text(),
        Table::new(["DESTINATION", "FAILURE", "DETAIL"], failures).text(),
    ])
}

pub(crate) fn summary(response: &v1::ResolvePathsResponse, elapsed: Duration) -> String {
    let total = response.results.len();
    let found = response.results.iter().filter(|r| matches!(r.outcome, Some(Outcome::Path(_))));
    line(format!(
        "{} from {}: {} failed, {}, {:.0} per second",
        count(total as u64, "path"),
        port(&response.port, response.simulated),
        total - found.count(),
        duration(elapsed),
        total as f64 / elapsed.as_secs_f64(),
    ))
}

fn rate(path: &v1::Path) -> String {
    match path.rate_mbps {
        0 => format!("code({})", path.rate_code),
        rate => format!("{}Gb/s", f64::from(rate) / 1000.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_and_failures_are_told_apart_and_summed() {
        let response = serde_json::from_str(
            r#"{"port": "sim0:1", "simulated": true, "results": [
                {"destination": "0xc", "flightDuration": "0.001s", "path": {
                    "destinationLid": 12, "destinationGid": "fe80::c", "pkey": 291, "mtu": 4096, "rateMbps": 2500}},
                {"destination": "99", "failure": {"cause": "PATH_FAILURE_CAUSE_NO_PATH", "message": "none"}}
            ]}"#,
        )
        .unwrap();
        let expected = "\
DESTINATION  LID  GID      P_KEY   SL   MTU     RATE  QUEUED  IN-FLIGHT
0xc           12  fe80::c  0x0123   0  4096  2.5Gb/s       -        1ms

DESTINATION  FAILURE  DETAIL
99           no path  none
";
        assert_eq!(results(&response), expected);
        assert_eq!(
            summary(&response, Duration::from_millis(4)),
            "2 paths from sim0:1 (simulated): 1 failed, 4ms, 500 per second\n"
        );
    }
}
