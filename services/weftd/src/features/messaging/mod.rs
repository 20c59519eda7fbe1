//! Peers, and the messages between them and this node.

mod api;
pub(crate) mod convert;
mod database;
mod doctor;
pub(crate) mod echo;
pub(crate) mod errors;
mod keys;
mod metrics;
mod observer;
mod page;
mod peers;
mod settings;
mod spans;
mod writer;

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, anyhow};
use futures_util::FutureExt;
use tokio::sync::Notify;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use weft::{
    Address,
    messaging::{Config, Messenger},
};
use weft_base::{
    error::Result,
    feature::{Context, Feature, hook},
    page::section,
    reference::Reference,
    settings::Live,
    store::StoreError,
};
use weft_proto::v1;

use self::{
    database::Database,
    doctor::NameFinding,
    errors::{PeerReason, messaging_off},
    observer::{Observer, PeerEvent},
    peers::{StoredPeer, Unresolved},
};
use crate::dataplane::{Dataplane, hosts::Hosts, payload::Uploads, reconciler, table::Record};

pub(crate) use self::settings::Settings;

pub(crate) const REFERENCE: Reference = Reference {
    title: "Peers and messages",
    calls: Messaging::rules,
    metrics: &[metrics::METRICS],
    reasons: PeerReason::ALL,
    events: PeerEvent::ALL,
    findings: &[NameFinding::ALL],
};

/// The usual port of `messaging.listen`.
pub(crate) const DEFAULT_PORT: u16 = 7461;
/// Each run's sequences start this much higher than the last one's.
const SEQUENCES_FOR_A_RUN: u32 = 1 << 22;

/// Cheap to clone.
#[derive(Clone)]
pub(crate) struct Messaging {
    context: Context,
    dataplane: Dataplane,
    settings: Live<Settings>,
    /// This node's name.
    pub(crate) name: Arc<str>,
    uploads: Uploads,
    /// The calls that a drain waits for, since their messages may have yet to reach the worker.
    sends: TaskTracker,
    unresolved: Unresolved,
    pass_due: Arc<Notify>,
    writer: TaskTracker,
    stop_writer: CancellationToken,
}

impl Messaging {
    pub(crate) async fn start(
        context: &Context,
        settings: Live<Settings>,
        name: &str,
        dataplane: Dataplane,
        uploads: Uploads,
    ) -> anyhow::Result<(Self, Feature)> {
        let (sends, unresolved, pass_due, writer, stop_writer) = Default::default();
        let (context, name) = (context.clone(), name.into());
        let this = Self {
            context,
            dataplane,
            settings,
            name,
            uploads,
            sends,
            unresolved,
            pass_due,
            writer,
            stop_writer,
        };
        metrics::export(&this);
        if let Some(listen) = this.settings.get().messaging_listen.value {
            this.start_messenger(listen.into()).await?;
        }
        let file = this.settings.part(|settings| &settings.peers);
        let reloaded = reconciler::start(&this.context, this.clone(), file, this.pass_due.clone());
        let feature = Feature {
            reloaded: Some(reloaded.await),
            api: Some(this.clone().into_api()),
            section: section(page::read),
            doctor: Some(hook(&this, doctor::check)),
            drain: Some(this.clone().drain().boxed()),
            finish: Some(this.clone().finish().boxed()),
            health: None,
        };
        Ok((this, feature))
    }

    /// Starts the messenger with the stored peers and messages.
    async fn start_messenger(&self, listen: Address) -> anyhow::Result<()> {
        let (context, keys) = (&self.context, self.dataplane.settings.get());
        let mut config = config(&self.settings.get(), &self.name, listen);
        config.keys = keys.cluster_keys();
        config.first_sequence =
            context.store.run().wrapping_sub(1).wrapping_mul(SEQUENCES_FOR_A_RUN);
        let mut database = Database::new(context.store.folder());
        let messages = database.read().await.map_err(|error| match error {
            // Backups do not include messages, so do not suggest restoring one.
            StoreError::Damaged => anyhow!("it is damaged; move it away to start without them"),
            error => error.into(),
        });
        let unreadable =
            || format!("cannot read the stored messages in {}", database.path().display());
        let messages = messages.with_context(unreadable)?;
        let mut created =
            StoredPeer::all(&context.store).await.context("cannot read the stored peers")?;
        created.retain(|peer| !peer.record.is_declared());
        // One job, so that no caller is learned under a stored peer's name first.
        let start = self.dataplane.call(move |node| {
            let messenger = node.start_messaging(config)?;
            messenger.restore(messages);
            // The reconciler's first pass reports peers that cannot be added.
            peers::apply(&messenger, &created, &Hosts::default());
            Ok((messenger.address(), messenger.rails(), messenger.events()))
        });
        let (address, rails, changes) = start.await.map_err(|status| {
            anyhow!("cannot start messaging (see --peer-listen): {}", status.message())
        })?;

        let message = format!("listening for peers on {address}, {}", keys.describe_keys());
        context.events.record(PeerEvent::Started, "", message);
        tokio::spawn(Observer::new(context.clone(), rails).run(changes));
        self.writer.spawn(writer::run(self.clone(), database, self.stop_writer.clone()));
        tokio::spawn(keys::follow(self.clone()));
        tokio::spawn(echo::follow(self.clone()));
        Ok(())
    }

    /// Fails if messaging is off. Calls check this before anything else.
    pub(crate) fn require(&self) -> Result<()> {
        self.settings.get().messaging_listen.value.map(drop).ok_or_else(messaging_off)
    }

    pub(crate) fn probe_interfaces(&self) -> Vec<String> {
        self.settings.get().mesh_interfaces.value.clone()
    }

    pub(crate) fn traffic_class(&self) -> u8 {
        self.settings.get().messaging_traffic_class.value
    }

    /// Runs a job that may wait, on the worker. Dropping this future cancels it.
    pub(crate) async fn run<F, T>(
        &self,
        job: impl FnOnce(Messenger) -> F + Send + 'static,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>> + 'static,
        T: Send + 'static,
    {
        self.dataplane
            .run(async |node| job(node.messenger().ok_or_else(messaging_off)?).await)
            .await
    }

    /// Makes one call on the worker.
    pub(crate) async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Messenger) -> T + Send + 'static,
    ) -> Result<T> {
        self.run(async |messenger| Ok(call(&messenger))).await
    }

    /// `None` when messaging is off.
    pub(crate) async fn describe(&self) -> Result<Option<v1::Messaging>> {
        if self.require().is_err() {
            return Ok(None);
        }
        let settings = self.settings.get();
        self.call(move |messenger| Some(convert::node(messenger, &settings))).await
    }

    /// Waits for sends in progress, then says goodbye to the peers. The caller sets the deadline.
    async fn drain(self) {
        self.sends.close();
        self.sends.wait().await;
        // Any remaining messages were cancelled, and no caller waits for them.
        self.stop().await;
    }

    /// Fails what a drain has left, and closes the stored messages.
    async fn finish(self) {
        self.stop().await;
        self.stop_writer.cancel();
        self.writer.close();
        self.writer.wait().await;
    }

    async fn stop(&self) {
        let stop = self.run(async |messenger| {
            messenger.stop(Duration::ZERO).await;
            Ok(())
        });
        // This fails only if there is no messenger to stop.
        let _ = stop.await;
    }
}

fn config(settings: &Settings, name: &str, listen: Address) -> Config {
    let mut config = Config::new(name, listen);

    config.allow_unauthenticated = settings.messaging_allow_unauthenticated.value;
    config.inbox = settings.messaging_inbox.value;
    config.stores_messages = true;
    config.outbox = settings.messaging_outbox.value;
    config.max_peers = settings.messaging_max_peers.value;
    config.peer_timeout = settings.messaging_peer_timeout.value;
    config.udp_mtu = settings.messaging_udp_mtu.value;
    config.ports.clone_from(&settings.messaging_ports.value);
    config.traffic_class = settings.messaging_traffic_class.value;
    config.service_level = settings.messaging_service_level.value;
    config.pkey = settings.messaging_pkey.value;
    config.probe_interfaces.clone_from(&settings.mesh_interfaces.value);
    config.probe_traffic_class = settings.mesh_traffic_class.value;
    config
}
