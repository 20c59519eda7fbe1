//! Network namespaces, which need no privilege and lead nowhere but to each other.

use std::process::Stdio;

use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
};

use super::{Builder, command, in_time, run};

/// It lasts as long as the process that holds it.
pub(crate) struct Namespace(Child);

impl Namespace {
    /// Runs the shell script `set_up` in a new one.
    pub(crate) async fn new(set_up: &str) -> Self {
        Self::hold(command("unshare").args(["--map-root-user", "--net"]), set_up).await
    }

    /// The same for root, which then keeps its power over every user. Only `pid` serves for it.
    pub(crate) async fn of_root(set_up: &str) -> Self {
        Self::hold(command("unshare").arg("--net"), set_up).await
    }

    /// The same, with the same owner as this one, so that links can join the two.
    pub(crate) async fn sibling(&self, set_up: &str) -> Self {
        Self::hold(self.command().args(["unshare", "--net"]), set_up).await
    }

    async fn hold(holder: &mut Command, set_up: &str) -> Self {
        holder.args(["sh", "-c", &format!("{set_up} && echo && exec cat")]);
        let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let ready = in_time("a namespace", holder.stdout.as_mut().unwrap().read_u8()).await;
        ready.expect("cannot set up a network namespace");
        Self(holder)
    }

    pub(crate) fn pid(&self) -> u32 {
        self.0.id().unwrap()
    }

    pub(crate) fn inside(&self, builder: Builder) -> Builder {
        builder.prefix(self.entry()).args(["--http", "off"])
    }

    /// Runs a program in it, and gives its output.
    pub(crate) async fn run(&self, words: &[&str]) -> String {
        run(self.command().args(words)).await.succeeded()
    }

    pub(crate) fn entry(&self) -> [String; 5] {
        let target = format!("--target={}", self.pid());
        ["nsenter", &target, "--user", "--net", "--preserve-credentials"].map(str::to_owned)
    }

    fn command(&self) -> Command {
        let [program, arguments @ ..] = self.entry();
        let mut command = command(program);
        command.args(arguments);
        command
    }
}
