//! A weft-fleet for one test.

use std::{
    fs::{self, File},
    path::Path,
};

use tempfile::TempDir;
use tokio::process::Child;
use weft_client::{Daemon, Server};
use weft_proto::v1::{Incident, ListIncidentsRequest};

use super::{Finished, binary, command, eventually, run};

/// Dropping it kills it, and prints its log if the test is failing.
pub(crate) struct Watcher {
    child: Option<Child>,
    folder: TempDir,
    words: Vec<String>,
}

impl Watcher {
    /// `prefix` is a command that ends by executing it. Each setting is `KEY=VALUE`.
    pub(crate) async fn start(prefix: &[String], settings: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        let [program, state] =
            [&*binary("weft-fleet"), folder.path()].map(|it| it.display().to_string());
        let own = [program, format!("--state-dir={state}"), "--set=http.listen=off".into()];
        let mut watcher = Self { child: None, folder, words: [prefix, &own].concat() };
        watcher.restart(settings).await;
        watcher
    }

    /// Kills it, and starts it on the same state with these settings too.
    pub(crate) async fn restart(&mut self, settings: &[&str]) {
        if let Some(mut child) = self.child.take() {
            child.kill().await.unwrap();
        }
        self.words.extend(settings.iter().map(|it| format!("--set={it}")));
        let starts = self.log().matches(" started, ").count();
        let log = File::options().create(true).append(true).open(self.folder.path().join("log"));
        let mut fleet = command(&self.words[0]);
        let mut child = fleet.args(&self.words[1..]).stderr(log.unwrap()).spawn().unwrap();
        eventually("weft-fleet to start", async || {
            assert_eq!(child.try_wait().unwrap(), None, "weft-fleet exited while starting");
            (self.log().matches(" started, ").count() > starts).then_some(())
        })
        .await;
        self.child = Some(child);
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }

    pub(crate) fn address(&self) -> Server {
        Server::Unix(self.folder.path().join("fleet.sock"))
    }

    /// It has one only if it was given `http.listen`.
    pub(crate) fn http_address(&self) -> String {
        let log = self.log();
        log.rsplit_once("HTTP on ").unwrap().1.split_whitespace().next().unwrap().into()
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id().unwrap()
    }

    pub(crate) fn state_dir(&self) -> &Path {
        self.folder.path()
    }

    /// Newest first.
    pub(crate) async fn incidents(&self) -> Vec<Incident> {
        let mut client = Daemon::connect(Some(self.address()), None).await.unwrap().incidents();
        client.list_incidents(ListIncidentsRequest::default()).await.unwrap().into_inner().incidents
    }

    pub(crate) async fn incident(&self, wanted: impl Fn(&Incident) -> bool) -> Incident {
        eventually("an incident", async || self.incidents().await.into_iter().find(&wanted)).await
    }

    pub(crate) async fn weftctl(&self, line: &str) -> Finished {
        let mut weftctl = command(binary("weftctl"));
        run(weftctl.args(["-s", &self.address().to_string()]).args(line.split(' '))).await
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- the log of weft-fleet ----\n{}", self.log());
        }
    }
}
