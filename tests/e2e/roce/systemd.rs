//! The package's units, udev rule and scripts, under a real systemd.

use std::{fs, os::unix::fs::MetadataExt};

use weft_proto::v1::Listener;

use super::{here, ibacm::Job};
use crate::{
    acm::{Site, gid},
    harness::{
        binary, command, eventually,
        peer::{self, HERE, THERE},
        run,
    },
};

const LAB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/lab/systemd");
const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/debian");
const OPENIBD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/lab/openibd");

/// Runs a shell command as root, beside that systemd.
async fn managed(line: &str) -> String {
    let line = format!("export DPKG_MAINTSCRIPT_PACKAGE=weft; {line}");
    let finished = run(command(LAB).args(["run", &line])).await;
    let log = fs::read_to_string("/run/weft-lab.log").unwrap_or_default();
    assert_eq!(finished.code, Some(0), "{line}: {finished:#?}\n{log}");
    finished.stdout
}

/// Reloads the drivers in each way that openibd offers. `ping` is a command that needs verbs.
async fn reload_drivers(job: &mut Job, ping: &str) {
    let refusal =
        async |before: &str| managed(&format!("{before}; ! {OPENIBD} restart 2>&1")).await;
    // Without the hook, a weftd that has used a device keeps the drivers loaded.
    assert_eq!(managed(ping).await.trim(), "ping");
    let hook = "/etc/infiniband/pre-stop-hook.sh";
    assert_eq!(refusal(&format!("chmod -x {hook}")).await, "in use by: weftd\n");

    // openibd gives up after weftd has exited, and runs no hook that could start it.
    let in_use = refusal(&format!("chmod +x {hook}; exec 9</dev/infiniband/uverbs0")).await;
    assert!(in_use.starts_with("in use by: ") && !in_use.contains("weftd"), "{in_use}");
    job.assert_has_route().await;

    // A call in the middle waits for the next weftd, and does not start it early.
    let restart = format!(
        "cd /etc/infiniband
         echo 'until weftctl status; do sleep 1; done >/dev/null 2>&1 & echo $! >/run/caller' >post-stop-hook.sh
         echo 'systemctl show --value -p MainPID weftd' >post-start-hook.sh
         chmod +x post-*; {OPENIBD} restart; rm post-*
         tail --pid=$(cat /run/caller) -f /dev/null"
    );
    assert_eq!(managed(&restart).await, "0\n");
    job.assert_has_route().await;
    assert_eq!(managed(ping).await.trim(), "ping");

    managed(&format!("{OPENIBD} stop")).await;
    job.assert_has_route().await;
    assert!(!fs::exists("/sys/module/rdma_rxe").unwrap());
    managed("systemctl start openibd").await;
    assert_eq!(managed(ping).await.trim(), "ping");

    // systemd would start the unit again even if its stop had been refused.
    let device = || fs::metadata("/sys/class/infiniband/rxe0").unwrap().ino();
    let before = device();
    managed("systemctl restart openibd").await;
    assert_ne!(device(), before);
    job.assert_has_route().await;
    assert_eq!(managed(ping).await.trim(), "ping");
}

#[tokio::test]
#[ignore = "needs the Soft-RoCE lab"]
async fn the_hardened_unit_connects_over_verbs_and_a_job_outlives_upgrades_and_crashes() {
    let (_process, _, server) = peer::daemon().await;
    let (name, address) = ("echo".into(), format!("{THERE}:0"));
    let echo = server.listen(Listener { name, address, echo: true, ..Default::default() });
    let echo = echo.await.unwrap().address;
    here(&format!(
        "mkdir -p /etc/weft; cd /etc/weft
         echo '{HERE} sim0 1 default' >addresses; echo '192.0.2.9 {}' >hosts
         printf '%s\\n' simulated_subnet.hosts=16 acm.addresses_include_ips=true \
             'acm.addresses=\"/etc/weft/addresses\"' 'acm.hosts=\"/etc/weft/hosts\"' >weftd.toml",
        gid(9)
    ))
    .await;
    let _systemd = command(LAB).arg("boot").arg(binary("weftd").parent().unwrap()).spawn().unwrap();
    let booted = async || fs::exists("/run/weft-lab.ready").unwrap().then_some(());
    eventually("systemd to boot", booted).await;

    managed(&format!("{SCRIPTS}/postinst configure; systemctl is-active weftd")).await;
    assert!(!fs::exists("/run/ibacm-unix.sock").unwrap());
    managed("systemctl enable weftd-ibacm.socket; systemctl restart weftd").await;
    let main_pid = async || managed("systemctl show --value -p MainPID weftd").await;
    let first = main_pid().await;
    let status = managed(&format!("cat /proc/{}/status", first.trim())).await;
    for line in ["CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
        assert!(status.contains(line) && !status.contains("Uid:\t0"), "{status}");
    }
    let trace = "pid=$(systemctl show --value -p MainPID weft-tracer)
        until grep -q 'rdma_disconnect is' /run/weft-lab.log; do kill -0 $pid; sleep 0.2; done
        grep -c 'is attached' /run/weft-lab.log; stat -c '%U %a' /run/weft-tracer/events.sock";
    assert_eq!(managed(trace).await, "9\nweft 600\n");
    let ping = format!(
        "id=$(weftctl -o json connect {echo} --transport verbs | sed -n 's/.*\"id\": \"\\(.*\\)\".*/\\1/p')
         weftctl send \"$id\" --text ping >&2; weftctl recv \"$id\""
    );
    assert_eq!(managed(&ping).await.trim(), "ping");

    let site = Site::new();
    let mut job = Job::start(&site).await;
    job.assert_has_route().await;
    // A job that has ended leaves nothing in the store.
    let stored = async || {
        let count = managed("systemctl show --value -p NFileDescriptorStore weftd").await;
        count.trim().parse::<u32>().unwrap()
    };
    let before = stored().await;
    let mut short = Job::start(&site).await;
    short.assert_has_route().await;
    assert_eq!(stored().await, before + 1);
    drop(short);
    eventually("its connection to go", async || (stored().await == before).then_some(())).await;
    for signal in ["KILL", "TERM"] {
        let pid = main_pid().await;
        let pid = pid.trim();
        managed(&format!("kill -s {signal} {pid}; while [ -e /proc/{pid} ]; do sleep 0.1; done"))
            .await;
        job.assert_has_route().await;
    }
    let first = main_pid().await;
    managed(&format!("{SCRIPTS}/prerm upgrade 2; {SCRIPTS}/postrm upgrade 2")).await;
    managed(&format!("{SCRIPTS}/postinst configure 1")).await;
    assert_ne!(main_pid().await, first);
    job.assert_has_route().await;
    managed("systemctl reload weftd; systemctl restart weftd").await;
    job.assert_has_route().await;
    managed("grep -q 'with 1 from before the restart' /run/weft-lab.log").await;
    reload_drivers(&mut job, &ping).await;

    // A stop empties the store, so the job is not left waiting for a server that will not come.
    managed(&format!("{SCRIPTS}/prerm remove")).await;
    assert_ne!(job.route("192.0.2.9").await, Some(format!("LID 9, GID {}", gid(9))));
    assert!(!fs::exists("/run/ibacm-unix.sock").unwrap());
    managed("! systemctl is-active weft-tracer").await;
}
