//! Which counter files are read, and how often.

use std::{fs, os::unix::fs::OpenOptionsExt, path::PathBuf};

use nix::{libc, sys::stat::Mode, unistd::mkfifo};

use super::whole_scrape;
use crate::harness::{Adapter, Daemon, Metrics, Sysfs, eventually};

const UNREADABLE: &str = "N/A (no PMA)";

/// Waits for a reading of `hca0` that began after this call, and gives its `symbol_error`.
async fn symbol_errors(daemon: &Daemon, sysfs: &Sysfs) -> Option<f64> {
    let lid = |metrics: &Metrics| metrics.value("weft_port_lid", &[]);
    let mark = lid(&whole_scrape(daemon).await).unwrap_or(0.0) as u16 + 1;
    // A port's LID is read before its counters.
    sysfs.write("hca0", "lid", &format!("{mark:#x}"));
    let marked = async || Some(daemon.metrics().await).filter(|it| lid(it) == Some(mark.into()));
    let metrics = eventually("a new reading", marked).await;
    metrics.value("weft_port_errors_total", &[("counter", "symbol_error")])
}

#[tokio::test]
async fn an_unreadable_file_is_tried_once_until_its_driver_binds_again_or_its_port_comes_up() {
    let sysfs = Sysfs::new();
    let write = |text| sysfs.write("hca0", "counters/symbol_error", text);
    sysfs.add("hca0");
    write(UNREADABLE);
    let daemon = sysfs.serve(Daemon::builder()).start().await;
    let read = async || symbol_errors(&daemon, &sysfs).await;
    assert_eq!(read().await, None);
    // A second try would find this.
    write("1");
    daemon.weftctl(&["doctor"]).await;
    assert_eq!([read().await, read().await], [None; 2]);
    assert_eq!(whole_scrape(&daemon).await.value("weft_port_unreadable_counters", &[]), Some(1.0));

    let device = |sysfs: &Sysfs| sysfs.root().join("class/infiniband/hca0");
    let rebind = |text| {
        let new = Sysfs::new();
        new.add("hca0");
        new.write("hca0", "counters/symbol_error", text);
        fs::rename(device(&sysfs), tempfile::tempdir_in(sysfs.root()).unwrap().keep()).unwrap();
        fs::rename(device(&new), device(&sysfs)).unwrap();
    };
    rebind("2");
    assert_eq!(read().await, Some(2.0));

    rebind(UNREADABLE);
    sysfs.set_link("hca0", false);
    assert_eq!(read().await, None);
    write("3");
    assert_eq!(read().await, None);
    sysfs.set_link("hca0", true);
    assert_eq!(read().await, Some(3.0));
}

#[tokio::test]
async fn a_counter_that_has_worked_comes_back_after_a_passing_error() {
    let sysfs = Sysfs::new();
    sysfs.add("hca0");
    let daemon = sysfs.serve(Daemon::builder()).start().await;
    assert_eq!(symbol_errors(&daemon, &sysfs).await, Some(3.0));
    sysfs.write("hca0", "counters/symbol_error", UNREADABLE);
    assert_eq!(symbol_errors(&daemon, &sysfs).await, None);
    sysfs.write("hca0", "counters/symbol_error", "4");
    assert_eq!(eventually("the counter", async || symbol_errors(&daemon, &sysfs).await).await, 4.0);
}

/// Replaces a counter with a pipe, in which a reader stays.
fn pipe(path: PathBuf) -> PathBuf {
    fs::remove_file(&path).unwrap();
    mkfifo(&path, Mode::S_IRWXU).unwrap();
    path
}

fn has_reader(pipe: &PathBuf) -> bool {
    fs::File::options().write(true).custom_flags(libc::O_NONBLOCK).open(pipe).is_ok()
}

#[tokio::test]
async fn only_ports_with_traffic_of_their_own_have_their_counters_read() {
    let sysfs = Sysfs::b200();
    let card = Adapter::roce("card", 0xe0, "ens1");
    sysfs.install(&card);
    let function = Adapter { pci: (0xe0, 1), is_virtual: true, is_up: false, ..card };
    sysfs.install(&Adapter { name: "idle".into(), interface: "ens1v0".into(), ..function });
    sysfs.install(&Adapter::infiniband("ignored", 0xf0));
    // A representor's port.
    for (file, text) in
        [("link_layer", "Ethernet"), ("state", "4: ACTIVE"), ("counters/port_xmit_data", "0")]
    {
        sysfs.write("card", &format!("../2/{file}"), text);
    }
    let counter = "counters/port_xmit_data";
    let mut pipes = vec![pipe(sysfs.path("card", &format!("../2/{counter}")))];
    pipes.extend(
        ["mlx5_0", "mlx5_3", "smi0", "idle", "ignored"].map(|it| pipe(sysfs.path(it, counter))),
    );
    for device in ["mlx5_4", "smi1"] {
        sysfs.write(device, counter, "100");
    }

    let daemon = sysfs.serve(Daemon::builder()).set("ports.ignore", "ignored").start().await;
    let metrics = whole_scrape(&daemon).await;
    assert_eq!(Vec::from_iter(pipes.into_iter().filter(has_reader)), [] as [PathBuf; 0]);
    assert_eq!(metrics.value("weft_port_sent_bytes_total", &[]), Some(400.0));
    assert_eq!(metrics.value("weft_device_up", &[]), Some(10.0));
    assert_eq!(metrics.value("weft_port_state", &[("device", "idle")]), Some(1.0));

    let counter = sysfs.path("idle", counter);
    sysfs.set_link("idle", true);
    eventually("the function to be read once it is up", async || {
        daemon.metrics().await;
        has_reader(&counter).then_some(())
    })
    .await;
}
