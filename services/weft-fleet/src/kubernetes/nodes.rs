//! A mark as a Node's condition, its Events and its taint.

use std::collections::BTreeSet;

use k8s_openapi::{
    api::core::v1::{self as core, Event, Node},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ListParams, ObjectMeta, Patch, PatchParams, PostParams},
};
use serde_json::json;
use weft_base::text::{self, Escaped};

use crate::policy::Marks;

const CONDITION: &str = "WeftNetworkFault";
const TAINT: &str = "weft/network-fault";
const PAGE_SIZE: u32 = 200;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Taint {
    /// Taints are neither added nor removed, which needs no right to change a Node's spec.
    Off,
    DryRun,
    On,
}

/// What the cluster's Nodes show.
pub(super) struct Nodes {
    api: Api<Node>,
    events: Api<Event>,
    taint: Taint,
    marked: Marks,
    tainted: BTreeSet<String>,
}

impl Nodes {
    pub(super) fn new(client: Client, taint: Taint) -> Self {
        // The Events of what has no namespace are kept in that one.
        let events = Api::namespaced(client.clone(), "default");
        Self {
            api: Api::all(client),
            events,
            taint,
            marked: Marks::new(),
            tainted: BTreeSet::new(),
        }
    }

    pub(super) async fn read(&mut self) -> kube::Result<Marks> {
        (self.marked, self.tainted) = Default::default();
        let mut params = ListParams::default().limit(PAGE_SIZE);
        loop {
            let page = self.api.list(&params).await?;
            for node in page.items {
                let name = node.name_any();
                let mut taints = node.spec.into_iter().filter_map(|it| it.taints).flatten();
                if self.taint != Taint::Off && taints.any(|it| it.key == TAINT) {
                    self.tainted.insert(name.clone());
                }
                let mut conditions =
                    node.status.into_iter().filter_map(|it| it.conditions).flatten();
                if let Some(fault) =
                    conditions.find(|it| it.type_ == CONDITION && it.status == "True")
                {
                    self.marked.insert(name, fault.message.unwrap_or_default());
                }
            }
            params.continue_token = page.metadata.continue_.filter(|it| !it.is_empty());
            if params.continue_token.is_none() {
                return Ok(self.marked.clone());
            }
        }
    }

    /// Releases come first, so that the budget holds even if a write fails.
    pub(super) async fn write(&mut self, marks: &Marks) -> kube::Result<()> {
        let is_tainting = self.taint == Taint::On;
        for node in
            self.tainted.clone().iter().filter(|it| !is_tainting || !marks.contains_key(*it))
        {
            self.set_taint(node, false).await?;
            self.tainted.remove(node);
        }
        for node in self.marked.clone().keys().filter(|it| !marks.contains_key(*it)) {
            self.set_condition(node, None).await?;
            self.marked.remove(node);
        }
        for (node, reason) in marks {
            let is_new = !self.marked.contains_key(node);
            if is_new {
                self.set_condition(node, Some(reason)).await?;
                self.marked.insert(node.clone(), reason.clone());
            }
            if is_tainting && !self.tainted.contains(node) {
                self.set_taint(node, true).await?;
                self.tainted.insert(node.clone());
            } else if is_new && self.taint == Taint::DryRun {
                self.set_taint(node, true).await?;
            }
        }
        Ok(())
    }

    /// The name is a daemon's text, and goes into a URL.
    async fn find(&self, name: &str) -> kube::Result<Option<Node>> {
        let is_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
        let node = if is_name { self.api.get_opt(name).await? } else { None };
        if node.is_none() {
            tracing::warn!("Kubernetes has no Node named {}", Escaped(name));
        }
        Ok(node)
    }

    async fn set_condition(&self, name: &str, fault: Option<&str>) -> kube::Result<()> {
        let Some(node) = self.find(name).await? else { return Ok(()) };
        let (status, severity, reason, message) = match fault {
            Some(fault) => ("True", "Warning", "NetworkFault", fault),
            None => ("False", "Normal", "NetworkRecovered", "weft-fleet no longer marks the node"),
        };
        let condition = json!({
            "type": CONDITION, "status": status, "reason": reason, "message": message,
            "lastTransitionTime": Time(Timestamp::now()),
        });
        let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
        self.api.patch_status(name, &PatchParams::default(), &patch).await?;
        self.record(&node, severity, reason, message).await;
        Ok(())
    }

    async fn set_taint(&self, name: &str, is_wanted: bool) -> kube::Result<()> {
        let Some(node) = self.find(name).await? else { return Ok(()) };
        let mut taints = node.spec.clone().and_then(|it| it.taints).unwrap_or_default();
        taints.retain(|it| it.key != TAINT);
        if is_wanted {
            taints.push(core::Taint {
                key: TAINT.into(),
                effect: "NoSchedule".into(),
                ..Default::default()
            });
        }
        // The list is replaced whole, so the version keeps this from undoing another's change.
        let version = &node.metadata.resource_version;
        let patch = json!({"metadata": {"resourceVersion": version}, "spec": {"taints": taints}});
        let params =
            PatchParams { dry_run: is_wanted && self.taint == Taint::DryRun, ..Default::default() };
        self.api.patch(name, &params, &Patch::Merge(patch)).await?;
        if params.dry_run {
            self.record(&node, "Normal", "TaintDryRun", "weft-fleet would have tainted the node")
                .await;
        }
        Ok(())
    }

    async fn record(&self, node: &Node, severity: &str, reason: &str, message: &str) {
        let now = Some(Time(Timestamp::now()));
        let event = Event {
            metadata: ObjectMeta {
                generate_name: Some("weft-fleet-".into()),
                ..Default::default()
            },
            involved_object: node.object_ref(&()),
            type_: Some(severity.into()),
            reason: Some(reason.into()),
            message: Some(message.into()),
            source: Some(core::EventSource { component: Some("weft-fleet".into()), host: None }),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Default::default()
        };
        if let Err(error) = self.events.create(&PostParams::default(), &event).await {
            tracing::warn!("cannot record an Event: {}", text::line(&error.to_string()));
        }
    }
}
