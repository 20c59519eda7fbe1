//! Endless series of changes, each to one thing, whose state follows from how many have been made.

use std::time::Duration;

use pbjson_types::FieldMask;
use prost::Message;
use tonic::{Code, Status};
use weft_proto::v1::sa_service_client::SaServiceClient;

use super::*;
use crate::sa::client::{depth, timeout};

#[derive(Debug)]
pub(super) enum Kind {
    /// Created, updated twice, and deleted.
    Listener { address: String },
    /// Overridden twice, and reset.
    DeclaredListener,
    /// Created at each address in turn, and deleted.
    Peer { addresses: Vec<String> },
    /// Two settings at once: set, set for a time, and reset.
    SaSettings,
    /// Flushed, which also has the snapshot written again.
    Paths,
}

#[derive(Debug)]
pub(super) struct Writer {
    pub(super) kind: Kind,
    /// A name, a port, or nothing for the node.
    pub(super) subject: &'static str,
    /// The changes that are known to have been made.
    pub(super) made: u64,
}

/// What the `n`th change sets. It is never a default.
fn value(n: u64) -> u32 {
    (n % 1000 + 1) as u32
}

impl Writer {
    pub(super) async fn change(&mut self, api: &Api) -> Result<(), Status> {
        let (n, name) = (self.made + 1, self.subject);
        let listener = Listener { name: name.into(), backlog: value(n), ..Default::default() };
        let mut sa = SaServiceClient::new(api.0.clone());
        match &self.kind {
            Kind::Listener { address } if n % 4 == 1 => {
                api.listen(Listener { address: address.clone(), ..listener }).await?;
            }
            Kind::Listener { .. } if n.is_multiple_of(4) => api.delete(name).await.map(drop)?,
            Kind::DeclaredListener if n.is_multiple_of(3) => {
                let listener = Some(Listener { backlog: 0, ..listener });
                let reset =
                    UpdateListenerRequest { listener, update_mask: None, reset_to_file: true };
                api.listeners().update_listener(reset).await?;
            }
            Kind::Listener { .. } | Kind::DeclaredListener => {
                api.update(listener, &["backlog"]).await?;
            }
            Kind::Peer { addresses } if n % 2 == 1 => {
                api.add_peer(name, &addresses[n as usize % addresses.len()]).await?;
            }
            Kind::Peer { .. } => api.delete_peer(name).await.map(drop)?,
            Kind::SaSettings => {
                let settings =
                    SaSettings { depth: depth(value(n)).depth, ..timeout(value(n).into()) };
                let request = UpdateSaSettingsRequest {
                    port: name.into(),
                    settings: (!n.is_multiple_of(3)).then_some(settings),
                    update_mask: Some(FieldMask { paths: vec!["depth".into(), "timeout".into()] }),
                    ttl: (n % 3 == 2).then(|| Duration::from_hours(24).into()),
                };
                sa.update_sa_settings(request).await?;
            }
            Kind::Paths => {
                let (port, destinations) = (name.to_owned(), vec!["[2-9]".to_owned()]);
                let request = ResolvePathsRequest { destinations, port, ..Default::default() };
                let mut results = sa.resolve_paths(request).await?.into_inner();
                while results.message().await?.is_some() {}
                let (port, destinations) = (name.to_owned(), vec!["2".to_owned()]);
                let filter = Some(PathFilter { port, destinations, pkey: None });
                sa.flush_paths(FlushPathsRequest { filter }).await?;
            }
        }
        self.made = n;
        Ok(())
    }

    /// Holds a daemon that was killed to every change that it acknowledged. The one that was under
    /// way is there whole, with its event and its audit record, or not at all. True if it is.
    pub(super) async fn verify(&mut self, daemon: &Daemon, audit: &[AuditRecord]) -> bool {
        let (call, kinds) = match self.kind {
            Kind::Listener { .. } | Kind::DeclaredListener => {
                ("Listener", "'listener.created', 'listener.updated', 'listener.deleted'")
            }
            Kind::Peer { .. } => ("Peer", "'peer.created', 'peer.deleted'"),
            Kind::SaSettings => ("SaSettings", "'sa.settings_updated'"),
            Kind::Paths => ("FlushPaths", "'path_cache.flushed'"),
        };
        let is_own = |it: &&AuditRecord| it.call.ends_with(call) && it.subject == self.subject;
        let audited = audit.iter().filter(is_own).filter(|it| it.outcome == "OK").count() as u64;
        assert!((self.made..=self.made + 1).contains(&audited), "{audited} records of {self:?}");
        let events = format!(
            "SELECT count(*) FROM events
             WHERE subject = '{}' AND kind IN ({kinds}) AND message NOT LIKE 'from the file%'",
            self.subject
        );
        assert_eq!(number(&database(daemon), &events).await, audited, "events of {self:?}");
        let was_unanswered = std::mem::replace(&mut self.made, audited) < audited;
        self.verify_state(daemon).await;
        was_unanswered
    }

    async fn verify_state(&self, daemon: &Daemon) {
        let (n, name, api) = (self.made, self.subject, daemon.api());
        match &self.kind {
            Kind::Listener { address } => {
                let found = api.listener(name).await.map_err(|status| status.code());
                let found = found.map(|it| (it.state(), it.backlog, it.address));
                let expected = (ListenerState::Listening, value(n), address.clone());
                let expected = if n.is_multiple_of(4) { Err(Code::NotFound) } else { Ok(expected) };
                assert_eq!(found, expected, "{self:?}");
            }
            Kind::DeclaredListener => {
                let expected = if n.is_multiple_of(3) { 1024 } else { value(n) };
                assert_eq!(api.listener(name).await.unwrap().backlog, expected, "{self:?}");
            }
            Kind::Peer { addresses } => {
                let found = api.peer(name).await.map(|it| it.address).map_err(|it| it.code());
                let address = addresses[n as usize % addresses.len()].clone();
                let expected = if n % 2 == 1 { Ok(address) } else { Err(Code::NotFound) };
                assert_eq!(found, expected, "{self:?}");
            }
            Kind::SaSettings => self.verify_sa_settings(daemon).await,
            Kind::Paths => {}
        }
    }

    async fn verify_sa_settings(&self, daemon: &Daemon) {
        let all = daemon.sa().list_sa_ports(ListSaPortsRequest {}).await.unwrap().into_inner();
        let (effective, own) = match all.ports.iter().find(|port| port.name == self.subject) {
            Some(port) => (port.effective.unwrap(), SettingSource::PortOverride),
            None => (all.node_settings.unwrap(), SettingSource::NodeOverride),
        };
        let (n, is_set) = (self.made, !self.made.is_multiple_of(3));
        for origin in [effective.depth_origin.unwrap(), effective.timeout_origin.unwrap()] {
            assert_eq!(origin.source() == own, is_set, "{self:?}");
            assert!(!is_set || origin.expire_time.is_some() == (n % 3 == 2), "{self:?}");
        }
        let found = effective.settings.unwrap();
        let expected = (depth(value(n)).depth, timeout(value(n).into()).timeout);
        assert!(!is_set || (found.depth, found.timeout) == expected, "{found:?} in {self:?}");
    }
}

pub(super) async fn stored_audit(daemon: &Daemon) -> Vec<AuditRecord> {
    let mut database = open(&database(daemon)).await;
    let query = sqlx::query_scalar::<_, Vec<u8>>("SELECT record FROM audit WHERE class = 'admin'");
    let records = query.fetch_all(&mut database).await.unwrap();
    database.close().await.unwrap();
    records.iter().map(|record| AuditRecord::decode(&**record).unwrap()).collect()
}
