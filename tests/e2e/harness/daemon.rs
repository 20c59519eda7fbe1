//! A weftd for one test.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File},
    path::{Path, PathBuf},
    process::ExitStatus,
    thread,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tonic::transport::{Channel, Endpoint};
use weft_proto::v1::{
    Event, GetNodeRequest, ListEventsRequest, Node,
    connection_service_client::ConnectionServiceClient,
    listener_service_client::ListenerServiceClient, node_service_client::NodeServiceClient,
    sa_service_client::SaServiceClient,
};

use super::{Api, Finished, Metrics, TIMEOUT, binary, command, eventually, http, in_time, run};

/// How to start a daemon. It always has its own state folder, unix socket and HTTP port.
pub(crate) struct Builder {
    folder: TempDir,
    prefix: Vec<OsString>,
    args: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
}

impl Builder {
    pub(crate) fn args(mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.args.extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    pub(crate) fn set(self, key: &str, value: &str) -> Self {
        self.args(["--set", &format!("{key}={value}")])
    }

    pub(crate) fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.into(), value.as_ref().into()));
        self
    }

    /// Gives the daemon a configuration file, which [`Daemon::reload`] can replace.
    pub(crate) fn config(self, text: &str) -> Self {
        let path = self.config_path();
        fs::write(&path, text).unwrap();
        self.args([OsStr::new("--config"), path.as_os_str()])
    }

    /// Runs weftd through a command that ends by executing it, such as `ib-fabric DIR run h5`.
    pub(crate) fn prefix(mut self, words: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.prefix = words.into_iter().map(|word| word.as_ref().into()).collect();
        self
    }

    /// Gives its folder to the user that its prefix will make it.
    pub(crate) fn owned_by(self, user: u32) -> Self {
        std::os::unix::fs::chown(self.folder.path(), Some(user), Some(user)).unwrap();
        self
    }

    /// Starts the daemon, and waits until it is ready.
    pub(crate) async fn start(self) -> Daemon {
        let (child, channel) = self.spawn();
        let mut daemon = Daemon { builder: self, child, channel, http_address: String::new() };
        daemon.wait_until_ready().await;
        daemon
    }

    /// Runs a daemon that is expected to exit by itself.
    pub(crate) async fn run(self) -> Finished {
        run(&mut self.command()).await
    }

    fn command(&self) -> Command {
        let mut words = self.prefix.iter().cloned().chain([binary("weftd").into()]);
        let mut command = command(words.next().unwrap());
        command.args(words).arg("--state-dir").arg(self.state_dir());
        command.args(["--grpc", &self.address()]);
        if !self.args.iter().any(|arg| arg == "--http") {
            command.args(["--http", "127.0.0.1:0"]);
        }
        command.args(&self.args).envs(self.variables.clone());
        command
    }

    fn spawn(&self) -> (Child, Channel) {
        let log = File::options().create(true).append(true).open(self.log_path()).unwrap();
        let child = self.command().stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        (child, Endpoint::from_shared(self.address()).unwrap().timeout(TIMEOUT).connect_lazy())
    }

    fn address(&self) -> String {
        format!("unix:{}", self.folder.path().join("weftd.sock").display())
    }

    pub(crate) fn state_dir(&self) -> PathBuf {
        self.folder.path().join("state")
    }

    fn config_path(&self) -> PathBuf {
        self.folder.path().join("weftd.toml")
    }

    fn log_path(&self) -> PathBuf {
        self.folder.path().join("weftd.log")
    }
}

/// A running weftd. Dropping it kills it, and prints its log if the test is failing.
pub(crate) struct Daemon {
    child: Child,
    channel: Channel,
    http_address: String,
    builder: Builder,
}

impl Daemon {
    pub(crate) fn builder() -> Builder {
        let folder = tempfile::Builder::new().prefix("weft-test-").tempdir().unwrap();
        Builder { folder, prefix: Vec::new(), args: Vec::new(), variables: Vec::new() }
    }

    /// Starts a daemon with the default settings.
    pub(crate) async fn start() -> Self {
        Self::builder().start().await
    }

    /// Starts the daemon again on the same state, after [`Daemon::kill`] or [`Daemon::terminate`].
    /// Clients made before belong to the old process.
    pub(crate) async fn restart(&mut self) {
        self.respawn();
        self.wait_until_ready().await;
    }

    /// The same, without waiting for it.
    pub(crate) fn respawn(&mut self) {
        assert!(self.child.try_wait().unwrap().is_some(), "weftd is still running");
        (self.child, self.channel) = self.builder.spawn();
    }

    /// The same, for a start that is expected to fail.
    pub(crate) async fn run_again(&self) -> Finished {
        run(&mut self.builder.command()).await
    }

    async fn wait_until_ready(&mut self) {
        let node = eventually("weftd to start", async || {
            assert_eq!(self.child.try_wait().unwrap(), None, "weftd exited while starting");
            self.node().get_node(GetNodeRequest {}).await.ok()?.into_inner().node
        });
        self.http_address = node.await.http_address;
        if !self.http_address.is_empty() {
            eventually("/readyz", async || (self.get("/readyz").await.0 == 200).then_some(()))
                .await;
        }
    }

    /// `kill -9`.
    pub(crate) async fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        self.exited().await;
    }

    /// Sends SIGTERM, and waits for the exit.
    pub(crate) async fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        self.exited().await
    }

    pub(crate) async fn exited(&mut self) -> ExitStatus {
        in_time("weftd to exit", self.child.wait()).await.unwrap()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid().cast_signed()), signal).unwrap();
    }

    /// Sends SIGSTOP, and waits until every thread has obeyed. SIGCONT undoes it.
    pub(crate) async fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
        let is_stopped = |thread: fs::DirEntry| {
            let status = fs::read_to_string(thread.path().join("status"));
            status.ok().is_none_or(|status| status.contains("(stopped)"))
        };
        let threads = || fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
        eventually("weftd to freeze", async || threads().all(is_stopped).then_some(())).await;
    }

    /// Replaces the configuration file, sends SIGHUP, and gives the event that says how it went.
    pub(crate) async fn reload(&self, text: &str) -> Event {
        let before = self.events().await.last().map_or(0, |event| event.sequence);
        // A reload refuses an empty file.
        fs::write(self.builder.config_path(), if text.is_empty() { "#" } else { text }).unwrap();
        self.signal(Signal::SIGHUP);
        self.event(|event| event.sequence > before && event.kind.starts_with("settings.")).await
    }

    /// Requires a reload to succeed, and waits for an event of this kind that it caused.
    pub(crate) async fn reload_until(&self, text: &str, kind: &str) -> Event {
        let before = self.events().await.last().unwrap().sequence;
        let outcome = self.reload(text).await;
        assert_eq!(outcome.kind, "settings.reloaded", "{outcome:?}");
        self.event(|event| event.sequence > before && event.kind == kind).await
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id().expect("weftd has exited")
    }

    /// The bytes of it that are resident.
    pub(crate) fn anonymous_memory(&self) -> u64 {
        super::anonymous_memory(self.pid())
    }

    /// `unix:PATH`, as `weftctl -s` takes it.
    pub(crate) fn address(&self) -> String {
        self.builder.address()
    }

    /// A folder for the test's own files, which goes when the daemon does.
    pub(crate) fn folder(&self) -> &Path {
        self.builder.folder.path()
    }

    pub(crate) fn state_dir(&self) -> PathBuf {
        self.builder.state_dir()
    }

    /// What the daemon has printed, in all of its runs.
    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.builder.log_path()).unwrap_or_default()).into()
    }

    /// Waits until the log has `text`, which its thread may write a moment late, and gives the log.
    pub(crate) async fn logged(&self, text: &str) -> String {
        eventually(text, async || Some(self.log()).filter(|log| log.contains(text))).await
    }

    pub(crate) fn channel(&self) -> Channel {
        self.channel.clone()
    }

    pub(crate) fn api(&self) -> Api {
        Api(self.channel())
    }

    pub(crate) fn node(&self) -> NodeServiceClient<Channel> {
        NodeServiceClient::new(self.channel())
    }

    pub(crate) fn listeners(&self) -> ListenerServiceClient<Channel> {
        ListenerServiceClient::new(self.channel())
    }

    pub(crate) fn connections(&self) -> ConnectionServiceClient<Channel> {
        ConnectionServiceClient::new(self.channel())
    }

    pub(crate) fn sa(&self) -> SaServiceClient<Channel> {
        SaServiceClient::new(self.channel())
    }

    pub(crate) async fn describe(&self) -> Node {
        self.node().get_node(GetNodeRequest {}).await.unwrap().into_inner().node.unwrap()
    }

    /// The latest thousand events, oldest first.
    pub(crate) async fn events(&self) -> Vec<Event> {
        let request = ListEventsRequest { page_size: 1000, ..Default::default() };
        let page = self.node().list_events(request).await.unwrap().into_inner();
        page.events.into_iter().rev().collect()
    }

    /// Waits for an event that `wanted` accepts.
    pub(crate) async fn event(&self, wanted: impl Fn(&Event) -> bool) -> Event {
        eventually("an event", async || self.events().await.into_iter().find(&wanted)).await
    }

    /// The status and the body of an HTTP GET.
    pub(crate) async fn get(&self, path: &str) -> (u16, String) {
        http::get(&self.http_address, path).await
    }

    pub(crate) async fn metrics(&self) -> Metrics {
        let (status, text) = self.get("/metrics").await;
        assert_eq!(status, 200, "{text}");
        Metrics(text)
    }

    /// weftctl, pointed at this daemon, for a test that needs its pipes.
    pub(crate) fn weftctl_command(&self, args: &[&str]) -> Command {
        let mut command = command(binary("weftctl"));
        command.args(["-s", &self.address()]).args(args);
        command
    }

    /// Runs weftctl against this daemon.
    pub(crate) async fn weftctl(&self, args: &[&str]) -> Finished {
        run(&mut self.weftctl_command(args)).await
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("---- the log of weftd at {} ----\n{}", self.address(), self.log());
        }
    }
}
