//! weftd in ibacm's place, on the simulated subnet. Each test has its own folder for `/run`.

pub(crate) mod client;
mod crowds;
mod files;
mod requests;
mod sockets;

use std::{fs, path::PathBuf};

use client::Client;
use tempfile::TempDir;

use crate::harness::{Builder, Daemon, eventually};

/// The GID of a simulated host.
pub(crate) fn gid(lid: u16) -> String {
    format!("fe80::200:0:0:{lid:x}")
}

/// A folder for ibacm's sockets and files.
pub(crate) struct Site(TempDir);

impl Site {
    pub(crate) fn new() -> Self {
        Self(tempfile::Builder::new().prefix("weft-acm-").tempdir().unwrap())
    }

    /// With a daemon that has no files.
    async fn start() -> (Self, Daemon) {
        let site = Self::new();
        let daemon = site.daemon().start().await;
        (site, daemon)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn socket(&self) -> PathBuf {
        self.path("ibacm-unix.sock")
    }

    /// Gives the file's path.
    pub(crate) fn write(&self, name: &str, text: &str) -> String {
        fs::write(self.path(name), text).unwrap();
        self.path(name).display().to_string()
    }

    /// Has a daemon serve this site's socket.
    pub(crate) fn serve(&self, builder: Builder) -> Builder {
        builder.args(["--acm-socket".into(), self.socket()])
    }

    /// Gives a daemon these files, through an options file as ibacm would have it.
    pub(crate) fn name(&self, builder: Builder, addresses: &str, hosts: &str) -> Builder {
        let hosts = self.write("ibacm_hosts.data", hosts);
        let options = format!(
            "log_file /run/ibacm.log\ntimeout 60000\nsupport_ips_in_addr_cfg 1\n\
             addr_preload acm_hosts\naddr_data_file {hosts}\n"
        );
        builder
            .args(["--acm-options", &self.write("ibacm_opts.cfg", &options)])
            .args(["--acm-addresses", &self.write("ibacm_addr.cfg", addresses)])
    }

    /// Its timeouts are long, so that a busy machine causes no retry and no failure.
    pub(crate) fn daemon(&self) -> Builder {
        let builder = Daemon::builder().args(["--simulate-subnet", "6000"]);
        self.serve(builder).env("WEFT_SA_TIMEOUT", "60s").env("WEFT_ACM_TIMEOUT", "10m")
    }

    pub(crate) fn connect(&self) -> Client {
        Client::connect(&self.socket())
    }

    /// What is in the folder, in order.
    fn files(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|e| e.unwrap().file_name().display().to_string()).collect();
        names.sort();
        names
    }
}

pub(crate) async fn metric(daemon: &Daemon, name: &str, labels: &[(&str, &str)]) -> u64 {
    daemon.metrics().await.value(name, labels).unwrap() as u64
}

pub(crate) async fn until_metric(daemon: &Daemon, name: &str, labels: &[(&str, &str)], value: u64) {
    eventually(&format!("{name} to be {value}"), async || {
        (metric(daemon, name, labels).await == value).then_some(())
    })
    .await;
}

pub(crate) async fn mads_sent(daemon: &Daemon) -> u64 {
    metric(daemon, "weft_sa_mads_sent_total", &[]).await
}
