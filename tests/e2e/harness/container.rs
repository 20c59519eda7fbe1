//! Runs the real image as a container runtime would, with namespaces, chroot and setpriv.
//! It needs root, the image of `tests/lab/image`, and a network namespace of its own.

use std::{
    env,
    fs::{self, File},
    path::PathBuf,
    sync::atomic::{AtomicU8, Ordering},
    thread,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::{
    process::{Child, Command},
    sync::OnceCell,
};

use super::{Finished, Namespace, command, eventually, run};

/// How the chart starts weftd where there is RDMA.
pub(crate) const LAUNCHER: [&str; 3] =
    ["setpriv-ipc-lock", "--inh-caps=+ipc_lock", "--ambient-caps=+ipc_lock"];
/// Far too little for one RDMA port, and what some runtimes give.
pub(crate) const LOCK_LIMIT: u32 = 65_536;

/// Who a container's process is. It can gain no privilege.
#[derive(Clone)]
pub(crate) struct Identity {
    pub(crate) user: u32,
    pub(crate) capabilities: Vec<String>,
}

impl Identity {
    /// Like runc, this keeps its capabilities up to the exec, and passes on none by itself.
    pub(crate) fn setpriv(&self) -> Vec<String> {
        let kept: String = self.capabilities.iter().map(|name| format!(",+{name}")).collect();
        let line = format!(
            "setpriv --reuid={0} --regid={0} --clear-groups --no-new-privs --inh-caps=-all \
             --bounding-set=-all{kept}",
            self.user
        );
        line.to_lowercase().split(' ').map(str::to_owned).collect()
    }
}

#[derive(Clone)]
pub(crate) struct Mount {
    pub(crate) source: PathBuf,
    pub(crate) target: String,
    pub(crate) read_only: bool,
}

/// A container whose own files are read-only.
#[derive(Clone)]
pub(crate) struct Container {
    pub(crate) identity: Identity,
    pub(crate) entrypoint: Vec<String>,
    /// Each is `NAME=VALUE`.
    pub(crate) variables: Vec<String>,
    pub(crate) mounts: Vec<Mount>,
    /// The process whose network it joins.
    network: u32,
}

impl Container {
    /// With the image's own user, entrypoint and variables.
    pub(crate) async fn new(host: &Host) -> Self {
        static IMAGE: OnceCell<Value> = OnceCell::const_new();
        let inspect = async || {
            let words = ["inspect", "--type=image", "localhost/weft"];
            serde_json::from_str(&run(command("buildah").args(words)).await.succeeded()).unwrap()
        };
        let config = &IMAGE.get_or_init(inspect).await["OCIv1"]["config"];
        let user = config["User"].as_str().unwrap().split(':').next().unwrap().parse().unwrap();
        let source = host.hosts_file.path().into();
        Self {
            identity: Identity { user, capabilities: Vec::new() },
            entrypoint: strings(&config["Entrypoint"]),
            variables: strings(&config["Env"]),
            mounts: vec![Mount { source, target: "/etc/hosts".into(), read_only: true }],
            network: host.namespace.pid(),
        }
    }

    pub(crate) async fn run(&self, words: &[impl AsRef<str>]) -> Finished {
        run(&mut self.command(&["unshare", "--mount"], words)).await
    }

    /// As `kubectl exec` would run it, beside the container's first process.
    pub(crate) async fn exec(&self, first: &Running, words: &[&str]) -> Finished {
        let processes = format!("--pid=/proc/{}/ns/pid", first.pid().unwrap());
        run(&mut self.command(&[&processes, "unshare", "--mount"], words)).await
    }

    pub(crate) async fn weftctl(&self, args: &[&str]) -> Finished {
        self.run(&[&["weftctl"], args].concat()).await
    }

    /// Starts weftd as process 1, and waits until it answers on its socket.
    pub(crate) async fn start(&self, words: &[String]) -> Running {
        let log = NamedTempFile::new().unwrap();
        let output = File::options().append(true).open(&log).unwrap();
        let mut command = self.command(&["unshare", "--mount", "--pid", "--fork"], words);
        let mut running = Running { child: command.stderr(output).spawn().unwrap(), log };
        eventually("weftd to start", async || {
            assert_eq!(running.child.try_wait().unwrap(), None, "weftd exited while starting");
            (self.weftctl(&["status"]).await.code == Some(0)).then_some(())
        })
        .await;
        running
    }

    /// `namespaces` continues nsenter's command line.
    fn command(&self, namespaces: &[&str], words: &[impl AsRef<str>]) -> Command {
        let root = env::var("WEFT_IMAGE_ROOT").expect("run this through tests/lab/image");
        let mut script = format!("cd '{root}'; mount --bind . .; cd '{root}'\n");
        script += "mkdir -p proc; mount -t proc proc proc\n";
        let system = ["/dev", "/sys", "/usr/bin/setpriv"].map(|path| Mount {
            source: path.into(),
            target: path.into(),
            read_only: false,
        });
        for Mount { source, target, read_only } in system.iter().chain(&self.mounts) {
            let make = if source.is_dir() { "mkdir -p" } else { "touch" };
            let (source, mode) = (source.display(), if *read_only { "ro" } else { "rw" });
            script +=
                &format!("{make} '.{target}'; mount -o rbind,{mode} '{source}' '.{target}'\n");
        }
        script += "mount -o remount,bind,ro .; exec \"$@\"";

        let mut command = command("nsenter");
        command.args([&format!("--target={}", self.network), "--net"]).args(namespaces);
        command.args(["sh", "-ec", &script, "sh", "prlimit", &format!("--memlock={LOCK_LIMIT}")]);
        command.args(["env", "-i"]).args(&self.variables).args(["/usr/sbin/chroot", "."]);
        command.args(self.identity.setpriv()).args(words.iter().map(AsRef::as_ref));
        command
    }
}

/// Dropping it kills it, and prints its log if the test is failing.
pub(crate) struct Running {
    child: Child,
    log: NamedTempFile,
}

impl Running {
    /// weftd is the child of unshare.
    fn pid(&self) -> Option<Pid> {
        let children = format!("/proc/{0}/task/{0}/children", self.child.id()?);
        fs::read_to_string(children).ok()?.trim().parse().ok().map(Pid::from_raw)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(pid) = self.pid() {
            let _ = kill(pid, Signal::SIGKILL);
        }
        if thread::panicking() {
            eprintln!(
                "---- the log of a container ----\n{}",
                fs::read_to_string(&self.log).unwrap()
            );
        }
    }
}

/// A network namespace with an address on a bridge, through which the test reaches it too.
pub(crate) struct Host {
    pub(crate) address: String,
    namespace: Namespace,
    hosts_file: NamedTempFile,
}

impl Host {
    pub(crate) async fn new() -> Self {
        static BRIDGE: OnceCell<()> = OnceCell::const_new();
        static NEXT: AtomicU8 = AtomicU8::new(2);
        let shell = async |line: &str| run(command("sh").args(["-ec", line])).await.succeeded();
        require_own_network();
        let bridge = "ip link add hosts up type bridge; ip address add 192.0.2.1/24 dev hosts";
        BRIDGE.get_or_init(async || drop(shell(bridge).await)).await;

        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let namespace = Namespace::of_root("ip link set lo up").await;
        let (address, pid) = (format!("192.0.2.{number}"), namespace.pid());
        let link =
            format!("ip link add host{number} up master hosts type veth peer eth0 netns {pid}");
        shell(&link).await;
        let host = Self { address, namespace, hosts_file: NamedTempFile::new().unwrap() };
        host.shell(&format!("ip address add {}/24 dev eth0; ip link set eth0 up", host.address))
            .await;
        shell(&format!("chmod 644 {}", host.hosts_file.path().display())).await;
        host.set_names("");
        host
    }

    async fn shell(&self, line: &str) {
        let target = format!("--target={}", self.namespace.pid());
        run(command("nsenter").args([&target, "--net", "sh", "-ec", line])).await.succeeded();
    }

    /// Stands in for DNS, with lines of `ADDRESS NAME`.
    pub(crate) fn set_names(&self, lines: &str) {
        fs::write(&self.hosts_file, format!("127.0.0.1 localhost\n{lines}")).unwrap();
    }
}

/// Keeps a test that is run by hand away from the machine's own network, and from any real cluster.
pub(crate) fn require_own_network() {
    let routes = fs::read_to_string("/proc/self/net/route").unwrap();
    let is_of_lab = |route: &str| route.starts_with("hosts\t") || route.starts_with("nodes\t");
    let is_own = routes.lines().skip(1).all(is_of_lab);
    assert!(is_own && env::var_os("WEFT_IMAGE_ROOT").is_some(), "run this through tests/run");
}

/// The items of a JSON list, which may be missing.
pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn strings(list: &Value) -> Vec<String> {
    items(list).iter().map(|item| item.as_str().unwrap().into()).collect()
}
