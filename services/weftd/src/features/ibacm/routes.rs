//! Preloads the path cache from ibacm's route file.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use tokio::{fs, task::spawn_blocking, time::sleep};
use weft::{
    PortName,
    sa::{Gid, Lid, LocalPort, Port, Sa},
};
use weft_base::{events::Events, feature::Context, settings::Live};

use super::{AcmEvent, Settings, read_routes};

/// How soon a port that gets its LID after the start has its routes.
const PORT_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Preloads the ports that are up, and then watches the others in the background.
pub(super) async fn start(context: &Context, settings: Live<Settings>, engines: &Sa) {
    let (context, engines) = (context.clone(), engines.clone());
    let mut preloader = Preloader { context, settings, engines, file: None, done: BTreeMap::new() };
    preloader.look_at_file().await;
    preloader.preload_new_ports().await;
    let Context { tasks, stopping, .. } = preloader.context.clone();
    tasks.spawn(stopping.run_until_cancelled_owned(preloader.run()));
}

struct Preloader {
    context: Context,
    settings: Live<Settings>,
    engines: Sa,
    /// The route file and its modification time.
    file: Option<(PathBuf, Option<SystemTime>)>,
    /// The addresses that each port had when the file was read for it.
    done: BTreeMap<PortName, (Gid, Lid)>,
}

impl Preloader {
    async fn run(mut self) {
        loop {
            tokio::select! {
                _ = self.settings.reloaded() => self.look_at_file().await,
                () = sleep(PORT_CHECK_INTERVAL), if self.file.is_some() => {}
            }
            self.preload_new_ports().await;
        }
    }

    /// An unchanged file is not loaded again, or SIGHUP would bring back paths that were flushed.
    async fn look_at_file(&mut self) {
        let path = self.settings.latest().acm_routes.value.clone();
        let mut file = None;
        if let Some(path) = path {
            let changed = fs::metadata(&path).await.and_then(|file| file.modified()).ok();
            file = Some((path, changed));
        }
        if self.file != file {
            self.file = file;
            self.done.clear();
        }
    }

    async fn preload_new_ports(&mut self) {
        let Some((path, changed)) = self.file.clone() else { return };
        let mut ports: Vec<_> = self.engines.ports().into_iter().map(|p| (p.local(), p)).collect();
        ports.retain(|(LocalPort { gid, lid, .. }, port)| {
            lid.0 != 0 && self.done.insert(port.name().clone(), (*gid, *lid)) != Some((*gid, *lid))
        });
        if !ports.is_empty() {
            let events = self.context.events.clone();
            let age = changed.and_then(|time| time.elapsed().ok()).unwrap_or(Duration::MAX);
            // A panic in `preload` has already been printed.
            let _ = spawn_blocking(move || preload(&path, age, &ports, &events)).await;
        }
    }
}

/// The paths are as old as the file. A failure is only a warning, since the SA has the same paths.
fn preload(path: &Path, age: Duration, ports: &[(LocalPort, Port)], events: &Events) {
    let warn = |subject: String, cause: String| {
        let message = format!("no routes were preloaded: {cause}");
        events.record(AcmEvent::PreloadFailed, subject, message);
    };
    let sources: Vec<_> = ports.iter().map(|(local, _)| local.gid).collect();
    let file = match read_routes(path, &sources) {
        Ok(file) => file,
        Err(error) => return warn(String::new(), error.to_string()),
    };
    for (local @ LocalPort { gid, lid, .. }, port) in ports {
        let (name, path) = (port.name().to_string(), path.display());
        match local.first_key().and_then(|pkey| file.paths(*gid, *lid, pkey)) {
            Some(paths) => {
                let (listed, taken) = (paths.len(), port.preload_aged(paths, age));
                let message = format!("preloaded {taken} of {listed} routes of {name} from {path}");
                events.record(AcmEvent::Preloaded, name, message);
            }
            None => warn(name, format!("{path} has no routes from the port {gid} at LID {lid}")),
        }
    }
}
