//! The chart's weft-fleet against a real API server, with the chart's settings, certificates and rights.
//! It runs in `tests/lab/k8s-control-plane`, which has no kubelet, so the test starts the replicas.

use std::{env, net::SocketAddr};

use tonic::transport::{Certificate, Identity, ServerTlsConfig};

use super::*;

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm/weft");
const NODES: usize = 12;

async fn shell(folder: &TempDir, script: &str) -> String {
    let output =
        Command::new("bash").args(["-ec", script]).current_dir(folder).output().await.unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// Installs or upgrades the release, and writes what its pod would be given into the folder.
async fn install(folder: &TempDir, taint: &str) {
    let script = format!(
        r#"helm upgrade --install weft {CHART} -n fleet --create-namespace --set image.repository=weft \
            --set fleet.enabled=true,fleet.replicas=2,fleet.taint={taint} --set 'clients.fleet={{view}}'
        get() {{ kubectl get -n fleet "$1" -o go-template="{{{{index .data \"$2\" $3}}}}"; }}
        for file in ca.crt tls.crt tls.key; do
            get secret/weft-client-fleet $file '| base64decode' >$file
            get secret/weft-tls $file '| base64decode' >node-$file
        done
        get configmap/weft-fleet weft-fleet.toml | sed "s|/etc/weft/tls|$PWD|" >weft-fleet.toml
        cp "$KUBECONFIG" kubeconfig && token=$(kubectl create token -n fleet weft-fleet)
        export KUBECONFIG=kubeconfig
        kubectl config set-credentials lab --token "$token"
        kubectl config set-context lab --namespace fleet"#
    );
    shell(folder, &script).await;
}

/// Each node has a Node, and a place in the Service's slices.
async fn add_nodes(folder: &TempDir) -> Vec<Node> {
    let read = |name: &str| fs::read(folder.path().join(format!("node-{name}"))).unwrap();
    let tls = ServerTlsConfig::new()
        .identity(Identity::from_pem(read("tls.crt"), read("tls.key")))
        .client_ca_root(Certificate::from_pem(read("ca.crt")));
    let nodes = Vec::from_iter((0..NODES).map(|_| Node::default()));
    simulate(&nodes, []);
    shell(folder, "ip address add 10.9.0.1/24 dev lo").await;
    let (mut endpoints, mut items) = (Vec::new(), Vec::new());
    for (number, node) in nodes.iter().enumerate() {
        let address = SocketAddr::from(([10, 9, 0, number as u8 + 1], 7460));
        node.serve(Server::builder().tls_config(tls.clone()).unwrap(), address).unwrap();
        endpoints.push(serde_json::json!({"addresses": [address.ip()]}));
        items.push(serde_json::json!({
            "apiVersion": "v1", "kind": "Node", "metadata": {"name": format!("n{number}")},
        }));
    }
    items.push(serde_json::json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"name": "pods", "namespace": "fleet", "labels": {"kubernetes.io/service-name": "weft"}},
        "ports": [{"name": "messaging", "port": 7461}, {"name": "grpc", "port": 7460}], "endpoints": endpoints,
    }));
    let list = serde_json::json!({"apiVersion": "v1", "kind": "List", "items": items});
    shell(folder, &format!("echo '{list}' | kubectl create -f -")).await;
    nodes
}

/// It has a new database.
async fn replica(release: &TempDir) -> (Watcher, TempDir) {
    let state = TempDir::new().unwrap();
    let mut command = program(&state);
    command.env("KUBECONFIG", release.path().join("kubeconfig"));
    command
        .args(["--set", "kubernetes.lease=4s", "--config"])
        .arg(release.path().join("weft-fleet.toml"));
    (Watcher::start(&state, &mut command).await, state)
}

#[tokio::test]
#[ignore = "needs tests/lab/k8s-control-plane"]
async fn the_leader_alone_marks_the_faulty_node_and_the_next_leader_releases_it() {
    let kubeconfig = fs::read_to_string(env::var("KUBECONFIG").unwrap()).unwrap();
    assert!(kubeconfig.contains("current-context: lab"), "this runs only in the lab");
    let folder = &TempDir::new().unwrap();
    let becomes = async |query: &str, expected: &str| {
        let query = format!("kubectl get {query} | sort | xargs");
        eventually(expected, async || (shell(folder, &query).await == expected).then_some(()))
            .await;
    };
    let each_node = |list: &str, test: &str, shown: &str| {
        format!(
            r#"nodes -o go-template='{{{{range $n := .items}}}}{{{{range {list}}}}}{{{{if {test}}}}}{{{{$n.metadata.name}}}}={{{{{shown}}}}} {{{{end}}}}{{{{end}}}}{{{{end}}}}'"#
        )
    };
    let conditions = &each_node(".status.conditions", r#"eq .type "WeftNetworkFault""#, ".status");
    let taints = &each_node(".spec.taints", r#"eq .key "weft/network-fault""#, ".effect");
    let others = &each_node(".spec.taints", r#"eq .key "gpu""#, ".effect");
    let events = "events -n default --field-selector source=weft-fleet --no-headers -o custom-columns=:involvedObject.name,:reason";
    let may_taint = "kubectl auth can-i patch nodes --kubeconfig kubeconfig || true";

    install(folder, "off").await;
    let nodes = add_nodes(folder).await;
    shell(folder, "kubectl taint node n5 gpu:NoSchedule").await;
    assert_eq!(shell(folder, may_taint).await, "no");
    let first = replica(folder).await;
    first.0.shows("/metrics", "weft_fleet_nodes{state=\"seen\"} 12\n").await;
    becomes("lease -n fleet -o name", "lease.coordination.k8s.io/weft-fleet").await;
    let second = replica(folder).await;
    simulate(&nodes, [(Kind::LinkDown, Scope::Port((5, 1)))]);
    becomes(conditions, "n5=True").await;
    second.0.incident(|it| it.marking() == Marking::Marked).await;
    becomes(events, "n5 NetworkFault").await;

    drop(first);
    simulate(&nodes, []);
    becomes(conditions, "n5=False").await;
    becomes(events, "n5 NetworkFault n5 NetworkRecovered").await;
    drop(second);

    install(folder, "dry-run").await;
    let third = replica(folder).await;
    simulate(&nodes, [(Kind::LinkDown, Scope::Port((5, 1)))]);
    becomes(events, "n5 NetworkFault n5 NetworkFault n5 NetworkRecovered n5 TaintDryRun").await;
    assert_eq!(shell(folder, &format!("kubectl get {taints}")).await, "");
    drop(third);

    install(folder, "on").await;
    let fourth = replica(folder).await;
    becomes(taints, "n5=NoSchedule").await;
    drop(fourth);
    // A replica with a new database learns of the mark from the Node.
    simulate(&nodes, []);
    let _fifth = replica(folder).await;
    becomes(conditions, "n5=False").await;
    becomes(taints, "").await;
    becomes(others, "n5=NoSchedule").await;
}
