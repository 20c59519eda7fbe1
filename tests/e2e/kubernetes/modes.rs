//! Each mode is installed, run, upgraded and uninstalled.

use std::{
    fs::{self, DirBuilder, Permissions},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown},
};

use serde_json::Value;
use tempfile::TempDir;

use super::{
    cluster::{ALL_NODES, RDMA_NODES, Release, file},
    kubelet::{Pod, on_node},
};
use crate::{
    acm::client::Client,
    harness::{
        Finished, Sysfs, compile,
        container::{LAUNCHER, LOCK_LIMIT, Mount, items, strings},
        eventually,
    },
};

const CHECK: [&str; 3] = ["weftd", "--config=/etc/weft/weftd.toml", "--check"];

/// Runs weftctl in `pod`'s network, with the certificate in that Secret.
async fn as_client(release: &Release, pod: &Pod, secret: &str, args: &[&str]) -> Finished {
    let folder = TempDir::new().unwrap();
    for key in ["ca.crt", "tls.crt", "tls.key"] {
        fs::write(folder.path().join(key), release.secret(secret, key).await).unwrap();
    }
    let mut container = pod.container.clone();
    let source = folder.path().into();
    container.mounts.push(Mount { source, target: "/client".into(), read_only: true });
    let tls = ["--ca=/client/ca.crt", "--cert=/client/tls.crt", "--key=/client/tls.key"];
    container.weftctl(&[&tls, args].concat()).await
}

/// What cluster DNS would make of the service's endpoints, once it has `count` of them.
async fn names_of_service(release: &Release, count: usize) -> String {
    let service = format!("weft.{}.svc.cluster.local", release.namespace);
    eventually("the service's endpoints", async || {
        let slices = release.get("endpointslices").await;
        let endpoints = items(&slices["items"]).iter().flat_map(|it| items(&it["endpoints"]));
        let listed = endpoints.filter(|it| it["conditions"]["ready"] == true);
        let lines: Vec<_> = listed
            .flat_map(|it| strings(&it["addresses"]))
            .map(|ip| format!("{ip} {service}\n{ip} {}.{service}\n", ip.replace('.', "-")))
            .collect();
        (lines.len() == count).then(|| lines.concat())
    })
    .await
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

/// Locked memory is judged only on a node with a device, so the check gets a made-up one.
async fn assert_check_sees_the_daemons_settings_and_limit(pod: &Pod) {
    let (sysfs, mut container) = (node_with_a_device(), pod.container.clone());
    compile("made_up_verbs.c", &sysfs.root().join("verbs.so"), &[]).await;
    fs::set_permissions(sysfs.root(), Permissions::from_mode(0o777)).unwrap();
    let source = sysfs.root().into();
    container.mounts.push(Mount { source, target: "/made-up".into(), read_only: false });
    let preload = ["busybox", "env", "LD_PRELOAD=/made-up/verbs.so", "MADE_UP_SYSFS=/made-up"];
    let check = [&preload[..], &CHECK, &["--set=sysfs=/made-up"]].concat();

    let shown = container.exec(&pod.process, &check).await.succeeded();
    assert!(shown.contains(&format!("[{}]:7461", pod.host.address)), "{shown}");
    assert!(shown.contains("ok: locked memory") && !shown.contains("memlock."), "{shown}");
    // In a container with no such daemon, the limit is real.
    container.run(&check).await.failed(1, "memlock.too_low");
}

/// Both as the manual says, and with the commands that `kubectl cp` runs.
async fn assert_a_backup_can_be_fetched(pod: &Pod) {
    let fetch = "weftctl backup - | head -c 15; weftctl backup /tmp/backup.db >&2
                 tar cf - /tmp/backup.db | tar xOf - | head -c 15; rm /tmp/backup.db";
    let heads = pod.container.exec(&pod.process, &["sh", "-ec", fetch]).await.succeeded();
    assert_eq!(heads, "SQLite format 3".repeat(2));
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
    let flags = ["--set=clients.viewer={view},config.mesh.refresh=1s"];
    release.helm("install", &flags).await.succeeded();
    let specs = release.placed_on(&RDMA_NODES).await;
    assert_eq!(specs[0]["spec"]["hostNetwork"], true);
    assert_eq!(strings(&specs[0]["spec"]["containers"][0]["command"])[..3], LAUNCHER);
    let (one, two) = tokio::join!(Pod::start(&release, &specs[0]), Pod::start(&release, &specs[1]));

    let status = ["Uid", "NoNewPrivs", "CapPrm"].map(|field| one.process.status(field));
    assert_eq!(status, ["65532", "1", "0000000000004000"]);
    assert_eq!(one.lock_limit().await, f64::INFINITY);
    assert_eq!(one.get("http", "/").await.0, 404);
    let state = on_node(&release, "rdma-1", "/var/lib/weft-host-weft");
    assert_eq!(state.metadata().unwrap().mode() & 0o777, 0o700);
    assert!(!one.process.log().contains("every user"), "the cluster key is public");
    assert_check_sees_the_daemons_settings_and_limit(&one).await;
    assert_a_backup_can_be_fetched(&one).await;

    // Neither pod has been reported ready, and the mesh must find them all the same.
    let names = names_of_service(&release, 2).await;
    one.host.set_names(&names);
    eventually("the mesh to find its peer", async || {
        one.weftctl(&["peer", "list"]).await.contains("rdma-2").then_some(())
    })
    .await;
    one.weftctl(&["message", "send", "rdma-2", "--text", "hello"]).await;
    assert_eq!(two.weftctl(&["message", "recv"]).await, "hello");

    let far =
        format!("--server={}.weft.host.svc.cluster.local", two.host.address.replace('.', "-"));
    let create = [&far, "listener", "create", "kept", "127.0.0.1:7471"];
    assert_eq!(one.container.weftctl(&[&far, "status"]).await.code, Some(1));
    let by_address =
        ["-s", &two.host.address, "--server-name=weft.host.svc.cluster.local", "status"];
    let viewed = as_client(&release, &one, "weft-client-viewer", &by_address).await;
    assert!(viewed.succeeded().contains("rdma-2"));
    as_client(&release, &one, "weft-client-viewer", &create).await.failed(1, "access.admin");
    as_client(&release, &one, "weft-client-admin", &create).await.succeeded();

    let before = secrets(&release).await;
    assert_eq!(before.len(), 5);
    tokio::join!(one.process.stop(), two.process.stop());
    // The init container cannot look into a private folder, such as a disk of its own has.
    let private = on_node(&release, "rdma-2", "/var/lib/weft-host-weft/lost+found");
    DirBuilder::new().mode(0o700).create(&private).unwrap();
    chown(&private, Some(65532), None).unwrap();
    let changed = "--set=config.history.max_events=2000000,statusPage=true";
    release.helm("upgrade", &[flags[0], changed]).await.succeeded();
    assert!(secrets(&release).await == before, "the upgrade changed a key");
    let next = release.placed_on(&RDMA_NODES).await;
    assert_ne!(next[1]["metadata"]["uid"], specs[1]["metadata"]["uid"]);
    let two = Pod::start(&release, &next[1]).await;
    assert!(two.weftctl(&["listener", "list"]).await.contains("kept"));
    assert_eq!(two.get("http", "/").await.0, 403, "the page needs a certificate");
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
    let pod = Pod::start(&release, &specs[0]).await;
    assert!(pod.weftctl(&["listener", "list"]).await.contains("198.51.100.1:7471"));
    pod.process.stop().await;

    // Root takes the state over, and a new name gets a new certificate from the same authority.
    let changed = "--set=user=0,tls.extraNames={*.nodes.test}";
    release.helm("upgrade", &[&example, changed]).await.succeeded();
    let pod = Pod::start(&release, &release.placed_on(&RDMA_NODES).await[0]).await;
    assert_eq!(["Uid", "CapPrm"].map(|it| pod.process.status(it)), ["0", "0000000000004000"]);
    pod.host.set_names(&format!("{} rdma-1.nodes.test\n", pod.host.address));
    let status = ["--server=rdma-1.nodes.test", "status"];
    as_client(&release, &pod, "weft-client-admin", &status).await.succeeded();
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

    let flags = "--set=mode=sockets,tls.existingSecret=ours,clusterKey.existingSecret=ours";
    let client = "--set=clients.admin=null,clients.localhost={view},config.mesh.refresh=1s";
    release.helm("install", &[flags, client]).await.succeeded();
    assert_eq!(secrets(&release).await.len(), 1);
    let (specs, sysfs) = (release.placed_on(&ALL_NODES).await, node_with_a_device());
    let source = sysfs.root().join("class");
    let device = [Mount { source, target: "/sys/class".into(), read_only: true }];
    let start = |at: usize| Pod::start_with(&release, &specs[at], &device);
    let (pod, other) = tokio::join!(start(1), start(2));
    assert_eq!(pod.process.status("CapBnd"), "0000000000000000");
    assert_eq!(pod.lock_limit().await, f64::from(LOCK_LIMIT));
    // As through `kubectl port-forward`.
    let status = as_client(&release, &pod, "ours", &["--server=localhost", "status"]).await;
    assert!(status.succeeded().contains("plain"));
    assert!(pod.get("http", "/metrics").await.1.contains("\"77\""));

    // The pods see a device that they cannot open, and that is nobody's fault.
    let names = names_of_service(&release, 2).await;
    pod.host.set_names(&names);
    other.host.set_names(&names);
    let nodes = format!("--nodes={},{}", pod.host.address, other.host.address);
    let mesh = eventually("probes in both directions", async || {
        let words = [&nodes, "--server-name=localhost", "mesh", "--paths"];
        let mesh = as_client(&release, &pod, "ours", &words).await;
        let has_path = |from| mesh.stdout.lines().any(|line| line.starts_with(from));
        (has_path("plain ") && has_path("rdma-1 ")).then_some(mesh)
    });
    let mesh = mesh.await.succeeded();
    assert!(mesh.contains("No suspects.") && !mesh.contains("mlx5_0"), "{mesh}");
    let diagnosis: Value =
        serde_json::from_str(&pod.weftctl(&["-o=json", "doctor"]).await).unwrap();
    let is_of_device = |finding: &Value| finding.to_string().contains("mlx5_0");
    assert!(!items(&diagnosis["findings"]).iter().any(is_of_device), "{diagnosis:#}");
    assert!(items(&diagnosis["passed"]).iter().any(is_of_device), "{diagnosis:#}");
    pod.container.exec(&pod.process, &CHECK).await.succeeded();

    release.helm("upgrade", &[flags, "--set=image.tag=next"]).await.succeeded();
    let next = release.placed_on(&ALL_NODES).await;
    assert_eq!(next[0]["spec"]["containers"][0]["image"], "localhost/weft:next");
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
    let pod = Pod::start(&release, &specs[0]).await;
    let folder = on_node(&release, "rdma-1", "/run/weft-ibacm");
    let socket = folder.join("ibacm.sock");
    assert_eq!([&folder, &socket].map(|it| it.metadata().unwrap().mode() & 0o777), [0o755, 0o666]);
    Client::connect(&socket).assert_served(7).await;

    release.helm("upgrade", &[ports, flags[1], "--set=config.sa.depth=4"]).await.succeeded();
    let status = &release.observed().await["status"];
    assert!(status["updatedNumberScheduled"].is_null(), "{status}");
    let same =
        release.get(&format!("pod/{}", specs[0]["metadata"]["name"].as_str().unwrap())).await;
    assert!(same["metadata"]["deletionTimestamp"].is_null());

    pod.process.stop().await;
    release.kubectl(&["delete", "pods", "--all", "--wait=false"]).await;
    let _pod = Pod::start(&release, &release.placed_on(&RDMA_NODES).await[0]).await;
    Client::connect(&socket).assert_served(8).await;
    release.uninstall().await;
}
