//! Pods leave a node whose drivers are being replaced, and come back.

use serde_json::json;

use super::cluster::{NODES, Release, file, kubectl, offer};
use crate::harness::eventually;

const WAIT: &str = "network.nvidia.com/operator.mofed.wait";

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn a_pod_leaves_while_the_network_operator_replaces_the_drivers_whatever_its_affinity() {
    let _alone = NODES.write().await;
    let release = Release::prepare_with("drivers", "privileged", None).await;
    // As the network operator's examples leave them.
    let [a, b, c] = ["plain", "rdma-1", "rdma-2"];
    for node in [a, b, c] {
        offer(node, "rdma/rdma_shared_device_a").await;
    }
    kubectl(&["label", "nodes", a, b, c, "feature.node.kubernetes.io/pci-15b3.present=true"]).await;
    let has_pods = async |nodes: &[&str]| {
        eventually("the controller to see the nodes", async || {
            let wanted = &release.observed().await["status"]["desiredNumberScheduled"];
            (*wanted == nodes.len()).then_some(())
        })
        .await;
        release.placed_on(nodes).await;
    };
    let label = async |node: &str, value: &str| {
        kubectl(&["label", "--overwrite", "node", node, &format!("{WAIT}={value}")]).await;
    };
    let example = file("deploy/helm/examples/network-operator.yaml");
    let flags = [&*format!("--values={}", example.display()), "--set=tls.existingSecret=ours"];

    label(a, "false").await;
    release.helm("install", &flags).await.succeeded();
    has_pods(&[a, b, c]).await;
    label(a, "true").await;
    has_pods(&[b, c]).await;
    label(a, "false").await;
    has_pods(&[a, b, c]).await;

    // The manual's way for a node without the operator.
    kubectl(&["taint", "node", b, "upgrade:NoExecute"]).await;
    has_pods(&[a, c]).await;
    kubectl(&["taint", "node", b, "upgrade-"]).await;
    has_pods(&[a, b, c]).await;

    let terms = json!([
        {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [a]}]},
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [b]}]},
    ]);
    let required = "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution";
    let affinity = format!("--set-json={required}.nodeSelectorTerms={terms}");
    release.helm("upgrade", &[&flags[..], &[&affinity]].concat()).await.succeeded();
    has_pods(&[a, b]).await;
    label(b, "true").await;
    has_pods(&[a]).await;
    label(a, "true").await;
    has_pods(&[]).await;
    release.uninstall().await;
    kubectl(&["label", "nodes", a, b, &format!("{WAIT}-")]).await;
}
