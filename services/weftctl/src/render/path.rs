//! Paths: resolved, cached and verified.

use std::time::Duration;

use weft_proto::v1::{self, PathAnswer, PathVerdict, path_check, path_result::Outcome};

use super::{
    layout::{Table, line, sections},
    value::{clock_reading, count, duration, nonzero, port, span, word},
};
use crate::verification::Verification;

/// The paths that were found, and then the destinations that have none.
pub(crate) fn results(response: &v1::ResolvePathsResponse) -> String {
    let paths = response.results.iter().filter_map(|result| {
        let Some(Outcome::Path(path)) = &result.outcome else { return None };
        let [lid, gid, pkey, sl, mtu, rate] = columns(path);
        let destination = ("DESTINATION", result.destination.clone());
        let from = ("FROM", word::<PathAnswer>(result.answer));
        let queued = (">QUEUED", span(result.queue_duration));
        let in_flight = (">IN-FLIGHT", span(result.flight_duration));
        Some([destination, lid, gid, pkey, sl, mtu, rate, from, queued, in_flight])
    });
    let failures = response.results.iter().filter_map(|result| {
        let (cause, detail) = match &result.outcome {
            Some(Outcome::Path(_)) => return None,
            Some(Outcome::Failure(it)) => (word::<v1::PathFailureCause>(it.cause), &*it.message),
            None => ("unknown".to_owned(), ""),
        };
        Some([result.destination.clone(), cause, detail.to_owned()])
    });
    let failures = Table::new(["DESTINATION", "FAILURE", "DETAIL"], failures);
    sections([Table::from_iter(paths).text(), failures.text()])
}

pub(crate) fn summary(response: &v1::ResolvePathsResponse, elapsed: Duration) -> String {
    let total = response.results.len();
    let found = response.results.iter().filter(|r| matches!(r.outcome, Some(Outcome::Path(_))));
    let cached = response.results.iter().filter(|result| result.answer() == PathAnswer::Cache);
    let stale = match response.results.iter().filter(|r| r.answer() == PathAnswer::Stale).count() {
        0 => String::new(),
        stale => format!(" {stale} stale,"),
    };
    line(format!(
        "{} from {}: {} failed, {} from the cache,{stale} {}, {:.0} per second",
        count(total as u64, "path"),
        port(&response.port, response.simulated),
        total - found.count(),
        cached.count(),
        duration(elapsed),
        total as f64 / elapsed.as_secs_f64(),
    ))
}

pub(crate) fn list(response: &v1::ListPathsResponse) -> String {
    let rows = response.paths.iter().filter_map(|cached| {
        let [lid, gid, pkey, sl, mtu, rate] = columns(cached.path.as_ref()?);
        let port = ("PORT", port(&cached.port, cached.simulated));
        let state = ("STATE", if cached.due { "due" } else { "fresh" }.to_owned());
        let age = (">AGE", clock_reading(span(cached.age)));
        Some([port, lid, gid, pkey, sl, mtu, rate, age, state])
    });
    Table::from_iter(rows).list("cached paths", &response.next_page_token)
}

/// The paths that the SA did not confirm, and then the count of each verdict.
pub(crate) fn checks(seen: &Verification) -> String {
    let rows = seen.rows.iter().filter_map(|check| {
        let cached = check.cached.as_ref()?;
        let old = cached.path.as_ref()?;
        let [lid, gid, pkey, ..] = columns(old);
        let detail = match check.outcome.as_ref()? {
            path_check::Outcome::Path(new) => changes(old, new),
            path_check::Outcome::Failure(failure) => failure.message.clone(),
        };
        let port = ("PORT", port(&cached.port, cached.simulated));
        let verdict = ("VERDICT", word::<PathVerdict>(check.verdict));
        Some([port, lid, gid, pkey, verdict, ("DETAIL", detail)])
    });
    let Verification { confirmed, changed, gone, unchecked, .. } = seen;
    let omitted = match seen.total() - confirmed - seen.rows.len() {
        0 => String::new(),
        more => line(format!("{more} more not shown; `-o json` prints them all.")),
    };
    sections([
        Table::from_iter(rows).text() + &omitted,
        line(format!(
            "{}: {confirmed} confirmed, {changed} changed, {gone} gone, {unchecked} unchecked",
            count(seen.total() as u64, "cached path"),
        )),
    ])
}

pub(crate) fn flushed(response: &v1::FlushPathsResponse) -> String {
    line(format!("Flushed {}.", count(response.flushed_count, "path")))
}

/// The columns that `resolve`, `list` and `verify` share.
fn columns(path: &v1::Path) -> [(&'static str, String); 6] {
    [
        (">LID", path.destination_lid.to_string()),
        ("GID", path.destination_gid.clone()),
        ("P_KEY", format!("{:#06x}", path.pkey)),
        (">SL", path.service_level.to_string()),
        (">MTU", nonzero(path.mtu)),
        (">RATE", rate(path)),
    ]
}

fn changes(old: &v1::Path, new: &v1::Path) -> String {
    let fields = |path: &v1::Path| {
        [
            ("LID", path.destination_lid.to_string()),
            ("GID", path.destination_gid.clone()),
            ("source LID", path.source_lid.to_string()),
            ("P_Key", format!("{:#06x}", path.pkey)),
            ("SL", path.service_level.to_string()),
            ("MTU", path.mtu.to_string()),
            ("rate", rate(path)),
            ("packet lifetime", path.packet_lifetime.to_string()),
            ("traffic class", path.traffic_class.to_string()),
            ("QoS class", path.qos_class.to_string()),
            ("flow label", path.flow_label.to_string()),
            ("hop limit", path.hop_limit.to_string()),
        ]
    };
    let changed = fields(old).into_iter().zip(fields(new)).filter(|(old, new)| old != new);
    let changed = changed.map(|((name, old), (_, new))| format!("{name} {old} -> {new}"));
    changed.collect::<Vec<_>>().join(", ")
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
    fn a_verification_shows_only_what_differs() {
        let response: serde_json::Result<v1::VerifyPathsResponse> = serde_json::from_str(
            r#"{"checks": [
                {"verdict": "PATH_VERDICT_CONFIRMED", "cached": {"path": {}}, "path": {}},
                {"verdict": "PATH_VERDICT_CHANGED", "path": {"destinationLid": 40, "mtu": 2048},
                    "cached": {"port": "a:1", "path": {"destinationLid": 12, "mtu": 4096}}}
            ]}"#,
        );
        let expected = "\
PORT  LID  GID  P_KEY   VERDICT  DETAIL
a:1    12  -    0x0000  changed  LID 12 -> 40, MTU 4096 -> 2048

2 cached paths: 1 confirmed, 1 changed, 0 gone, 0 unchecked
";
        let mut seen = Verification::default();
        seen.extend(response.unwrap().checks);
        assert_eq!(checks(&seen), expected);
    }

    #[test]
    fn paths_and_failures_are_told_apart_and_summed() {
        let response = serde_json::from_str(
            r#"{"port": "sim0:1", "simulated": true, "results": [
                {"destination": "0xc", "answer": "PATH_ANSWER_SA", "flightDuration": "0.001s", "path": {
                    "destinationLid": 12, "destinationGid": "fe80::c", "pkey": 291, "mtu": 4096, "rateMbps": 2500}},
                {"destination": "99", "answer": "PATH_ANSWER_CACHE",
                    "failure": {"cause": "PATH_FAILURE_CAUSE_NO_PATH", "message": "none"}}
            ]}"#,
        )
        .unwrap();
        let expected = "\
DESTINATION  LID  GID      P_KEY   SL   MTU     RATE  FROM  QUEUED  IN-FLIGHT
0xc           12  fe80::c  0x0123   0  4096  2.5Gb/s  sa         -        1ms

DESTINATION  FAILURE  DETAIL
99           no path  none
";
        assert_eq!(results(&response), expected);
        assert_eq!(
            summary(&response, Duration::from_millis(4)),
            "2 paths from sim0:1 (simulated): 1 failed, 1 from the cache, 4ms, 500 per second\n"
        );
    }
}
