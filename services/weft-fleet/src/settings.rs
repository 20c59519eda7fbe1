//! weft-fleet's settings.

use std::{ops::RangeInclusive, path::PathBuf, time::Duration};

use weft_base::{
    access,
    settings::{self, ConfigError, Entry, Input, Source, Sources, parse},
    store, telemetry,
};
use weft_client::{host::Host, targets, tls::Tls};

use crate::{kubernetes::Taint, policy::Limits, tracker::Timing};

const INTERVAL: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_mins(1);
const DELAY: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_hours(24);
const LEASE: RangeInclusive<Duration> = Duration::from_secs(2)..=Duration::from_mins(10);
const TAINTS: &[(&str, Taint)] =
    &[("off", Taint::Off), ("dry-run", Taint::DryRun), ("on", Taint::On)];

weft_base::settings! {
    pub(crate) struct Settings {
        /// The folder of the database.
        "state_dir" => state_dir: PathBuf = "/var/lib/weft-fleet", parse::path, OnRestart;
        /// A host list, or the path of a host file.
        "nodes.list" => nodes_list: Option<String> = "off", parse::or_off(list), OnReload;
        /// A `NAME[:PORT]`, each of whose addresses is a node.
        "nodes.dns" => nodes_dns: Option<Host> = "off", parse::or_off(|it| Host::parse(it.text()?)), OnReload;
        /// The time between rounds.
        "nodes.interval" => nodes_interval: Duration = "5s", parse::duration(INTERVAL), OnReload;
        /// The authorities that sign the nodes' certificates.
        "nodes.tls.ca_file" => nodes_tls_ca_file: Option<PathBuf> = "off", parse::or_off(parse::path), OnReload;
        /// weft-fleet's certificate as their client.
        "nodes.tls.cert_file" => nodes_tls_cert_file: Option<PathBuf> = "off", parse::or_off(parse::path), OnReload;
        /// Its private key.
        "nodes.tls.key_file" => nodes_tls_key_file: Option<PathBuf> = "off", parse::or_off(parse::path), OnReload;
        /// The name in every node's certificate, if that is not the host that is listed.
        "nodes.tls.server_name" => nodes_tls_server_name: Option<String> = "off", parse::or_off(parse::name), OnReload;
        /// How long a fault must last to open an incident.
        "incidents.open_after" => incidents_open_after: Duration = "10s", parse::duration(DELAY), OnReload;
        /// How long it must be gone to end the incident.
        "incidents.end_after" => incidents_end_after: Duration = "90s", parse::duration(DELAY), OnReload;
        /// How many incidents the database keeps.
        "history.max_incidents" => history_max_incidents: u32 = "100000", parse::integer(store::HISTORY_ROWS), OnReload;
        /// How long an incident must be open before its node is marked.
        "marks.after" => marks_after: Duration = "2m", parse::duration(DELAY), OnReload;
        /// How long a marked node must have no incident before it is released.
        "marks.release_after" => marks_release_after: Duration = "5m", parse::duration(DELAY), OnReload;
        /// The share of the nodes that may be marked.
        "marks.budget" => marks_budget: f64 = "0.05", parse::ratio, OnReload;
        /// The Service whose pods are the nodes. With it, marks are kept on the Nodes.
        "kubernetes.service" => kubernetes_service: Option<String> = "off", parse::or_off(parse::name), OnRestart;
        /// Whether a marked Node is tainted too.
        "kubernetes.taint" => kubernetes_taint: Taint = "off", parse::one_of(TAINTS), OnRestart;
        /// How long a replica waits for a silent leader.
        "kubernetes.lease" => kubernetes_lease: Duration = "30s", parse::duration(LEASE), OnRestart;
    }
    parts {
        access: access::Settings,
        telemetry: telemetry::Settings,
        store: store::Settings,
    }
}

fn list(input: &Input) -> Result<String, String> {
    match input {
        Input::Text(text) => Ok(text.clone()),
        Input::List(items) => Ok(items.join(",")),
    }
}

impl Settings {
    /// It reads files, so it can block.
    pub(crate) fn load(sources: &Sources) -> Result<Self, ConfigError> {
        let mut own: Self = sources.load()?;
        // weftd's defaults would clash with a weftd on the same host.
        let socket = format!("unix:{}", own.state_dir.value.join("fleet.sock").display());
        for (key, source, input) in [
            ("grpc.listen", own.access.grpc_listen.source, Input::List(vec![socket])),
            ("http.listen", own.access.http_listen.source, "127.0.0.1:9462".into()),
        ] {
            if source == Source::Default {
                let entry = Entry { place: "the defaults".into(), key: key.into(), input, source };
                settings::apply(&mut own, &entry)?;
            }
        }
        own.access.check()?;
        own.tls()?;
        if let Some(list) = &own.nodes_list.value {
            targets::parse(list).map_err(|error| ConfigError::new("nodes.list", error))?;
        } else if own.nodes_dns.value.is_none() && own.kubernetes_service.value.is_none() {
            return Err(ConfigError::new(
                "nodes",
                "none is listed; give --nodes, or set nodes.dns or kubernetes.service",
            ));
        }
        Ok(own)
    }

    /// Reads the files with which the nodes are called.
    pub(crate) fn tls(&self) -> Result<Option<Tls>, ConfigError> {
        let files = [&self.nodes_tls_ca_file, &self.nodes_tls_cert_file, &self.nodes_tls_key_file];
        let tls = match files.map(|it| it.value.as_deref()) {
            [None, None, None] => return Ok(None),
            [Some(ca), Some(cert), Some(key)] => {
                let name = self.nodes_tls_server_name.value.clone();
                Tls::load(ca, cert, key, name).map_err(|error| error.to_string())
            }
            _ => Err("give all of ca_file, cert_file and key_file, or none".into()),
        };
        tls.map(Some).map_err(|problem| ConfigError::new("nodes.tls", problem))
    }

    pub(crate) fn timing(&self) -> Timing {
        Timing {
            open_after: self.incidents_open_after.value,
            end_after: self.incidents_end_after.value,
        }
    }

    pub(crate) fn limits(&self) -> Limits {
        Limits {
            after: self.marks_after.value,
            release_after: self.marks_release_after.value,
            budget: self.marks_budget.value,
        }
    }
}
