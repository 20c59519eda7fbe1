//! The table `jobs`.
//!
//! A live job has one row, which is written when something other than its progress changes.

use std::{collections::BTreeSet, time::SystemTime};

use futures_util::TryStreamExt;
use prost::Message;
use sqlx::{Row, sqlite::SqliteRow};
use weft_base::{
    store::{
        MAX_PRUNED_AT_ONCE, Store, StoreError, decode_record, time_from_sql, time_to_sql, to_sql,
    },
    time::{own_time, timestamp},
};
use weft_proto::v1::{Job, JobState};

use super::tracker::{MAX_JOBS, summary};

/// The label of these writes in the metrics.
const WRITES: &str = "jobs";

/// Where a job is in a list: its start in nanoseconds, and its id.
pub(super) type Position = (i64, String);

pub(super) fn position(job: &Job) -> Position {
    (own_time(job.start_time).map_or(0, time_to_sql), job.id.clone())
}

/// Cheap to clone.
#[derive(Clone)]
pub(super) struct JobTable {
    store: Store,
    boot_id: String,
}

impl JobTable {
    pub(super) fn new(store: Store, boot_id: String) -> Self {
        store.expect_writes(WRITES);
        Self { store, boot_id }
    }

    /// Adds or replaces jobs, and prunes the ended ones to `limit`. A tenth of that many failed
    /// jobs outlast those that ended well.
    pub(super) async fn save(
        &self,
        jobs: &[Job],
        limit: u32,
        now: SystemTime,
    ) -> Result<(), StoreError> {
        let write = async {
            let mut transaction = self.store.begin_history().await?;
            for job in jobs {
                sqlx::query(
                    "INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                )
                .bind(&job.id)
                .bind(&job.name)
                .bind(&job.user)
                .bind(job.uid)
                .bind(position(job).0)
                .bind(own_time(job.end_time).map(time_to_sql))
                .bind(job.state() == JobState::Failed)
                .bind(time_to_sql(now))
                .bind(&self.boot_id)
                .bind(words(job.processes.iter().map(|it| it.pid)))
                .bind(words(job.queue_pairs.iter().map(|it| it.number)))
                .bind(summary(job.clone()).encode_to_vec())
                .bind(job.encode_to_vec())
                .execute(&mut *transaction)
                .await?;
            }
            let prune = "DELETE FROM jobs WHERE rowid IN (
                    SELECT rowid FROM jobs WHERE end_time NOT NULL ORDER BY end_time DESC LIMIT ?2 OFFSET ?1
                ) AND rowid NOT IN (
                    SELECT rowid FROM jobs WHERE end_time NOT NULL AND has_failed
                    ORDER BY end_time DESC LIMIT ?1 / 10
                )";
            if jobs.iter().any(|job| job.end_time.is_some()) {
                let prune = sqlx::query(prune).bind(limit).bind(to_sql(MAX_PRUNED_AT_ONCE));
                prune.execute(&mut *transaction).await?;
            }
            Ok(transaction.commit().await?)
        };
        self.store.observe(WRITES, write).await
    }

    /// The jobs that earlier runs left live, each with the time at which it was stored. Those from
    /// before the node started come back ended.
    pub(super) async fn left_live(&self) -> Result<Vec<(Job, SystemTime)>, StoreError> {
        let read = |row: SqliteRow| {
            let (mut job, saved): (Job, _) =
                (decode_record(&row)?, time_from_sql(row.try_get("save_time")?));
            if row.try_get::<&str, _>("boot_id")? != self.boot_id {
                let time = Some(timestamp(saved));
                (job.end_time, job.end_unseen, job.open_queue_pairs) = (time, true, 0);
                job.queue_pairs.iter_mut().for_each(|it| it.close_time = it.close_time.or(time));
                let was_stalled = job.state() == JobState::Stalled;
                job.set_state(if was_stalled { JobState::Failed } else { JobState::Ended });
            }
            Ok((job, saved))
        };
        let query = "SELECT record, save_time, boot_id FROM jobs WHERE end_time IS NULL ORDER BY start_time LIMIT ?";
        let query = sqlx::query(query).bind(to_sql(MAX_JOBS as u64));
        Ok(query.try_map(read).fetch_all(self.store.readers()).await?)
    }

    /// The latest ended job with this id or name, or with this process.
    pub(super) async fn find(
        &self,
        name: &str,
        pid: Option<u32>,
    ) -> Result<Option<Job>, StoreError> {
        let query = "SELECT record FROM jobs WHERE end_time NOT NULL AND (id = ?1 OR name = ?1 OR instr(pids, ?2))
                     ORDER BY start_time DESC LIMIT 1";
        let query = sqlx::query(query).bind(name).bind(pid.map(|pid| words([pid])));
        Ok(query.try_map(|row| decode_record(&row)).fetch_optional(self.store.readers()).await?)
    }

    /// Ended jobs, newest first. An empty `user` means any.
    pub(super) async fn list(
        &self,
        before: &Position,
        ended_since: SystemTime,
        user: &str,
        limit: usize,
    ) -> Result<Vec<Job>, StoreError> {
        let query = "SELECT summary AS record FROM jobs
                     WHERE (start_time, id) < (?1, ?2) AND +end_time >= ?3 AND (?4 IN ('', user, CAST(uid AS TEXT)))
                     ORDER BY start_time DESC, id DESC LIMIT ?5";
        let query =
            sqlx::query(query).bind(before.0).bind(&before.1).bind(time_to_sql(ended_since));
        let query = query.bind(user).bind(to_sql(limit as u64));
        Ok(query.try_map(|row| decode_record(&row)).fetch_all(self.store.readers()).await?)
    }

    /// Ended jobs that ran at some time between these two, and had a queue pair with one of these numbers.
    pub(super) async fn having(
        &self,
        numbers: &BTreeSet<u32>,
        (from, until): (SystemTime, SystemTime),
        limit: usize,
    ) -> Result<Vec<Job>, StoreError> {
        let query = "SELECT id, queue_pairs FROM jobs WHERE end_time >= ? AND start_time <= ? ORDER BY end_time DESC";
        let query = sqlx::query_as::<_, (String, String)>(query);
        let query = query.bind(time_to_sql(from)).bind(time_to_sql(until));
        let (mut rows, mut ids) = (query.fetch(self.store.readers()), Vec::new());
        while ids.len() < limit
            && let Some((id, own)) = rows.try_next().await?
        {
            if own.split(' ').filter_map(|it| it.parse().ok()).any(|it| numbers.contains(&it)) {
                ids.push(id);
            }
        }
        drop(rows);
        let mut jobs = Vec::new();
        for id in ids {
            let query = sqlx::query("SELECT record FROM jobs WHERE id = ?").bind(id);
            jobs.extend(
                query
                    .try_map(|row| decode_record::<Job>(&row))
                    .fetch_optional(self.store.readers())
                    .await?,
            );
        }
        Ok(jobs)
    }
}

fn words(numbers: impl IntoIterator<Item = u32>) -> String {
    numbers.into_iter().fold(" ".into(), |text, number| text + &format!("{number} "))
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use weft_proto::v1::{JobProcess, JobQueuePair};

    use super::*;
    use crate::schema::open_for_test;

    fn job(number: u32, state: JobState) -> Job {
        let time = Some(timestamp(UNIX_EPOCH + Duration::from_secs(number.into())));
        Job {
            id: format!("id{number}"),
            name: format!("slurm:{number}"),
            state: state.into(),
            uid: Some(number % 2),
            start_time: time,
            end_time: time.filter(|_| state != JobState::Running),
            processes: vec![JobProcess { pid: number, ..Default::default() }],
            queue_pairs: vec![JobQueuePair { number, ..Default::default() }],
            ..Job::default()
        }
    }

    #[tokio::test]
    async fn the_history_is_bounded_and_spares_live_jobs_and_the_latest_failures() {
        let (folder, now) = (tempfile::tempdir().unwrap(), SystemTime::now());
        let table = JobTable::new(open_for_test(&folder).await, "a".into());
        let mut jobs =
            vec![job(1, JobState::Running), job(2, JobState::Failed), job(3, JobState::Failed)];
        jobs.extend((4..=30).map(|number| job(number, JobState::Ended)));
        for _ in 0..2 {
            table.save(&jobs, 10, now).await.unwrap();
        }
        let ids = |jobs: Vec<Job>| Vec::from_iter(jobs.into_iter().map(|job| job.id));
        let odd = table.list(&(i64::MAX, String::new()), UNIX_EPOCH, "1", 100).await.unwrap();
        assert_eq!(ids(odd), ["id29", "id27", "id25", "id23", "id21", "id3"]);
        assert_eq!(table.find("pid:3", Some(3)).await.unwrap().unwrap().id, "id3");
        assert_eq!(table.find("pid:2", Some(2)).await.unwrap(), None);
        assert_eq!(
            ids(table.having(&[2, 22].into(), (UNIX_EPOCH, now), 9).await.unwrap()),
            ["id22"]
        );

        assert!(!table.left_live().await.unwrap()[0].0.end_unseen);
        let rebooted = JobTable { boot_id: "b".into(), ..table };
        assert!(rebooted.left_live().await.unwrap()[0].0.end_unseen);
    }
}
