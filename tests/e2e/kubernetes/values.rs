//! What the chart refuses, and what it makes for monitoring.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::cluster::{Release, create, file, kubectl};
use crate::harness::{command, run};

const OWN_SECRETS: &str = "--set=tls.existingSecret=ours,clusterKey.existingSecret=ours";

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn a_rendering_that_cannot_see_the_cluster_never_makes_a_key() {
    let render = async |values: &str| {
        let mut helm = command("helm");
        helm.args(["template", "weft"]).arg(file("deploy/helm/weft"));
        run(helm.args(["--set=image.repository=weft", values])).await
    };
    render("--set=tls.existingSecret=ours").await.failed(1, "set clusterKey.existingSecret");
    render("--set=clusterKey.existingSecret=ours").await.failed(1, "set tls.existingSecret");
    let rendered = render(OWN_SECRETS).await.succeeded();
    assert!(!rendered.contains("kind: Secret"));
    assert!(render(OWN_SECRETS).await.succeeded() == rendered);
}

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn only_a_pod_that_watches_jobs_gets_the_nodes_processes_and_the_tracer() {
    for (values, expected) in [
        ("mode=host", [true, true, true]),
        ("jobs.tracer=false", [true, true, false]),
        ("jobs.enabled=false", [false; 3]),
        ("mode=sockets", [false; 3]),
    ] {
        let mut helm = command("helm");
        helm.args(["template", "weft"]).arg(file("deploy/helm/weft"));
        helm.args(["--set=image.repository=weft", OWN_SECRETS, "--set", values]);
        let rendered = run(&mut helm).await.succeeded();
        let rights = ["hostPID: true", "/var/log/containers", "SYS_ADMIN"];
        assert_eq!(rights.map(|it| rendered.contains(it)), expected, "{values}");
    }
}

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn bad_values_are_refused_with_their_names_and_install_nothing() {
    let release = Release::prepare("refusals", "baseline").await;
    for (values, complaint) in [
        ("rdma.resourse=a/b", "resourse"),
        ("mode=bridge", "mode"),
        ("ports.grpc=80", "grpc"),
        ("ports.grpc=9460", "ports must differ"),
        ("clients.ci={root}", "clients"),
        ("state.hostPath=/var/lib", "hostPath"),
        ("mode=secondary", "rdma.networks"),
        ("mode=sockets,image.repository=", "image.repository"),
        ("mode=sockets,config.http.listen=off", "config.http.listen"),
        ("mode=sockets,config.messaging.key_file=off", "config.messaging.key_file"),
        ("mode=sockets,tls.existingSecret=,clients.localhost={view}", "weftd's own names"),
        ("mode=host", "Pod Security"),
        ("mode=sockets,ibacm.enabled=true", "Pod Security"),
    ] {
        // Making certificates takes a while.
        let flags = ["--set=tls.existingSecret=ours", "--set", values];
        release.helm("install", &flags).await.failed(1, complaint);
    }
    assert_eq!(release.kubectl(&["get", "daemonsets,secrets", "--output=name"]).await, "");
}

/// It takes any fields, unlike the Prometheus operator's own.
fn definition(kind: &str) -> Value {
    let (group, plural) = ("monitoring.coreos.com", format!("{}s", kind.to_lowercase()));
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [version],
        },
    })
}

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn the_packaged_chart_carries_every_dashboard_and_rule() {
    let release = Release::prepare("monitoring", "restricted").await;
    create(vec![definition("PodMonitor"), definition("PrometheusRule")]).await;
    kubectl(&["wait", "--for=condition=Established", "customresourcedefinitions", "--all"]).await;
    let all = "--set=podMonitor.enabled=true,prometheusRule.enabled=true,dashboards.enabled=true";
    release.helm("install", &["--set=mode=sockets,tls.existingSecret=ours", all]).await.succeeded();

    let maps = release.get("configmaps").await["items"].take();
    for entry in fs::read_dir(file("dashboards/grafana")).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        let map = maps.as_array().unwrap().iter().find(|it| it["data"][&name].is_string()).unwrap();
        assert!(map["data"][&name] == fs::read_to_string(entry.path()).unwrap(), "{name}");
        assert_eq!(map["metadata"]["labels"]["grafana_dashboard"], "1");
    }

    let folder = TempDir::new().unwrap();
    let rules = folder.path().join("rules.yml");
    fs::write(&rules, release.get("prometheusrule/weft").await["spec"].to_string()).unwrap();
    let tests = rules.with_file_name("rules.test.yml");
    fs::copy(file("dashboards/prometheus/rules.test.yml"), &tests).unwrap();
    run(command("promtool").args(["test", "rules"]).arg(tests)).await.succeeded();

    let monitor = release.get("podmonitor/weft").await["spec"].take();
    let set = release.get("daemonset/weft").await["spec"].take();
    assert_eq!(monitor["selector"], set["selector"]);
    let probe = &set["template"]["spec"]["containers"][0]["livenessProbe"]["httpGet"];
    assert_eq!(monitor["podMetricsEndpoints"][0]["port"], probe["port"]);
    release.uninstall().await;
}

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn the_chart_lints_and_the_example_offers_its_default_resource() {
    let release = Release::prepare("example", "restricted").await;
    let mut lint = command("helm");
    lint.args(["lint", "--strict", "--set=image.repository=weft", OWN_SECRETS]);
    run(lint.arg(file("deploy/helm/weft"))).await.succeeded();

    let example =
        format!("--filename={}", file("deploy/helm/examples/device-plugin.yaml").display());
    let output = r"--output=jsonpath={.data.config\.json}";
    let text = kubectl(&["create", "--dry-run=server", &example, output]).await;
    let config: Value = serde_json::from_str(&text).unwrap();
    let resource = format!("rdma/{}", config["configList"][0]["resourceName"].as_str().unwrap());
    let rendered = release.helm("template", &[OWN_SECRETS]).await.succeeded();
    assert!(rendered.contains(&format!("{resource:?}:1")));
}
