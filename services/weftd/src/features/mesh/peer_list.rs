//! The mesh's nodes, from the host list, the file and the DNS name together.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::{
    net::lookup_host,
    task::{JoinHandle, spawn_blocking},
    time::timeout,
};
use weft::messaging::Target;
use weft_client::host::Host;

use super::{
    Settings,
    settings::{MAX_PEERS, file_reader},
};

/// Longer than the resolver's own retries. A file can hang too, on NFS.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// A source that fails keeps what it last gave, so that an outage there does not empty the mesh.
pub(super) struct PeerList {
    /// For hosts that are listed without one.
    port: u16,
    /// Whether messaging listens on IPv4.
    is_ipv4: bool,
    listed: Vec<Host>,
    from_file: Vec<Host>,
    from_dns: Vec<Host>,
    reader: Reader,
}

impl PeerList {
    pub(super) fn new(port: u16, is_ipv4: bool) -> Self {
        Self {
            port,
            is_ipv4,
            listed: Vec::new(),
            from_file: Vec::new(),
            from_dns: Vec::new(),
            reader: Reader::default(),
        }
    }

    /// Returns what went wrong.
    pub(super) async fn refresh(&mut self, settings: &Settings) -> Option<String> {
        let path = settings.mesh_peers_file.value.as_deref();
        let (file, dns) = tokio::join!(
            timeout(READ_TIMEOUT, self.reader.read(path, self.port)),
            timeout(READ_TIMEOUT, resolve(settings.mesh_peers_dns.value.as_ref(), self.is_ipv4)),
        );
        let late = |key| Err(format!("{key} gave no answer in {READ_TIMEOUT:?}"));
        self.listed.clone_from(&settings.mesh_peers.value);
        let file = file.unwrap_or_else(|_| late("mesh.peers_file")).map(|it| self.from_file = it);
        let dns = dns.unwrap_or_else(|_| late("mesh.peers_dns")).map(|it| self.from_dns = it);
        file.and(dns).err()
    }

    /// In order, and each once.
    pub(super) fn targets(&self) -> Vec<Target> {
        let hosts = self.listed.iter().chain(&self.from_file).chain(&self.from_dns);
        let target = |host: &Host| Target::new(&host.name, host.port.unwrap_or(self.port));
        let mut targets: Vec<_> = hosts.map(target).collect();
        targets.sort_unstable();
        targets.dedup();
        targets
    }
}

/// Goes back to a read that was given up on, so that a file that hangs holds one of the runtime's
/// few blocking threads, and not one more at each refresh.
#[derive(Default)]
struct Reader(Option<Read>);

struct Read {
    path: PathBuf,
    task: JoinHandle<Result<Vec<Host>, String>>,
}

impl Reader {
    async fn read(&mut self, path: Option<&Path>, port: u16) -> Result<Vec<Host>, String> {
        self.0.take_if(|read| Some(read.path.as_path()) != path);
        let Some(path) = path else { return Ok(Vec::new()) };
        let read = self.0.get_or_insert_with(|| {
            let own = path.to_owned();
            Read { path: path.into(), task: spawn_blocking(move || file_reader(port).read(&own)) }
        });
        let hosts = (&mut read.task).await;
        self.0 = None;
        match hosts.map_err(|error| error.to_string())?? {
            // A file that is being written may have only its header.
            hosts if hosts.is_empty() => Err(format!("{}: the file names no host", path.display())),
            hosts => Ok(hosts),
        }
    }
}

/// Every address that the name has, of the IP version on which this node listens.
async fn resolve(service: Option<&Host>, is_ipv4: bool) -> Result<Vec<Host>, String> {
    let Some(Host { name, port }) = service else { return Ok(Vec::new()) };
    let found =
        lookup_host((name.as_str(), 0)).await.map_err(|error| format!("{name}: {error}"))?;
    let host = |address: SocketAddr| Host { name: address.ip().to_string(), port: *port };
    let hosts: Vec<_> =
        found.filter(|it| it.is_ipv4() == is_ipv4).take(MAX_PEERS).map(host).collect();
    match hosts.is_empty() {
        true => Err(format!("{name} has no address of the IP version of messaging.listen")),
        false => Ok(hosts),
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use nix::{sys::stat::Mode, unistd::mkfifo};

    use super::*;

    #[tokio::test]
    async fn a_file_that_is_cut_down_to_its_header_keeps_the_last_list() {
        let (file, mut peer_list) =
            (tempfile::NamedTempFile::new().unwrap(), PeerList::new(7461, true));
        let mut settings: Settings = weft_base::settings::Sources::default().load().unwrap();
        settings.mesh_peers_file.value = Some(file.path().into());
        std::fs::write(&file, "# nodes\ngpu1\n").unwrap();
        assert_eq!(peer_list.refresh(&settings).await, None);
        std::fs::write(&file, "# nodes\n").unwrap();
        assert!(peer_list.refresh(&settings).await.unwrap().ends_with("the file names no host"));
        assert_eq!(peer_list.targets().len(), 1);
    }

    #[test]
    fn a_file_that_hangs_holds_one_thread_however_often_it_is_given_up_on() {
        let folder = tempfile::tempdir().unwrap();
        let (file, mut reader) = (folder.path().join("peers"), Reader::default());
        mkfifo(&file, Mode::S_IRWXU).unwrap();
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_time().max_blocking_threads(2).build().unwrap();
        let hosts = runtime.block_on(async {
            for _ in 0..3 {
                assert!(reader.read(Some(&file), 7461).now_or_never().is_none());
            }
            let written = file.clone();
            spawn_blocking(move || std::fs::write(written, "gpu1"));
            timeout(Duration::from_secs(120), reader.read(Some(&file), 7461)).await
        });
        runtime.shutdown_background();
        let hosts = hosts.expect("no thread was left for the writer");
        assert_eq!(hosts, Ok(vec![Host { name: "gpu1".into(), port: None }]));
    }
}
