//! The stored reports, and what else the node knows of a moment.
//!
//! A report holds a test's facts and not its conclusion, so a connection and a job can draw
//! different conclusions from one test.

use std::{
    net::IpAddr,
    time::{Duration, SystemTime},
};

use prost::Message;
use sqlx::{Row, sqlite::SqliteRow};
use weft_base::{
    store::{Store, StoreError, decode_record, time_from_sql, time_to_sql},
    time::{own_time, timestamp},
};
use weft_proto::v1::{Event, NetworkFacts, PathReport};

use super::{
    Diagnoser,
    automatic::{MAX_DELAY, MAX_LEAD},
};

const WRITES: &str = "path_reports";
/// Seven hours at the highest rate, and about 2 KiB each.
///
/// Limit (Tests of a path): Stored tests.
/// Past it: The oldest are deleted.
const MAX_REPORTS: u32 = 10_000;
/// A little more than the default keepalive, within which a failure shows.
const EVENTS_BEFORE: Duration = Duration::from_secs(35);
const EVENTS_AFTER: Duration = Duration::from_secs(1);
const MAX_EVENTS: u32 = 8;

/// What a node knows of the moment at which a connection failed.
#[derive(Default)]
pub(crate) struct Known {
    pub(crate) report: Option<PathReport>,
    pub(crate) is_test_pending: bool,
    /// From a test of another path then, when this one had none.
    pub(crate) network: Option<NetworkFacts>,
    pub(crate) events: Vec<Event>,
}

pub(super) fn expect_writes(store: &Store) {
    store.expect_writes(WRITES);
}

pub(super) async fn add(store: &Store, port: &str, report: &PathReport) {
    let write = async {
        let mut transaction = store.begin_history().await?;
        sqlx::query("INSERT INTO path_reports (time, address, port, record) VALUES (?, ?, ?, ?)")
            .bind(own_time(report.start_time).map_or(0, time_to_sql))
            .bind(&report.address)
            .bind(port)
            .bind(report.encode_to_vec())
            .execute(&mut *transaction)
            .await?;
        sqlx::query("DELETE FROM path_reports WHERE sequence <= last_insert_rowid() - ?")
            .bind(MAX_REPORTS)
            .execute(&mut *transaction)
            .await?;
        Ok(transaction.commit().await?)
    };
    // The store counts and reports a failure.
    let _ = store.observe(WRITES, write).await;
}

impl Diagnoser {
    pub(crate) async fn known_at(
        &self,
        moment: SystemTime,
        (peer, port): (IpAddr, &str),
    ) -> Result<Known, StoreError> {
        // First, so that a test that ends meanwhile is not missed.
        let is_testing = self.is_testing(peer, port);
        let (readers, address) = (self.0.context.store.readers(), peer.to_canonical().to_string());
        let around = |before, after| {
            [moment.checked_sub(before), moment.checked_add(after)]
                .map(|it| time_to_sql(it.unwrap_or(moment)))
        };
        let [from, to] = around(MAX_LEAD, MAX_DELAY + EVENTS_AFTER);
        let query = "SELECT record, address = ? AND port = ? AS is_own FROM path_reports \
                     WHERE time BETWEEN ? AND ? ORDER BY is_own DESC, time LIMIT 1";
        let read =
            |row: SqliteRow| Ok((decode_record::<PathReport>(&row)?, row.try_get("is_own")?));
        let query = sqlx::query(query).bind(&address).bind(port).bind(from).bind(to).try_map(read);
        let (report, network) = match query.fetch_optional(readers).await? {
            Some((report, true)) => (Some(report), None),
            other => (None, other.and_then(|(report, _)| report.local)),
        };

        let [from, to] = around(EVENTS_BEFORE, EVENTS_AFTER);
        let query = "SELECT time, kind, subject, message FROM events WHERE time BETWEEN ?1 AND ?2 AND \
                     (kind IN ('rail.unusable', 'port.unusable', 'port.lid_changed', 'port.sm_changed', \
                               'connection.keys_changed') AND (?4 = '' OR subject = '' OR instr(subject, ?4)) \
                      OR subject = ?3 AND kind IN ('peer.left', 'peer.restarted', 'peer.lost', \
                               'peer.route_changed', 'peer.black_hole')) \
                     ORDER BY sequence DESC LIMIT ?5";
        let name = report.as_ref().map_or(&address, |report| &report.peer);
        let query =
            sqlx::query_as(query).bind(from).bind(to).bind(name).bind(port).bind(MAX_EVENTS);
        let rows: Vec<(i64, String, String, String)> = query.fetch_all(readers).await?;
        let event = |(time, kind, subject, message)| {
            let time = Some(timestamp(time_from_sql(time)));
            Event { time, kind, subject, message, ..Event::default() }
        };
        let is_recent = moment.elapsed().is_ok_and(|age| age < 2 * MAX_DELAY);
        // The failure reaches the schedule a moment after the connection's record shows it.
        let is_due = moment.elapsed().is_ok_and(|age| age < EVENTS_AFTER);
        Ok(Known {
            is_test_pending: report.is_none() && (is_testing && is_recent || is_due),
            events: rows.into_iter().rev().map(event).collect(),
            report,
            network,
        })
    }
}
