//! One test's own OpenSM and simulated fabric.

use std::{
    collections::HashMap,
    ffi::OsString,
    fs, process,
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tempfile::TempDir;
use weft_proto::v1::Path;

use crate::harness::{Builder, Daemon, command, eventually, in_time, run};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/lab/ib-fabric");
/// A second partition, so that a path's P_Key is more than a constant.
const PARTITIONS: &str = "Default=0x7fff : ALL=full;\nJobs=0x0123 : ALL=full;\n";

/// Host `hN`'s GID.
pub(crate) fn gid(host: u32) -> String {
    format!("fe80::10:{:x}", 1 + 2 * host)
}

/// The subnet manager runs on `h0`, and weftd on `h5`. Dropping it takes the fabric down.
pub(crate) struct Fabric(TempDir);

impl Fabric {
    pub(crate) async fn up(spines: u32, leaves: u32, hosts_per_leaf: u32) -> Self {
        Self::with_partitions([spines, leaves, hosts_per_leaf], PARTITIONS).await
    }

    /// `shape` is the numbers of spines, of leaves and of hosts on each leaf.
    pub(super) async fn with_partitions(shape: [u32; 3], partitions: &str) -> Self {
        let fabric = Self(tempfile::Builder::new().prefix("weft-fabric-").tempdir().unwrap());
        fs::write(fabric.0.path().join("partitions"), partitions).unwrap();
        let [spines, leaves, hosts] = shape.map(|n| n.to_string());
        fabric.script(&["up", &spines, &leaves, &hosts]).await;
        fabric
    }

    /// Runs the lab's script. Every subnet manager that it starts has the same partitions.
    pub(super) async fn script(&self, words: &[&str]) {
        let (folder, mut script) = (self.0.path(), command(SCRIPT));
        script.arg(folder).args(words).env("PARTITIONS", folder.join("partitions"));
        run(&mut script).await.succeeded();
    }

    pub(super) async fn daemon(&self) -> Daemon {
        self.builder().start().await
    }

    /// Its timeout is long, so that a busy machine causes no retries.
    pub(crate) fn builder(&self) -> Builder {
        self.with_defaults().set("sa.timeout", "60s")
    }

    pub(super) fn with_defaults(&self) -> Builder {
        let prefix: [OsString; 4] =
            [SCRIPT.into(), self.0.path().into(), "run".into(), "h5".into()];
        Daemon::builder().prefix(prefix)
    }

    /// Gives ibsim a command, which takes effect soon after this returns.
    pub(crate) async fn console(&self, line: &str) {
        self.script(&["console", line]).await;
    }

    pub(super) async fn stall_subnet_manager(&self) {
        self.stall("sm0").await;
    }

    pub(super) async fn stall_standby(&self) {
        self.stall("sm1").await;
    }

    /// Returns once every thread has stopped: until then, one of them may still answer.
    async fn stall(&self, name: &str) {
        let pid = self.pid(name);
        kill(pid, Signal::SIGSTOP).unwrap();
        eventually("OpenSM to stop", async || {
            let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
            let mut states =
                threads.map(|thread| fs::read_to_string(thread?.path().join("status")));
            states.all(|state| state.is_ok_and(|state| state.contains("T (stopped)"))).then_some(())
        })
        .await;
    }

    pub(super) fn resume_subnet_manager(&self) {
        kill(self.pid("sm0"), Signal::SIGCONT).unwrap();
    }

    pub(super) fn resume_standby(&self) {
        kill(self.pid("sm1"), Signal::SIGCONT).unwrap();
    }

    /// Starts a second subnet manager on `host`, which waits for the first to die.
    pub(super) async fn start_standby(&self, host: u32) {
        let words = ["sm", "sm1", &format!("h{host}"), "1"];
        run(command(SCRIPT).arg(self.0.path()).args(words)).await.succeeded();
    }

    pub(crate) async fn kill_master(&self) {
        run(command(SCRIPT).arg(self.0.path()).args(["kill", "sm0"])).await.succeeded();
    }

    /// Starts the first subnet manager again on `host`, in the slot of ibsim's that it had.
    pub(crate) async fn start_master(&self, host: u32) {
        self.console("X 0").await;
        self.script(&["sm", "sm0", &format!("h{host}"), "5"]).await;
    }

    /// Waits for these words in the standby's log, and gives the time to within 10 ms.
    pub(super) async fn standby_logs(&self, words: &str) -> Instant {
        let log = self.0.path().join("sm1/log");
        in_time(words, async {
            while !fs::read_to_string(&log).unwrap().contains(words) {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            Instant::now()
        })
        .await
    }

    /// Starts the subnet manager again, with other LIDs for these hosts in its table.
    pub(super) async fn move_lids(&self, moves: &[(u32, u32)]) {
        let table = self.0.path().join("sm0/guid2lid");
        let guid = |host: u32| format!("{:#018x}", 0x10_0001 + 2 * host);
        let is_moved = |line: &&str| moves.iter().any(|&(host, _)| line.starts_with(&guid(host)));
        let old = eventually("OpenSM's table of LIDs", async || {
            let table = fs::read_to_string(&table).ok();
            table.filter(|table| table.lines().filter(is_moved).count() == moves.len())
        });
        let old = old.await;
        self.script(&["kill", "sm0"]).await;
        let mut new: String = old.split_inclusive('\n').filter(|line| !is_moved(line)).collect();
        for &(host, lid) in moves {
            new += &format!("{} {lid:#06x} {lid:#06x}\n\n", guid(host));
        }
        fs::write(&table, new).unwrap();
        self.start_master(0).await;
    }

    pub(super) fn folder(&self) -> &std::path::Path {
        self.0.path()
    }

    fn pid(&self, name: &str) -> Pid {
        let pid = fs::read_to_string(self.0.path().join(format!("{name}.pid"))).unwrap();
        Pid::from_raw(pid.trim().parse().unwrap())
    }

    /// The path that the stock `saquery` reports.
    pub(super) async fn saquery(&self, source: u32, destination: u32, pkey: Option<u32>) -> Path {
        let mut saquery = command(SCRIPT);
        saquery.arg(self.0.path()).args(["run", "h5", "saquery", "-p", "-t", "60000"]);
        saquery.args(["--slid", &source.to_string(), "--dlid", &destination.to_string()]);
        saquery.args(pkey.iter().flat_map(|pkey| ["--pkey".into(), pkey.to_string()]));
        let dump = run(&mut saquery).await.succeeded();

        // With several paths, the first is the one that the SA prefers.
        let lines = dump.lines().rev().filter_map(|line| line.trim().split_once('.'));
        let fields: HashMap<_, _> =
            lines.map(|(name, rest)| (name, rest.trim_matches('.'))).collect();
        let number = |name: &str| match fields[name].strip_prefix("0x") {
            Some(digits) => u32::from_str_radix(digits, 16).unwrap(),
            None => fields[name].parse().unwrap(),
        };
        let without_selector = |name| number(name) & 0x3f;
        assert_eq!(without_selector("rate"), 3, "ibsim's links run at 10 Gb/s");
        Path {
            source_gid: fields["sgid"].into(),
            destination_gid: fields["dgid"].into(),
            source_lid: number("slid"),
            destination_lid: number("dlid"),
            pkey: number("pkey"),
            service_level: number("sl"),
            mtu: 128 << without_selector("mtu"),
            rate_mbps: 10_000,
            rate_code: without_selector("rate"),
            packet_lifetime: without_selector("pkt_life"),
            reversible: number("num_path_revers") & 0x80 != 0,
            traffic_class: number("tclass"),
            flow_label: number("hop_flow_raw") >> 8 & 0xf_ffff,
            hop_limit: number("hop_flow_raw") & 0xff,
            qos_class: number("qos_class"),
            service_id: number("service_id").into(),
            preference: number("preference"),
        }
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        let _ = process::Command::new(SCRIPT).arg(self.0.path()).arg("down").status();
    }
}
