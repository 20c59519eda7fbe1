//! Each mode is installed, run, upgraded and uninstalled.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
};

use serde_json::Value;
use tempfile::TempDir;

use super::{
    cluster::{ALL_NODES, RDMA_NODES, Release, file, on_node},
    pod::Pod,
};
use crate::{
    acm::client::Client,
    harness::{
        Metrics, Sysfs, compile,
        container::{Container, Host, LAUNCHER, LOCK_LIMIT, Mount, items, strings},
        eventually, http,
    },
};

const CHECK: [&str; 3] = ["weftd", "--config=/etc/weft/weftd.toml", "--check"];

async fn all_ready<'a>(release: &'a Release, specs: &[Value]) -> Vec<Pod<'a>> {
    let mut pods = Vec::new();
    for spec in specs {
        pods.push(Pod::ready(release, spec).await);
    }
    pods
}

fn lock_limit(metrics: String) -> f64 {
    Metrics(metrics).value("weft_process_locked_memory_limit_bytes", &[]).unwrap()
}

/// A node's sysfs, with one InfiniBand adapter.
fn node_with_a_device() -> Sysfs {
    let sysfs = Sysfs::new();
    sysfs.add("mlx5_0");
    sysfs.offer_verbs("mlx5_0", "uverbs0");
    sysfs.offer_umad("mlx5_0", "umad0");
    sysfs.complete_for_libibumad("mlx5_0");
    sysfs
}

/// IPC_LOCK lifts no limit in a user namespace, so this container is not on one of the lab's nodes.
#[tokio::test]
#[ignore = "needs the image"]
async fn the_launcher_lifts_the_limit_on_locked_memory_and_a_check_beside_the_daemon_knows() {
    // Locked memory is judged only on a node with a device, so the check gets a made-up one.
    let (host, sysfs, run) = (Host::new().await, node_with_a_device(), TempDir::new().unwrap());
    compile("made_up_verbs.c", &sysfs.root().join("verbs.so"), &[]).await;
    let mut container = Container::new(&host).await;
    container.identity.capabilities.push("IPC_LOCK".into());
    container.variables.push("WEFT_STATE_DIR=/run/state".into());
    for (source, target) in [(sysfs.root(), "/made-up"), (run.path(), "/run")] {
        fs::set_permissions(source, Permissions::from_mode(0o1777)).unwrap();
        container.mounts.push(Mount {
            source: source.into(),
            target: target.into(),
            read_only: false,
        });
    }
    let address = format!("{}:9460", host.address);
    let words = LAUNCHER.into_iter().chain(["weftd", "--http", &address]).map(String::from);
    let daemon = container.start(&words.collect::<Vec<_>>()).await;
    assert_eq!(lock_limit(http::get(&address, "/metrics").await.1), f64::INFINITY);

    let preload = ["busybox", "env", "LD_PRELOAD=/made-up/verbs.so", "MADE_UP_SYSFS=/made-up"];
    let check = [&preload[..], &["weftd", "--check", "--set=sysfs=/made-up"]].concat();
    let shown = container.exec(&daemon, &check).await.succeeded();
    assert!(shown.contains("ok: locked memory") && !shown.contains("memlock."), "{shown}");
    // In a container with no such daemon, the limit is real.
    container.run(&check).await.failed(1, "memlock.too_low");
}

/// In both of the manual's ways.
async fn assert_a_backup_can_be_fetched(release: &Release, pod: &Pod<'_>) {
    let folder = TempDir::new().unwrap();
    let copy = folder.path().join("backup.db");
    pod.weftctl(&["backup", "/tmp/backup.db"]).await;
    release.kubectl(&["cp", &format!("{}:/tmp/backup.db", pod.name), copy.to_str().unwrap()]).await;
    assert!(fs::read(copy).unwrap().starts_with(b"SQLite format 3"));
    assert!(pod.weftctl(&["backup", "-"]).await.starts_with("SQLite format 3"));
}

/// The contents of the chart's Secrets.
async fn secrets(release: &Release) -> Vec<Value> {
    let all = release.get("secrets").await;
    let own = items(&all["items"]).iter().filter(|it| it["type"] != "helm.sh/release.v1");
    own.map(|secret| secret["data"].clone()).collect()
}

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn the_defaults_give_a_secured_fleet_that_keeps_its_keys_and_state_through_an_upgrade() {
    let release = Release::prepare("host", "privileged").await;
    // The pod that stays Pending on `no-plugin` counts as unavailable, so the others go one at a time.
    let flags = ["--set=clients.viewer={view},config.mesh.refresh=1s,maxUnavailable=2"];
    release.helm("install", &flags).await.succeeded();
    let specs = release.placed_on(&RDMA_NODES).await;
    assert_eq!(specs[0]["spec"]["hostNetwork"], true);
    assert_eq!(strings(&specs[0]["spec"]["containers"][0]["command"])[..3], LAUNCHER);
    let (one, two) = tokio::join!(Pod::ready(&release, &specs[0]), Pod::ready(&release, &specs[1]));

    let status = one.status(["Uid", "NoNewPrivs", "CapPrm"]).await;
    assert_eq!(status, ["65532", "1", "0000000000004000"]);
    assert_eq!(one.get("http", "/").await.0, 404);
    let state = on_node("rdma-1", "/var/lib/weft-host-weft");
    assert_eq!(state.metadata().unwrap().mode() & 0o777, 0o700);
    let log = release.kubectl(&["logs", &one.name]).await;
    assert!(!log.is_empty() && !log.contains("every user"), "the cluster key is public: {log}");
    let shown = one.exec(&CHECK).await.succeeded();
    assert!(shown.contains(&format!("[{}]:7461", one.address)), "{shown}");
    assert_a_backup_can_be_fetched(&release, &one).await;

    eventually("the mesh to find its peer", async || {
        one.weftctl(&["peer", "list"]).await.contains("rdma-2").then_some(())
    })
    .await;
    one.weftctl(&["message", "send", "rdma-2", "--text", "hello"]).await;
    assert_eq!(two.weftctl(&["message", "recv"]).await, "hello");

    let far = format!("--server={}.weft.host.svc.cluster.local", two.address.replace('.', "-"));
    let create = [&far, "listener", "create", "kept", "127.0.0.1:7471"];
    assert_eq!(one.exec(&["weftctl", &far, "status"]).await.code, Some(1));
    let by_address = ["-s", &two.address, "--server-name=weft.host.svc.cluster.local", "status"];
    {
        let viewer = one.client("weft-client-viewer").await;
        assert!(viewer(&by_address).await.succeeded().contains("rdma-2"));
        viewer(&create).await.failed(1, "access.admin");
    }
    one.client("weft-client-admin").await(&create).await.succeeded();

    let before = secrets(&release).await;
    assert_eq!(before.len(), 5);
    // The init container cannot look into a private folder, such as a disk of its own has.
    two.exec(&["busybox", "mkdir", "-m", "700", "/var/lib/weft/lost+found"]).await.succeeded();
    let changed = "--set=config.history.max_events=2000000,statusPage=true";
    two.ends_through(release.helm("upgrade", &[flags[0], changed])).await.succeeded();
    assert!(secrets(&release).await == before, "the upgrade changed a key");
    let next = release.placed_on(&RDMA_NODES).await;
    assert_ne!(next[1]["metadata"]["uid"], specs[1]["metadata"]["uid"]);
    let mut pods = all_ready(&release, &next).await;
    let two = &pods[1];
    assert!(two.weftctl(&["listener", "list"]).await.contains("kept"));
    assert_eq!(two.get("http", "/").await.0, 403, "the page needs a certificate");
    let created = |pod: &Pod| pod.object["metadata"]["creationTimestamp"].to_string();
    pods.sort_by_key(created);
    let started =
        &pods[0].object["status"]["containerStatuses"][0]["state"]["running"]["startedAt"];
    let (started, replaced) = (started.to_string(), created(&pods[1]));
    assert!(started <= replaced, "both pods were replaced at once");
    release.uninstall().await;
}

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn the_service_lists_pods_that_are_not_ready_so_that_the_mesh_finds_them() {
    let release = Release::prepare("unready", "privileged").await;
    let flags =
        "--set=tls.existingSecret=missing,ports.grpc=8470,ports.messaging=8471,ports.http=8472";
    release.helm("install", &[flags]).await.succeeded();
    eventually("the service's endpoints", async || {
        let ready = "--output=jsonpath={.items[*].endpoints[*].conditions.ready}";
        (release.kubectl(&["get", "endpointslices", ready]).await == "true true").then_some(())
    })
    .await;
    release.uninstall().await;
}

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn on_a_secondary_network_a_listener_takes_that_interface() {
    let release = Release::prepare("secondary", "privileged").await;
    let example =
        format!("--values={}", file("deploy/helm/examples/secondary-network.yaml").display());
    release.helm("install", &[&example]).await.succeeded();
    let specs = release.placed_on(&RDMA_NODES).await;
    assert!(specs[0]["spec"]["hostNetwork"].is_null());
    let pod = Pod::ready(&release, &specs[0]).await;
    assert!(pod.weftctl(&["listener", "list"]).await.contains("198.51.100.1:7471"));

    // Root takes the state over, and a new name gets a new certificate from the same authority.
    let changed = "--set=user=0,tls.extraNames={*.nodes.test},maxUnavailable=3";
    pod.ends_through(release.helm("upgrade", &[&example, changed])).await.succeeded();
    let pod = Pod::ready(&release, &release.placed_on(&RDMA_NODES).await[0]).await;
    assert_eq!(pod.status(["Uid", "CapPrm"]).await, ["0", "0000000000004000"]);
    let status = ["-s", &pod.address, "--server-name=rdma-1.nodes.test", "status"];
    pod.client("weft-client-admin").await(&status).await.succeeded();
    release.uninstall().await;
}

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn sockets_mode_runs_on_every_node_of_a_restricted_namespace_with_existing_secrets() {
    let release = Release::prepare("sockets", "restricted").await;
    let key = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let (certificate, private) = (key.cert.pem(), key.signing_key.serialize_pem());
    let literals = [("ca.crt", &certificate), ("tls.crt", &certificate), ("tls.key", &private)]
        .map(|(name, pem)| format!("--from-literal={name}={pem}"));
    let [ca, cert, private] = &literals;
    let cluster_key = "--from-literal=cluster.key=77 a-secret-a-secret-a-secret-a-secret";
    release.kubectl(&["create", "secret", "generic", "ours", ca, cert, private, cluster_key]).await;

    // No other test has running pods on these two nodes.
    let sysfs = node_with_a_device();
    for node in &ALL_NODES[..2] {
        symlink(sysfs.root(), on_node(node, ".sysfs")).unwrap();
    }
    let flags = "--set=mode=sockets,tls.existingSecret=ours,clusterKey.existingSecret=ours";
    let client = "--set=clients.admin=null,clients.localhost={view},config.mesh.refresh=1s";
    release.helm("install", &[flags, client]).await.succeeded();
    assert_eq!(secrets(&release).await.len(), 1);
    let specs = release.placed_on(&ALL_NODES).await;
    let [other, pod, ..] = &all_ready(&release, &specs).await[..] else { unreachable!() };
    assert_eq!(pod.status(["CapBnd"]).await, ["0000000000000000"]);
    assert_eq!(lock_limit(pod.get("http", "/metrics").await.1), f64::from(LOCK_LIMIT));
    // As through `kubectl port-forward`.
    let ours = pod.client("ours").await;
    let status = ours(&["--server=localhost", "status"]).await;
    assert!(status.succeeded().contains("plain"));
    assert!(pod.get("http", "/metrics").await.1.contains("\"77\""));

    // The pods see a device that they cannot open, and that is nobody's fault.
    let nodes = format!("--nodes={},{}", pod.address, other.address);
    let mesh = eventually("probes in both directions, and no suspects", async || {
        let words = [&nodes, "--server-name=localhost", "mesh", "--paths"];
        let mesh = ours(&words).await;
        let has_path = |from| mesh.stdout.lines().any(|line| line.starts_with(from));
        // A pod is in DNS before it answers, so it can be a suspect at first.
        let is_clear = mesh.stdout.contains("No suspects.");
        (has_path("plain ") && has_path("no-plugin ") && is_clear).then_some(mesh)
    });
    let mesh = mesh.await.succeeded();
    assert!(!mesh.contains("mlx5_0"), "{mesh}");
    let diagnosis: Value =
        serde_json::from_str(&pod.weftctl(&["-o=json", "doctor"]).await).unwrap();
    let is_of_device = |finding: &Value| finding.to_string().contains("mlx5_0");
    assert!(!items(&diagnosis["findings"]).iter().any(is_of_device), "{diagnosis:#}");
    assert!(items(&diagnosis["passed"]).iter().any(is_of_device), "{diagnosis:#}");
    pod.exec(&CHECK).await.succeeded();

    release.helm("upgrade", &[flags, "--set=image.tag=next,maxUnavailable=4"]).await.succeeded();
    let next = release.placed_on(&ALL_NODES).await;
    assert_eq!(next[0]["spec"]["containers"][0]["image"], "localhost/weft:next");
    all_ready(&release, &next).await;
    release.uninstall().await;
}

#[tokio::test]
#[ignore = "needs the Kubernetes lab"]
async fn a_pod_that_serves_ibacms_socket_is_replaced_only_when_deleted() {
    let release = Release::prepare("ibacm", "privileged").await;
    // Another test has the nodes' usual ports.
    let ports = "--set=ports.grpc=8460,ports.messaging=8461,ports.http=8462";
    let flags = [ports, "--set=ibacm.enabled=true,config.simulated_subnet.hosts=16"];
    release.helm("install", &flags).await.succeeded();
    let specs = release.placed_on(&RDMA_NODES).await;
    let pod = Pod::ready(&release, &specs[0]).await;
    let folder = on_node("rdma-1", "/run/weft-ibacm");
    let socket = folder.join("ibacm.sock");
    assert_eq!([&folder, &socket].map(|it| it.metadata().unwrap().mode() & 0o777), [0o755, 0o666]);
    Client::connect(&socket).assert_served(7).await;

    release.helm("upgrade", &[ports, flags[1], "--set=config.sa.depth=4"]).await.succeeded();
    let status = &release.observed().await["status"];
    assert!(status["updatedNumberScheduled"].is_null(), "{status}");
    let same = release.get(&format!("pod/{}", pod.name)).await;
    assert!(same["metadata"]["deletionTimestamp"].is_null());

    pod.ends_through(release.kubectl(&["delete", "pods", "--all", "--wait=false"])).await;
    Pod::ready(&release, &release.placed_on(&RDMA_NODES).await[0]).await;
    Client::connect(&socket).assert_served(8).await;
    release.uninstall().await;
}
