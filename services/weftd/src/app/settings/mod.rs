//! weftd's settings: its own few, and each feature's.

#[cfg(test)]
mod declared_tests;
#[cfg(test)]
mod ibacm_tests;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod untidy_tests;

use std::{env, ops::RangeInclusive, path::PathBuf, time::Duration};

use nix::unistd::{geteuid, gethostname};
use weft_base::{
    access,
    settings::{ConfigError, Declared, Input, Live, Source, Sources, parse},
    store, telemetry,
};
use weft_host::sysfs::Sysfs;

use crate::{
    dataplane,
    features::{
        connections, doctor,
        ibacm::{self, AcmFiles},
        jobs, listeners, mesh, messaging, paths, ports,
    },
};

const SHUTDOWN_TIMEOUT: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_secs(3600);

weft_base::settings! {
    pub(crate) struct Settings {
        /// The node's name for peers, the API and traces.
        "name" => name: String = host_name() => "the host name", parse::name, OnRestart;
        /// The folder of the database.
        "state_dir" => state_dir: PathBuf = state_folder() => "see [Files](../configuration.md#files)", parse::path, OnRestart;
        /// Where sysfs is mounted, for the ports' metrics and the doctor.
        "sysfs" => sysfs: PathBuf = "/sys", parse::path, OnRestart;
        /// How long work gets to finish after SIGTERM.
        "shutdown.timeout" => shutdown_timeout: Duration = "10s", parse::duration(SHUTDOWN_TIMEOUT), OnReload;
    }
    parts {
        access: access::Settings,
        telemetry: telemetry::Settings,
        store: store::Settings,
        ports: ports::Settings,
        jobs: jobs::Settings,
        connections: connections::Settings,
        dataplane: dataplane::Settings,
        messaging: messaging::Settings,
        mesh: mesh::Settings,
        paths: paths::Settings,
        ibacm: ibacm::Settings,
        doctor: doctor::Settings,
        listeners: Declared<listeners::Spec>,
    }
}

/// Reads the settings, and the files of ibacm that they name.
pub(crate) fn load(sources: &Sources) -> Result<(Settings, AcmFiles), ConfigError> {
    let mut settings: Settings = sources.load()?;
    settings.check()?;
    let mut files = AcmFiles::read(&mut settings, |settings| &settings.ibacm)?;
    if settings.paths.path_cache_refresh_rate.source != Source::Default {
        files.notices.push(
            "path_cache.refresh_rate has no effect: a path is checked when it is used".into(),
        );
    }
    Ok((settings, files))
}

impl Settings {
    /// Refuses values that are wrong together.
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        self.access.check()?;
        self.messaging
            .check(&self.name.value, self.dataplane.messaging_key_file.value.is_some())?;
        self.mesh.check(self.messaging.messaging_listen.value.is_some())
    }
}

pub(super) fn doctor_setup(live: &Live<Settings>) -> doctor::Setup {
    let settings = live.get();
    doctor::Setup {
        expected: live.part(|it| &it.doctor),
        access: live.part(|it| &it.access),
        sysfs: Sysfs(settings.sysfs.value.clone()),
        history: doctor::History::new(Sysfs(settings.sysfs.value.clone())),
        state_dir: settings.state_dir.value.clone(),
        acm_socket: settings.ibacm.acm_socket.value.clone(),
        has_messaging: settings.messaging.messaging_listen.value.is_some(),
        partition: doctor::Partition {
            pkey: settings.messaging.messaging_pkey.value,
            ports: settings.messaging.messaging_ports.value.clone(),
        },
        max_connections: settings.dataplane.connections_max.value,
    }
}

fn host_name() -> Input {
    let name = gethostname().ok().map(|name| Input::Text(name.to_string_lossy().into()));
    name.filter(|name| parse::name(name).is_ok()).unwrap_or_else(|| "localhost".into())
}

fn state_folder() -> Input {
    let absolute = |path: &PathBuf| path.is_absolute();
    let xdg = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(absolute);
    let own = xdg.or_else(|| Some(env::home_dir().filter(absolute)?.join(".local/state")));
    match own {
        Some(folder) if !geteuid().is_root() => {
            Input::Text(folder.join("weft").display().to_string())
        }
        _ => "/var/lib/weft".into(),
    }
}
