//! Finding programs, and running them to their end.

use std::{
    env,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::{Output, Stdio},
};

use tokio::process::Command;

use super::in_time;

/// One of the workspace's binaries, from the build that this test belongs to.
pub(crate) fn binary(name: &str) -> PathBuf {
    // The test itself is PROFILE/deps/e2e-HASH.
    let path = env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name);
    assert!(path.exists(), "{} is missing; run `cargo build --workspace` first", path.display());
    path
}

/// A command that ignores the developer's own weft settings, and is killed with its test.
pub(crate) fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        if ["WEFT_", "OTEL_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// Runs `command` to its end.
pub(crate) async fn run(command: &mut Command) -> Finished {
    let what = format!("{:?} to exit", command.as_std());
    let Output { status, stdout, stderr } =
        in_time(&what, command.output()).await.unwrap_or_else(|error| panic!("{what}: {error}"));
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Finished { code: status.code(), stdout: text(&stdout), stderr: text(&stderr) }
}

/// The bytes of a process's anonymous memory that are resident.
pub(crate) fn anonymous_memory(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kib = status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap();
    kib.parse::<u64>().unwrap() << 10
}

/// Compiles one of the C files in tests/lab. An `output` that ends in `.so` is a shared library.
pub(crate) async fn compile(source: &str, output: &Path, flags: &[&str]) {
    let mut cc = command("cc");
    if output.extension().is_some_and(|it| it == "so") {
        cc.args(["-shared", "-fPIC"]);
    }
    cc.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("lab").join(source));
    run(cc.args(["-Wall", "-Werror", "-o"]).arg(output).args(flags)).await.succeeded();
}

/// How a program ended, and what it printed.
#[derive(Debug)]
pub(crate) struct Finished {
    /// `None` when a signal killed it.
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Finished {
    /// Requires success, and gives the standard output.
    #[track_caller]
    pub(crate) fn succeeded(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    /// Requires the exit status `code`, with `text` on standard error.
    #[track_caller]
    pub(crate) fn failed(self, code: i32, text: &str) {
        assert!(
            self.code == Some(code) && self.stderr.contains(text),
            "no {code} and {text:?} in {self:#?}"
        );
    }
}
