//! The control plane of `tests/lab/k8s-control-plane`, which all tests share, and Helm releases on it.

use std::{fs, path::PathBuf};

use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};
use tokio::sync::OnceCell;

use crate::harness::{
    Finished, command,
    container::{items, require_own_network},
    eventually, run,
};

pub(super) const RDMA_NODES: [&str; 2] = ["rdma-1", "rdma-2"];
pub(super) const ALL_NODES: [&str; 4] = ["no-plugin", "plain", "rdma-1", "rdma-2"];

pub(super) fn file(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..").join(name)
}

pub(super) async fn kubectl(words: &[&str]) -> String {
    run(command("kubectl").args(words)).await.succeeded()
}

pub(super) async fn create(objects: Vec<Value>) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string())
        .unwrap();
    kubectl(&["create", "-f", file.path().to_str().unwrap()]).await;
}

/// `no-plugin` has RDMA's label, and not its resources. `rdma-2` is tainted, as GPU nodes often are.
async fn add_nodes() {
    let node = |name: &str| {
        let mut node = json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name, "labels": {"kubernetes.io/os": "linux"}},
            "status": {"allocatable": {"cpu": "8", "memory": "8Gi", "pods": "100"}},
        });
        if name != "plain" {
            node["metadata"]["labels"]["feature.node.kubernetes.io/rdma.available"] = "true".into();
        }
        if RDMA_NODES.contains(&name) {
            node["status"]["allocatable"]["rdma/hca_shared_devices_a"] = "64".into();
            node["status"]["allocatable"]["mellanox.com/mlnx_sriov_rdma"] = "8".into();
        }
        node
    };
    create(ALL_NODES.map(node).into()).await;
    kubectl(&["taint", "nodes", "--all", "node.kubernetes.io/not-ready-"]).await;
    kubectl(&["taint", "nodes", "rdma-2", "nvidia.com/gpu:NoSchedule"]).await;
}

/// The chart as it would be handed out, away from the files that it links to.
async fn package() -> PathBuf {
    // The lab removes this folder.
    let folder = PathBuf::from(std::env::var("KUBECONFIG").unwrap()).with_file_name("chart");
    let mut helm = command("helm");
    helm.arg("package").arg(file("deploy/helm/weft")).arg("--destination").arg(&folder);
    run(&mut helm).await.succeeded();
    folder.join(format!("weft-{}.tgz", env!("CARGO_PKG_VERSION")))
}

/// A release called `weft`, in a namespace of its own.
pub(super) struct Release {
    pub(super) namespace: &'static str,
    /// The nodes' disks, and the pods' volumes.
    pub(super) folder: TempDir,
    chart: &'static PathBuf,
}

impl Release {
    /// Makes the namespace, which enforces that level of Pod Security.
    pub(super) async fn prepare(namespace: &'static str, level: &str) -> Self {
        static CHART: OnceCell<PathBuf> = OnceCell::const_new();
        require_own_network();
        let chart = CHART.get_or_init(async || tokio::join!(package(), add_nodes()).0).await;
        let labels = json!({"pod-security.kubernetes.io/enforce": level});
        let metadata = json!({"name": namespace, "labels": labels});
        create(vec![json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})]).await;
        Self { namespace, folder: TempDir::new().unwrap(), chart }
    }

    /// `action` is `install` or `upgrade`.
    pub(super) async fn helm(&self, action: &str, flags: &[&str]) -> Finished {
        let mut helm = command("helm");
        helm.args([action, "weft"]).arg(self.chart).args(["--namespace", self.namespace]);
        run(helm.arg("--set=image.repository=localhost/weft").args(flags)).await
    }

    pub(super) async fn kubectl(&self, words: &[&str]) -> String {
        kubectl(&[&["--namespace", self.namespace], words].concat()).await
    }

    pub(super) async fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&["get", what, "--output=json"]).await).unwrap()
    }

    pub(super) async fn secret(&self, name: &str, key: &str) -> String {
        let template = format!("--output=go-template={{{{index .data {key:?} | base64decode}}}}");
        self.kubectl(&["get", "secret", name, &template]).await
    }

    /// Ends the pods that are being deleted, as their kubelets would, and gives the others.
    async fn pods(&self) -> Vec<Value> {
        let mut pods = items(&self.get("pods").await["items"]).to_vec();
        let is_ending = |pod: &mut Value| pod["metadata"]["deletionTimestamp"].is_string();
        let ending: Vec<_> = pods.extract_if(.., is_ending).collect();
        if !ending.is_empty() {
            let names = ending.iter().map(|pod| pod["metadata"]["name"].as_str().unwrap());
            let delete = ["delete", "pods", "--force", "--ignore-not-found"].into_iter();
            self.kubectl(&delete.chain(names).collect::<Vec<_>>()).await;
        }
        pods
    }

    /// Waits until the scheduler has judged every pod of the latest revision, requires that they are
    /// on exactly `nodes`, and gives those pods in that order.
    pub(super) async fn placed_on(&self, nodes: &[&str]) -> Vec<Value> {
        let mut pods = eventually("the pods to be scheduled", async || {
            let set = self.observed().await;
            let (pods, latest) = (self.pods().await, set["metadata"]["generation"].to_string());
            let is_judged = |pod: &Value| {
                pod["metadata"]["labels"]["pod-template-generation"] == latest
                    && items(&pod["status"]["conditions"]).iter().any(|it| {
                        // A node's ports are taken until the scheduler has seen the old pod go.
                        it["status"] == "True" || it["message"].to_string().contains("Insufficient")
                    })
            };
            let is_whole = set["status"]["desiredNumberScheduled"] == pods.len();
            (is_whole && pods.iter().all(is_judged)).then_some(pods)
        })
        .await;
        pods.retain(|pod| pod["spec"]["nodeName"].is_string());
        pods.sort_by_key(|pod| pod["spec"]["nodeName"].to_string());
        assert_eq!(pods.iter().map(|pod| &pod["spec"]["nodeName"]).collect::<Vec<_>>(), nodes);
        pods
    }

    /// The DaemonSet, once its controller has acted on its latest change.
    pub(super) async fn observed(&self) -> Value {
        eventually("the DaemonSet's controller", async || {
            let set = self.get("daemonset/weft").await;
            (set["status"]["observedGeneration"] == set["metadata"]["generation"]).then_some(set)
        })
        .await
    }

    /// Requires that nothing of the release is left.
    pub(super) async fn uninstall(&self) {
        let words = ["uninstall", "weft", "--namespace", self.namespace];
        run(command("helm").args(words)).await.succeeded();
        eventually("the pods to go", async || self.pods().await.is_empty().then_some(())).await;
        let kinds = "daemonsets,services,secrets,configmaps,serviceaccounts";
        let own = "--selector=app.kubernetes.io/name=weft";
        assert_eq!(self.kubectl(&["get", kinds, own, "--output=name"]).await, "");
    }
}
