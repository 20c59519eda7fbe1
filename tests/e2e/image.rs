//! The container image, and the Compose file that uses it.

use std::{
    fs,
    os::unix::fs::chown,
    path::{Path, PathBuf},
};

use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{
    command,
    container::{Container, Host, Mount, items, require_own_network, strings},
    eventually, http, run,
};

#[tokio::test]
#[ignore = "needs the image"]
async fn under_buildah_its_own_user_connects_sends_and_resolves_with_no_settings() {
    require_own_network();
    let job = r#"
        weftd --simulate-subnet 16 & trap "kill $!" EXIT
        until weftctl status >/dev/null 2>&1; do kill -0 $!; done
        weftctl listener create echo 127.0.0.1:7471 --echo --policy accept >/dev/null
        id=$(weftctl connect 127.0.0.1:7471 | busybox sed -n 's/^Connection  *//p')
        weftctl send "$id" --text 'there and back' >/dev/null
        echo "$(weftctl recv "$id"), as $(busybox whoami)"
        weftctl path resolve 9 --port sim0:1 >/dev/null
        ls /var/lib/weft/weft.db /run/weft/weftd.sock
        trap - EXIT; kill $!; wait $!"#;
    let buildah = async |words: &[&str]| run(command("buildah").args(words)).await.succeeded();
    let container = buildah(&["from", "--pull-never", "localhost/weft"]).await;
    let output = buildah(&["run", "--cap-drop=all", container.trim(), "sh", "-ec", job]).await;
    assert_eq!(output, "there and back, as weft\n/run/weft/weftd.sock\n/var/lib/weft/weft.db\n");
}

#[tokio::test]
#[ignore = "needs the image"]
async fn every_provider_that_libibverbs_is_told_of_can_be_loaded() {
    let host = Host::new().await;
    let container = Container::new(&host).await;
    let load = r#"
        for file in /etc/libibverbs.d/*.driver; do
            read -r _ name <"$file"
            /lib/*/ld-linux*.so* --list /usr/lib/*/libibverbs/lib"$name"-rdmav*.so >/dev/null
            echo "$name"
        done"#;
    let loaded = container.run(&["sh", "-ec", load]).await.succeeded();
    for provider in ["mlx5", "mlx4", "efa", "bnxt_re", "ionic", "irdma", "rxe"] {
        assert!(loaded.lines().any(|name| name == provider), "no {provider} in {loaded}");
    }
}

/// The other tests of verbs load this machine's rdma-core, and the image has a later one.
#[tokio::test]
#[ignore = "needs the image"]
async fn the_images_rdma_core_carries_a_connection_and_a_ping_on_soft_roce() {
    require_own_network();
    let job = r#"
        export WEFT_MESSAGING_ALLOW_UNAUTHENTICATED=true WEFT_HTTP_LISTEN=off
        weftd --peer-listen 192.0.2.1:7461 &
        weftd --peer-listen 192.0.2.1:7462 --name other --state-dir /tmp/other --grpc unix:/tmp/other/grpc &
        until [ -S /run/weft/weftd.sock ] && [ -S /tmp/other/grpc ]; do busybox sleep 1; done
        weftctl listener create echo 192.0.2.1:7471 --echo >/dev/null
        id=$(weftctl connect 192.0.2.1:7471 --transport verbs | busybox sed -n 's/^Connection  *//p')
        weftctl send "$id" --text 'there and back' >/dev/null
        echo "$(weftctl recv "$id") on verbs"
        weftctl peer add other 192.0.2.1:7462 >/dev/null
        until weftctl peer ping other | busybox grep rxe0; do busybox sleep 1; done"#;
    let root = std::env::var("WEFT_IMAGE_ROOT").unwrap();
    // The tracer runs as in the chart: root in weftd's group, without CAP_CHOWN.
    let job = format!(
        "{job}
        until busybox grep -q 'rdma_disconnect is' /tmp/tracer.log; do busybox sleep 1; done
        busybox grep -c 'is attached' /tmp/tracer.log | busybox sed 's/$/ hooks/'
        [ ! -w /run/weft-tracer/events.sock ] || echo 'its socket is open to weftd'"
    );
    let guest = format!(
        "cd '{root}'; for it in dev proc sys; do mkdir -p $it; mount --rbind /$it $it; done
         setpriv --regid=65532 --clear-groups --bounding-set=-all,+bpf,+perfmon,+sys_admin,+sys_chroot \
             /usr/sbin/chroot . /usr/bin/weft-tracer 2>tmp/tracer.log &
         env -i PATH=/usr/bin XDG_STATE_HOME=/var/lib XDG_RUNTIME_DIR=/run \
             /usr/sbin/chroot --userspec=65532:65532 . sh -ec '{}'",
        job.replace('\'', r"'\''")
    );
    let mut lab = command(Path::new(env!("CARGO_MANIFEST_DIR")).join("lab/roce-vm"));
    // The speed-ups of `roce-tests`, and its deadline, which allows for a boot on a busy machine.
    lab.env("LAB_CPU", "max,la57=off,erms=off,fsrm=off").env("LAB_APPEND", "norandmaps");
    let output = lab.env("LAB_TIMEOUT", "300").arg(guest).output().await.unwrap();
    let output = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.contains("there and back on verbs"), "{output}");
    assert!(output.contains("other answered over rxe0:1"), "{output}");
    assert!(output.contains("9 hooks") && output.contains("is open to weftd"), "{output}");
}

/// The services, as Compose itself reads them.
async fn services() -> Value {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy/container/compose.yaml");
    let mut compose = command("docker-compose");
    let text = run(compose.arg("-f").arg(file).args(["config", "--format=json"])).await.succeeded();
    // It leaves `$` escaped.
    serde_json::from_str::<Value>(&text.replace("$$", "$")).unwrap()["services"].take()
}

async fn container_of(service: &Value, host: &Host, volumes: &Path) -> Container {
    let mut container = Container::new(host).await;
    let user = Some(container.identity.user);
    let folder = |name: &str| -> PathBuf {
        let path = volumes.join(name);
        fs::create_dir_all(&path).and_then(|()| chown(&path, user, user)).unwrap();
        path
    };
    for volume in items(&service["volumes"]) {
        let source = folder(volume["source"].as_str().unwrap());
        let target: String = volume["target"].as_str().unwrap().into();
        // Docker gives an empty volume the owner that its folder has in the image.
        assert!(target == "/var/lib/weft" || volume["volume"]["nocopy"] == true, "{volume}");
        container.mounts.push(Mount { source, target, read_only: volume["read_only"] == true });
    }
    for tmpfs in strings(&service["tmpfs"]) {
        let (target, options) = tmpfs.split_once(':').unwrap();
        assert!(options.contains(&format!("uid={},", container.identity.user)), "{tmpfs}");
        let source = folder(&host.address);
        container.mounts.push(Mount { source, target: target.into(), read_only: false });
    }
    for (name, value) in service["environment"].as_object().into_iter().flatten() {
        container.variables.push(format!("{name}={}", value.as_str().unwrap()));
    }
    container
}

#[tokio::test]
#[ignore = "needs the image"]
async fn the_daemons_of_the_compose_file_share_a_key_and_can_be_scraped() {
    let (services, volumes) = (services().await, TempDir::new().unwrap());
    let hosts = [("alpha", Host::new().await), ("beta", Host::new().await)];
    let names: String = hosts.iter().map(|(name, it)| format!("{} {name}\n", it.address)).collect();

    let maker = container_of(&services["key"], &hosts[0].1, volumes.path()).await;
    let make_key = async || {
        maker.run(&strings(&services["key"]["entrypoint"])).await.succeeded();
        fs::read(volumes.path().join("key/cluster.key")).unwrap()
    };
    assert_eq!(make_key().await, make_key().await);

    let scraped = include_str!("../../deploy/container/prometheus.yml");
    let mut daemons = Vec::new();
    for (name, host) in &hosts {
        host.set_names(&names);
        let service = &services[name];
        let container = container_of(service, host, volumes.path()).await;
        let words = [container.entrypoint.clone(), strings(&service["command"])].concat();
        let running = container.start(&words).await;
        container.run(&strings(&service["healthcheck"]["test"])[1..]).await.succeeded();
        let port = &service["ports"][0]["target"];
        assert!(scraped.contains(&format!("\"{name}:{port}\"")));
        for path in ["/metrics", "/"] {
            assert_eq!(http::get(&format!("{}:{port}", host.address), path).await.0, 200);
        }
        daemons.push((container, running));
    }
    let [(alpha, _), (beta, _)] = &daemons[..] else { unreachable!() };
    eventually("the mesh to introduce them", async || {
        beta.weftctl(&["peer", "list"]).await.succeeded().contains("alpha").then_some(())
    })
    .await;
    beta.weftctl(&["message", "send", "alpha", "--text", "hello"]).await.succeeded();
    assert_eq!(alpha.weftctl(&["message", "recv"]).await.succeeded(), "hello");
}

#[tokio::test]
#[ignore = "needs the image"]
async fn the_compose_file_publishes_on_loopback_and_mounts_files_that_are_valid() {
    let services = services().await;
    for (name, service) in services.as_object().unwrap() {
        assert!(items(&service["ports"]).iter().all(|it| it["host_ip"] == "127.0.0.1"), "{name}");
        for bind in items(&service["volumes"]).iter().filter(|it| it["type"] == "bind") {
            assert!(Path::new(bind["source"].as_str().unwrap()).exists(), "{bind}");
        }
    }
    let folder = TempDir::new().unwrap();
    for file in items(&services["prometheus"]["volumes"]) {
        let name = file["target"].as_str().unwrap().strip_prefix("/etc/prometheus/").unwrap();
        fs::copy(file["source"].as_str().unwrap(), folder.path().join(name)).unwrap();
    }
    let mut promtool = command("promtool");
    promtool.args(["check", "config"]).arg(folder.path().join("prometheus.yml"));
    assert!(run(&mut promtool).await.succeeded().contains("1 rule files found"));
}
