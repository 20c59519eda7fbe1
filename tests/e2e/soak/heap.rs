//! Reads how much of its heap a daemon is using, through a preload.

use nix::{sys::stat::Mode, unistd::mkfifo};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::unix::pipe,
};

use crate::harness::{Builder, Daemon, compile, in_time};

pub(super) async fn metered(builder: Builder) -> Builder {
    let [library, fifo] = ["heap.so", "heap"].map(|name| builder.state_dir().with_file_name(name));
    compile("heap.c", &library, &[]).await;
    mkfifo(&fifo, Mode::S_IRWXU).unwrap();
    // The fabric's script replaces the first with the second.
    builder.env("LD_PRELOAD", &library).env("ALSO_PRELOAD", &library).env("HEAP_FIFO", fifo)
}

pub(super) async fn bytes_in_use(daemon: &Daemon) -> u64 {
    let fifo = pipe::OpenOptions::new().open_receiver(daemon.folder().join("heap")).unwrap();
    let line = in_time("the heap's size", BufReader::new(fifo).lines().next_line()).await;
    line.unwrap().unwrap().parse().unwrap()
}
