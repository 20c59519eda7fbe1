//! The table of connections that have ended.

use std::net::IpAddr;

use prost::Message;
use sqlx::{QueryBuilder, Row, Sqlite, sqlite::SqliteRow};
use weft::Id;
use weft_proto::v1::{
    self,
    ConnectionState::{Closed, Failed},
};

use super::{Kind, MAX_PRUNED_AT_ONCE, Store, StoreError, decode_record, is_common, to_sql};

pub(crate) struct EndedConnection {
    pub(crate) id: Id,
    pub(crate) peer_ip: IpAddr,
    pub(crate) record: v1::Connection,
}

impl Store {
    /// Adds a batch, which must not be empty, and prunes the oldest.
    pub(crate) async fn append_connections(
        &self,
        batch: &[EndedConnection],
    ) -> Result<(), StoreError> {
        let mut insert = QueryBuilder::<Sqlite>::new(
            "INSERT INTO connections (run, sequence, state, transport, direction, listener, peer_ip, record) ",
        );
        insert.push_values(batch, |mut row, EndedConnection { id, peer_ip, record }| {
            row.push_bind(id.run).push_bind(to_sql(id.sequence));
            row.push_bind(record.state).push_bind(record.transport).push_bind(record.direction);
            row.push_bind(&record.listener)
                .push_bind(peer_ip.to_string())
                .push_bind(record.encode_to_vec());
        });
        self.0.writes.observe(Kind::Connections, self.insert_and_prune(insert, batch.len())).await
    }

    async fn insert_and_prune(
        &self,
        mut insert: QueryBuilder<Sqlite>,
        rows: usize,
    ) -> Result<(), StoreError> {
        let keep = self.0.settings.borrow().history_max_connections.value;
        let mut transaction = self.begin_history().await?;
        insert.build().persistent(is_common(rows)).execute(&mut *transaction).await?;
        sqlx::query(
            "DELETE FROM connections WHERE position <= min(
                (SELECT max(position) FROM connections) - ?, (SELECT min(position) FROM connections) + ?)",
        )
        .bind(keep)
        .bind(to_sql(MAX_PRUNED_AT_ONCE))
        .execute(&mut *transaction)
        .await?;
        Ok(transaction.commit().await?)
    }

    pub(crate) async fn connection(&self, id: Id) -> Result<Option<v1::Connection>, StoreError> {
        let query = sqlx::query("SELECT record FROM connections WHERE run = ? AND sequence = ?");
        let query = query.bind(id.run).bind(to_sql(id.sequence));
        Ok(query.try_map(|row| decode_record(&row)).fetch_optional(self.readers()).await?)
    }

    /// The newest `limit` connections before `before` that pass the filters of `list`, which the
    /// caller has checked. `peer_ip` stands in for its text.
    pub(crate) async fn connections(
        &self,
        list: &v1::ListConnectionsRequest,
        peer_ip: Option<IpAddr>,
        before: Option<Id>,
        limit: usize,
    ) -> Result<Vec<(Id, v1::Connection)>, StoreError> {
        let mut query =
            QueryBuilder::<Sqlite>::new("SELECT run, sequence, record FROM connections WHERE true");
        if let Some(id) = before {
            query
                .push(" AND (run, sequence) < (")
                .push_bind(id.run)
                .push(", ")
                .push_bind(to_sql(id.sequence))
                .push(")");
        }
        let wants = |state: v1::ConnectionState| {
            list.states.is_empty() || list.states.contains(&state.into())
        };
        match (wants(Closed), wants(Failed)) {
            (true, true) => {}
            (false, false) => return Ok(Vec::new()),
            // Not bound, so that SQLite sees when the index of failures applies.
            (closed, _) => {
                query.push(" AND state = ").push(i32::from(if closed { Closed } else { Failed }));
            }
        }
        for (column, value) in
            [(" AND transport = ", list.transport), (" AND direction = ", list.direction)]
        {
            if value != 0 {
                query.push(column).push_bind(value);
            }
        }
        if !list.listener.is_empty() {
            query.push(" AND listener = ").push_bind(&list.listener);
        }
        if let Some(ip) = peer_ip {
            query.push(" AND peer_ip = ").push_bind(ip.to_string());
        }
        query.push(" ORDER BY run DESC, sequence DESC LIMIT ").push_bind(to_sql(limit as u64));
        let from_row = |row: SqliteRow| {
            Ok((
                Id { run: row.try_get("run")?, sequence: row.try_get("sequence")? },
                decode_record(&row)?,
            ))
        };
        Ok(query.build().try_map(from_row).fetch_all(self.readers()).await?)
    }
}
