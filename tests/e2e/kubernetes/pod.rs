//! A pod of weftd that runs on one of the lab's nodes.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use super::cluster::{Release, on_node};
use crate::harness::{Finished, container::items, eventually, http};

pub(super) struct Pod<'a> {
    release: &'a Release,
    pub(super) name: String,
    pub(super) address: String,
    pub(super) object: Value,
}

impl<'a> Pod<'a> {
    /// Waits until its kubelet calls it ready, and requires that it was never restarted.
    pub(super) async fn ready(release: &'a Release, pod: &Value) -> Self {
        let name = text(&pod["metadata"]["name"]).to_owned();
        let object = eventually("the pod to be ready", async || {
            let pod = release.get(&format!("pod/{name}")).await;
            (pod["status"]["containerStatuses"][0]["ready"] == true).then_some(pod)
        })
        .await;
        assert_eq!(object["status"]["containerStatuses"][0]["restartCount"], 0);
        let this = Self { release, name, address: text(&object["status"]["podIP"]).into(), object };
        // The kubelet would take a minute to act on a wrong one.
        let probe = &this.object["spec"]["containers"][0]["livenessProbe"]["httpGet"];
        assert_eq!(this.get(text(&probe["port"]), text(&probe["path"])).await.0, 200);
        this
    }

    pub(super) async fn get(&self, port: &str, path: &str) -> (u16, String) {
        let ports = items(&self.object["spec"]["containers"][0]["ports"]);
        let port = &ports.iter().find(|it| it["name"] == port).unwrap()["containerPort"];
        http::get(&format!("{}:{port}", self.address), path).await
    }

    pub(super) async fn exec(&self, words: &[&str]) -> Finished {
        self.release.try_kubectl(&[&["exec", &self.name, "--"], words].concat()).await
    }

    pub(super) async fn weftctl(&self, args: &[&str]) -> String {
        self.exec(&[&["weftctl"], args].concat()).await.succeeded()
    }

    /// Copies that Secret's certificate into the pod, and gives a weftctl that presents it.
    pub(super) async fn client(&self, secret: &str) -> impl AsyncFn(&[&str]) -> Finished {
        let folder = TempDir::new().unwrap();
        for key in ["ca.crt", "tls.crt", "tls.key"] {
            fs::write(folder.path().join(key), self.release.secret(secret, key).await).unwrap();
        }
        let target = format!("{}:/tmp/{secret}", self.name);
        self.release.kubectl(&["cp", folder.path().to_str().unwrap(), &target]).await;
        let line =
            format!(r#"cd /tmp/{secret}; weftctl --ca=ca.crt --cert=tls.crt --key=tls.key "$@""#);
        async move |args: &[&str]| self.exec(&[&["sh", "-ec", &line, "sh"], args].concat()).await
    }

    /// The first word of each of those lines of weftd's `/proc/PID/status`.
    pub(super) async fn status<const N: usize>(&self, fields: [&str; N]) -> [String; N] {
        let id = text(&self.object["status"]["containerStatuses"][0]["containerID"]);
        let task =
            id.replace("containerd://", "/run/containerd/io.containerd.runtime.v2.task/k8s.io/");
        let file = on_node(text(&self.object["spec"]["nodeName"]), &task).join("init.pid");
        let shares_pids = self.object["spec"]["hostPID"] == true;
        let pid = if shares_pids { fs::read_to_string(file).unwrap() } else { "1".into() };
        let all = self.exec(&["busybox", "cat", &format!("/proc/{pid}/status")]).await.succeeded();
        fields.map(|field| {
            let rest = all.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
            rest.unwrap().split_whitespace().next().unwrap().into()
        })
    }

    /// Requires that `change` ends the pod, and that weftd then exits with success.
    pub(super) async fn ends_through<T>(self, change: impl Future<Output = T>) -> T {
        let name = format!("pod/{}", self.name);
        let set_finalizers = async |list: &str| {
            let patch = format!(r#"{{"metadata": {{"finalizers": {list}}}}}"#);
            self.release.kubectl(&["patch", &name, "--type=merge", "--patch", &patch]).await;
        };
        set_finalizers(r#"["weft.test/exit-code"]"#).await;
        let outcome = change.await;
        let code = eventually("weftd to exit", async || {
            let status = &self.release.get(&name).await["status"]["containerStatuses"][0];
            status["state"]["terminated"]["exitCode"].as_i64()
        });
        assert_eq!(code.await, 0);
        set_finalizers("null").await;
        outcome
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}
