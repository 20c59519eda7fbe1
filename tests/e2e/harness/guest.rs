//! One Soft-RoCE guest, for a test that runs on this machine. A serial port is their only link.

use std::sync::Arc;

use nix::{
    sys::{
        signal::{Signal, kill},
        stat::Mode,
    },
    unistd::{Pid, mkfifo},
};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream, unix::pipe},
    process::Child,
    sync::Mutex,
};

use super::{binary, command, in_time};

/// Runs each line that it reads, and answers with the output, a NUL and the exit status.
const SHELL: &str = r#"exec 3<>"$(echo /dev/vport*p1)"; printf '\0%s\n' 0 >&3
    while read -r line <&3; do (set -e; eval "$line") >&3 2>&1 3>&-; printf '\0%s\n' $? >&3; done"#;

/// Dropping it stops the guest.
pub(crate) struct Guest {
    lab: Child,
    port: Arc<Mutex<Port>>,
    _folder: TempDir,
}

struct Port {
    commands: pipe::Sender,
    answers: BufReader<pipe::Receiver>,
}

impl Guest {
    /// Its `PATH` has this build's programs.
    pub(crate) async fn boot() -> Self {
        let folder = TempDir::new().unwrap();
        let [input, output] = ["host1.in", "host1.out"].map(|name| folder.path().join(name));
        [&input, &output].iter().for_each(|fifo| mkfifo(*fifo, Mode::S_IRWXU).unwrap());
        let mut options = pipe::OpenOptions::new();
        let commands = options.read_write(true).open_sender(input).unwrap();
        let answers = BufReader::new(options.open_receiver(output).unwrap());
        let mut lab = command(concat!(env!("CARGO_MANIFEST_DIR"), "/lab/roce-vm"));
        lab.arg(format!("PATH={:?}:$PATH; {SHELL}", binary("weftd").parent().unwrap()));
        // tests/lab/roce-tests says why these make a guest faster.
        lab.env("LAB_CPU", "max,la57=off,erms=off,fsrm=off");
        lab.env("LAB_APPEND", "norandmaps init_on_alloc=0").env("LAB_CONTROL", folder.path());
        let lab = lab.kill_on_drop(false).spawn().unwrap();
        let port = Arc::new(Mutex::new(Port { commands, answers }));
        let guest = Self { lab, port, _folder: folder };
        guest.port.lock().await.answer("the guest to boot").await;
        guest
    }

    /// Requires one line of bash to succeed. What it leaves running must print elsewhere.
    pub(crate) async fn run(&self, line: &str) -> String {
        let (succeeded, output) = self.port.lock().await.run(line).await;
        assert!(succeeded, "{line}: {output}");
        output
    }

    /// A URL on this machine's loopback, whose GETs go to this port of the guest's.
    pub(crate) async fn forward_http(&self, guest_port: u16) -> String {
        let (listener, port) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), self.port.clone());
        let url = format!("http://{}/", listener.local_addr().unwrap());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(forward(client, port.clone(), guest_port));
            }
        });
        url
    }
}

async fn forward(mut client: TcpStream, port: Arc<Mutex<Port>>, guest_port: u16) -> Option<()> {
    let mut head = BufReader::new(&mut client).lines();
    let path = head.next_line().await.ok()??.split(' ').nth(1)?.replace('\'', "%27");
    while !head.next_line().await.ok()??.is_empty() {}
    let get = format!(
        r"exec 4<>/dev/tcp/127.0.0.1/{guest_port}; printf 'GET %s HTTP/1.0\r\n\r\n' '{path}' >&4; cat <&4"
    );
    let (_, response) = port.lock().await.run(&get).await;
    client.write_all(response.as_bytes()).await.ok()
}

impl Port {
    async fn run(&mut self, line: &str) -> (bool, String) {
        self.commands.write_all(format!("{line}\n").as_bytes()).await.unwrap();
        self.answer(line).await
    }

    async fn answer(&mut self, what: &str) -> (bool, String) {
        let (mut output, mut status) = (Vec::new(), String::new());
        in_time(what, self.answers.read_until(0, &mut output)).await.unwrap();
        in_time(what, self.answers.read_line(&mut status)).await.unwrap();
        output.pop();
        (status == "0\n", String::from_utf8_lossy(&output).into())
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // SIGKILL would leave QEMU running.
        if let Some(pid) = self.lab.id() {
            let _ = kill(Pid::from_raw(pid.cast_signed()), Signal::SIGTERM);
        }
    }
}
