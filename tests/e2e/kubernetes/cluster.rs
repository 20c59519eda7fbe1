//! The cluster of `tests/lab/k8s-local`, which all tests share, and Helm releases on it.

use std::{env, fs, path::PathBuf, process, thread};

use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::sync::{OnceCell, RwLock, RwLockReadGuard};

use crate::harness::{
    Finished, command,
    container::{items, require_own_network},
    eventually, run,
};

pub(super) const RDMA_NODES: [&str; 2] = ["rdma-1", "rdma-2"];
pub(super) const ALL_NODES: [&str; 4] = ["no-plugin", "plain", "rdma-1", "rdma-2"];

/// A test that evicts pods from the nodes needs them to itself.
pub(super) static NODES: RwLock<()> = RwLock::const_new(());

/// Where a path of that node's own disk is.
pub(super) fn on_node(node: &str, path: &str) -> PathBuf {
    format!("{}/{node}{path}", env::var("LAB_ROOTS").unwrap()).into()
}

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

/// Gives a node a resource, as a device plugin would, though with no device behind it.
pub(super) async fn offer(node: &str, resource: &str) {
    let patch = json!({"status": {"capacity": {resource: "64"}, "allocatable": {resource: "64"}}});
    kubectl(&["patch", "node", node, "--subresource=status", "--patch", &patch.to_string()]).await;
}

/// `no-plugin` has RDMA's label, and not its resources. `rdma-2` is tainted, as GPU nodes often are.
async fn equip_nodes() {
    for node in RDMA_NODES {
        offer(node, "rdma/hca_shared_devices_a").await;
        offer(node, "mellanox.com/mlnx_sriov_rdma").await;
    }
    let label = "feature.node.kubernetes.io/rdma.available=true";
    kubectl(&["label", "nodes", "no-plugin", "rdma-1", "rdma-2", label]).await;
    kubectl(&["taint", "nodes", "rdma-2", "nvidia.com/gpu:NoSchedule"]).await;
}

/// The chart as it would be handed out, away from the files that it links to.
async fn package() -> PathBuf {
    // The lab removes this folder.
    let folder = PathBuf::from(env::var("KUBECONFIG").unwrap()).with_file_name("chart");
    let mut helm = command("helm");
    helm.arg("package").arg(file("deploy/helm/weft")).arg("--destination").arg(&folder);
    run(&mut helm).await.succeeded();
    folder.join(format!("weft-{}.tgz", env!("CARGO_PKG_VERSION")))
}

/// A release called `weft`, in a namespace of its own.
pub(super) struct Release {
    namespace: &'static str,
    chart: &'static PathBuf,
    _nodes: Option<RwLockReadGuard<'static, ()>>,
}

impl Release {
    /// Makes the namespace, which enforces that level of Pod Security.
    pub(super) async fn prepare(namespace: &'static str, level: &str) -> Self {
        Self::prepare_with(namespace, level, Some(NODES.read().await)).await
    }

    /// The same, with no share of `NODES` for a test that holds all of it.
    pub(super) async fn prepare_with(
        namespace: &'static str,
        level: &str,
        nodes: Option<RwLockReadGuard<'static, ()>>,
    ) -> Self {
        static CHART: OnceCell<PathBuf> = OnceCell::const_new();
        require_own_network();
        let chart = CHART.get_or_init(async || tokio::join!(package(), equip_nodes()).0).await;
        let labels = json!({"pod-security.kubernetes.io/enforce": level});
        let metadata = json!({"name": namespace, "labels": labels});
        create(vec![json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})]).await;
        Self { namespace, chart, _nodes: nodes }
    }

    /// `action` is `install` or `upgrade`.
    pub(super) async fn helm(&self, action: &str, flags: &[&str]) -> Finished {
        let mut helm = command("helm");
        helm.args([action, "weft"]).arg(self.chart).args(["--namespace", self.namespace]);
        // These nodes share the machine's kernel, so the tracer runs only in the guests' tests.
        run(helm.arg("--set=image.repository=localhost/weft,jobs.tracer=false").args(flags)).await
    }

    pub(super) async fn try_kubectl(&self, words: &[&str]) -> Finished {
        run(command("kubectl").args(["--namespace", self.namespace]).args(words)).await
    }

    pub(super) async fn kubectl(&self, words: &[&str]) -> String {
        self.try_kubectl(words).await.succeeded()
    }

    pub(super) async fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&["get", what, "--output=json"]).await).unwrap()
    }

    pub(super) async fn secret(&self, name: &str, key: &str) -> String {
        let template = format!("--output=go-template={{{{index .data {key:?} | base64decode}}}}");
        self.kubectl(&["get", "secret", name, &template]).await
    }

    async fn pods(&self) -> Vec<Value> {
        items(&self.get("pods").await["items"]).to_vec()
    }

    /// Waits until the scheduler has judged every pod of the latest revision, requires that they are
    /// on exactly `nodes`, and gives those pods in that order.
    pub(super) async fn placed_on(&self, nodes: &[&str]) -> Vec<Value> {
        let mut pods = eventually("the pods to be scheduled", async || {
            let set = self.observed().await;
            let (pods, latest) = (self.pods().await, set["metadata"]["generation"].to_string());
            let is_judged = |pod: &Value| {
                pod["metadata"]["labels"]["pod-template-generation"] == latest
                    && pod["metadata"]["deletionTimestamp"].is_null()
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

impl Drop for Release {
    fn drop(&mut self) {
        if thread::panicking() {
            let show = "kubectl -n $0 get pods,events -o wide
                kubectl -n $0 logs -l app.kubernetes.io/name=weft --all-containers --prefix --ignore-errors";
            let shown = process::Command::new("sh").args(["-c", show, self.namespace]).output();
            eprintln!("{}", String::from_utf8_lossy(&shown.unwrap().stdout));
        }
    }
}
