//! Reads how much of its heap a process is using, through a preload.

use std::path::{Path, PathBuf};

use nix::{sys::stat::Mode, unistd::mkfifo};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::unix::pipe,
};

use crate::harness::{Builder, compile, in_time};

/// The variables for a process whose heap is then read through `folder`.
pub(super) async fn preload(folder: &Path) -> [(&'static str, PathBuf); 3] {
    let [library, fifo] = ["heap.so", "heap"].map(|name| folder.join(name));
    compile("heap.c", &library, &[]).await;
    mkfifo(&fifo, Mode::S_IRWXU).unwrap();
    // The fabric's script replaces the first with the second.
    [("LD_PRELOAD", library.clone()), ("ALSO_PRELOAD", library), ("HEAP_FIFO", fifo)]
}

pub(super) async fn metered(builder: Builder) -> Builder {
    let variables = preload(builder.state_dir().parent().unwrap()).await;
    variables.into_iter().fold(builder, |builder, (name, value)| builder.env(name, value))
}

pub(super) async fn bytes_in_use(folder: &Path) -> u64 {
    let fifo = pipe::OpenOptions::new().open_receiver(folder.join("heap")).unwrap();
    let line = in_time("the heap's size", BufReader::new(fifo).lines().next_line()).await;
    line.unwrap().unwrap().parse().unwrap()
}
