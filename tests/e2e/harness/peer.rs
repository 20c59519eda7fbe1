//! Runs programs on the Soft-RoCE lab's second host, for tests that run on the first.
//!
//! One TCP connection is one command: a line goes there, and its output comes back, followed by a
//! line with its exit status. Closing the connection kills the command.

use std::process::Stdio;

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines, copy},
    net::{TcpListener, TcpStream},
};
use tonic::transport::Endpoint;

use super::{Api, TIMEOUT, binary, command, eventually, in_time};

/// The lab's two hosts. Their cable leads nowhere else.
pub(crate) const HERE: &str = "192.0.2.1";
pub(crate) const HERE_V6: &str = "[fd00:1ab::1]";
pub(crate) const THERE: &str = "192.0.2.2";

pub(crate) const PORT: u16 = 7400;
const EXITED: &str = "exit status: ";

/// Stops a lab test from touching the network, or the devices, of any other machine.
pub(crate) fn require_host(name: &str) {
    let inside =
        std::path::Path::new("/lab/ready2").exists() && nix::unistd::gethostname().unwrap() == name;
    assert!(inside, "this runs only inside the Soft-RoCE lab; use `tests/run roce`");
}

pub(crate) async fn serve() {
    require_host("host2");
    // The lab's first reset takes the address away for a moment.
    let bind = async || TcpListener::bind((THERE, PORT)).await.ok();
    let listener = eventually("this host's address", bind).await;
    loop {
        tokio::spawn(execute(listener.accept().await.unwrap().0));
    }
}

async fn execute(socket: TcpStream) -> std::io::Result<()> {
    let (requests, mut replies) = socket.into_split();
    let (mut requests, mut line) = (BufReader::new(requests), String::new());
    requests.read_line(&mut line).await?;
    let mut child = command("bash")
        .args(["-c", &format!("exec 2>&1; {line}")])
        .stdout(Stdio::piped())
        .spawn()?;
    let mut output = child.stdout.take().unwrap();
    tokio::select! {
        _ = requests.read_u8() => Ok(()),
        _ = copy(&mut output, &mut replies) => {
            let code = child.wait().await?.code().unwrap_or(-1);
            replies.write_all(format!("\n{EXITED}{code}\n").as_bytes()).await
        }
    }
}

/// A command on the second host. Dropping this kills it.
pub(crate) struct Remote {
    lines: Lines<BufReader<TcpStream>>,
    output: String,
}

impl Remote {
    pub(crate) async fn start(line: &str) -> Self {
        require_host("host1");
        let mut socket =
            eventually("the second host", async || TcpStream::connect((THERE, PORT)).await.ok())
                .await;
        socket.write_all(format!("{line}\n").as_bytes()).await.unwrap();
        Self { lines: BufReader::new(socket).lines(), output: String::new() }
    }

    /// Runs a command to its end, and gives its exit status and its output.
    pub(crate) async fn run(line: &str) -> (i32, String) {
        Self::start(line).await.finish().await
    }

    /// Reads up to the line that has `text`, and gives what follows it there.
    pub(crate) async fn read_past(&mut self, text: &str) -> String {
        loop {
            let line = in_time(text, self.lines.next_line()).await.unwrap();
            let line = line.unwrap_or_else(|| panic!("no {text:?} in:\n{}", self.output));
            self.output += &format!("{line}\n");
            if let Some((_, rest)) = line.split_once(text) {
                return rest.into();
            }
        }
    }

    /// Keeps its output flowing for as long as it runs, and gives it.
    pub(crate) async fn exited(&mut self) -> &str {
        while let Ok(Some(line)) = self.lines.next_line().await {
            self.output += &format!("{line}\n");
        }
        &self.output
    }

    pub(crate) async fn finish(mut self) -> (i32, String) {
        (self.read_past(EXITED).await.parse().unwrap(), self.output)
    }
}

/// A weftd on the second host, with the address of its API.
pub(crate) async fn daemon() -> (Remote, String, Api) {
    daemon_with("").await
}

pub(crate) async fn daemon_with(flags: &str) -> (Remote, String, Api) {
    let flags = format!(
        "--grpc {THERE}:0 --set grpc.allow_insecure_remote=true --set access.insecure_remote=all --http off {flags}"
    );
    let mut process =
        Remote::start(&format!("exec {:?} --state-dir \"$(mktemp -d)\" {flags}", binary("weftd")))
            .await;
    let address = process.read_past("with gRPC on ").await.split(' ').next().unwrap().to_owned();
    let channel =
        Endpoint::from_shared(format!("http://{address}")).unwrap().timeout(TIMEOUT).connect_lazy();
    (process, address, Api(channel))
}
