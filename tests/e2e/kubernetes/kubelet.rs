//! Stands in for a kubelet: runs a pod that the API server holds, from the real image.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use super::cluster::Release;
use crate::harness::{
    Metrics,
    container::{Container, Host, Identity, Mount, Running, items, strings},
    eventually, http,
};

pub(super) struct Pod {
    pub(super) host: Host,
    pub(super) container: Container,
    pub(super) process: Running,
    /// weftd's container, in the pod's specification.
    spec: Value,
}

impl Pod {
    /// Starts it, and requires that it passes its probes. The API server is not told that it is ready.
    pub(super) async fn start(release: &Release, pod: &Value) -> Self {
        Self::start_with(release, pod, &[]).await
    }

    /// `mounts` stand for what the node shows every pod, such as its sysfs.
    pub(super) async fn start_with(release: &Release, pod: &Value, mounts: &[Mount]) -> Self {
        let host = Host::new().await;
        let networks = pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"].as_str();
        if let Some((_, interface)) = networks.and_then(|network| network.split_once('@')) {
            let add = format!("ip link add {interface} up type veth peer far; ip link set far up");
            host.shell(&format!("{add}; ip address add 198.51.100.1/24 dev {interface}")).await;
        }
        let status = json!({"status": {"podIP": host.address, "podIPs": [{"ip": host.address}]}});
        let name = format!("pod/{}", text(&pod["metadata"]["name"]));
        release.kubectl(&["patch", &name, "--subresource=status", "-p", &status.to_string()]).await;
        let pod = &release.get(&name).await;

        for volume in items(&pod["spec"]["volumes"]) {
            make_volume(release, pod, volume).await;
        }
        for spec in items(&pod["spec"]["initContainers"]) {
            let container = container(release, pod, spec, &host).await;
            container.run(&words(pod, spec)).await.succeeded();
        }
        // The tracer's container is left out, since it would put probes into this machine's kernel.
        let spec = pod["spec"]["containers"][0].clone();
        let mut container = container(release, pod, &spec, &host).await;
        container.mounts.extend_from_slice(mounts);
        let process = container.start(&words(pod, &spec)).await;
        let this = Self { host, container, process, spec };
        eventually("the startup probe", async || this.passes("startupProbe").await.then_some(()))
            .await;
        assert!(this.passes("readinessProbe").await && this.passes("livenessProbe").await);
        this
    }

    async fn passes(&self, probe: &str) -> bool {
        let probe = &self.spec[probe]["httpGet"];
        self.get(text(&probe["port"]), text(&probe["path"])).await.0 == 200
    }

    pub(super) fn port(&self, name: &str) -> &Value {
        &named(&self.spec["ports"], name)["containerPort"]
    }

    pub(super) async fn get(&self, port: &str, path: &str) -> (u16, String) {
        http::get(&format!("{}:{}", self.host.address, self.port(port)), path).await
    }

    pub(super) async fn lock_limit(&self) -> f64 {
        let metrics = Metrics(self.get("http", "/metrics").await.1);
        metrics.value("weft_process_locked_memory_limit_bytes", &[]).unwrap()
    }

    /// As `kubectl exec` would run it.
    pub(super) async fn weftctl(&self, args: &[&str]) -> String {
        self.container.exec(&self.process, &[&["weftctl"], args].concat()).await.succeeded()
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn number(value: &Value) -> u32 {
    value.as_u64().unwrap().try_into().unwrap()
}

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    items(list).iter().find(|item| item["name"] == name).unwrap()
}

/// Where a path of that node's own disk is.
pub(super) fn on_node(release: &Release, node: &str, path: &str) -> PathBuf {
    release.folder.path().join(format!("{node}{path}"))
}

fn volume_path(release: &Release, pod: &Value, volume: &Value) -> PathBuf {
    match volume["hostPath"]["path"].as_str() {
        Some(path) => on_node(release, text(&pod["spec"]["nodeName"]), path),
        None => {
            release.folder.path().join(text(&pod["metadata"]["uid"])).join(text(&volume["name"]))
        }
    }
}

/// With the owners and modes that a kubelet gives.
async fn make_volume(release: &Release, pod: &Value, volume: &Value) {
    let folder = volume_path(release, pod, volume);
    let share = |path: &Path, mode| {
        chown(path, None, Some(number(&pod["spec"]["securityContext"]["fsGroup"]))).unwrap();
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    };
    fs::create_dir_all(&folder).unwrap();
    if volume["emptyDir"].is_object() {
        share(&folder, 0o2777);
    }
    for source in items(&volume["projected"]["sources"]) {
        let (kind, source) = source.as_object().unwrap().iter().next().unwrap();
        let name = text(&source["name"]);
        for item in items(&source["items"]) {
            let key = text(&item["key"]);
            let contents = match kind.as_str() {
                "secret" => release.secret(name, key).await,
                _ => text(&release.get(&format!("configmap/{name}")).await["data"][key]).into(),
            };
            let path = folder.join(text(&item["path"]));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, contents).unwrap();
            share(&path, number(&volume["projected"]["defaultMode"]));
        }
    }
}

async fn container(release: &Release, pod: &Value, spec: &Value, host: &Host) -> Container {
    let (own, shared) = (&spec["securityContext"], &pod["spec"]["securityContext"]);
    // The stand-in knows no other kind of container.
    assert_eq!(own["capabilities"]["drop"], json!(["ALL"]));
    assert!(own["allowPrivilegeEscalation"] == false && own["readOnlyRootFilesystem"] == true);
    let mut container = Container::new(host).await;
    container.identity = Identity {
        user: number(own.get("runAsUser").unwrap_or(&shared["runAsUser"])),
        capabilities: strings(&own["capabilities"]["add"]),
    };
    container
        .variables
        .extend(variables(pod, spec).iter().map(|(name, value)| format!("{name}={value}")));
    container.mounts.extend(items(&spec["volumeMounts"]).iter().map(|mount| Mount {
        source: volume_path(release, pod, named(&pod["spec"]["volumes"], text(&mount["name"]))),
        target: text(&mount["mountPath"]).into(),
        read_only: mount["readOnly"] == true,
    }));
    container
}

/// A value can name the variables before it.
fn variables<'a>(pod: &Value, spec: &'a Value) -> Vec<(&'a str, String)> {
    let mut variables = Vec::new();
    for variable in items(&spec["env"]) {
        let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
            Some(field) => text(field.split('.').fold(pod, |value, key| &value[key])).into(),
            None => expand(text(&variable["value"]).into(), &variables),
        };
        variables.push((text(&variable["name"]), value));
    }
    variables
}

fn expand(word: String, variables: &[(&str, String)]) -> String {
    variables.iter().fold(word, |word, (name, value)| word.replace(&format!("$({name})"), value))
}

fn words(pod: &Value, spec: &Value) -> Vec<String> {
    let words = strings(&spec["command"]).into_iter().chain(strings(&spec["args"]));
    words.map(|word| expand(word, &variables(pod, spec))).collect()
}
