//! The table of settings. docs/configuration.md describes each, and a test holds it to that.

use std::{env, net::SocketAddr, ops::RangeInclusive, path::PathBuf, time::Duration};

use nix::unistd::{geteuid, gethostname};
use tracing::Level;
use weft::{PollMode, PortName, messaging::RailGroups, sa::Depth};
use weft_client::socket;
use weft_proto::v1::SettingSource;

use super::{
    Declared, Input, Setting, Slot,
    access::{self, Grantee},
    keys::{self, KeyFile},
    listen::{self, GrpcAddress},
    mesh::{self, Host},
    parse::{self, KIB, TIB},
    tls::{self, PemFile},
};
use crate::{access::Permission, telemetry::logs::LogFormat};

/// The bounds of the SA's settings, which also hold for overrides made through the API.
pub(crate) const SA_DEPTH: RangeInclusive<u32> = 1..=1024;
pub(crate) const SA_TIMEOUT: RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_secs(60);
pub(crate) const SA_RETRIES: RangeInclusive<u32> = 0..=15;

pub(super) const PATH_AGE: RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_hours(30 * 24);
const NEGATIVE_AGE: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_hours(1);
const SNAPSHOT_INTERVAL: RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_hours(24);
const ACM_TIMEOUT: RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_hours(1);
const MESSAGE_QUEUE: RangeInclusive<u64> = 1024 * KIB..=TIB;
const PEER_TIMEOUT: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_hours(1);
/// From InfiniBand's smallest to nearly the most that an IP packet holds.
const UDP_MTU: RangeInclusive<u16> = 256..=65_000;
const MESH_REFRESH: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_hours(24);
const MESH_INTERVAL: RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_mins(1);
const MESH_TIMEOUT: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_mins(1);
const MESH_WINDOW: RangeInclusive<Duration> = Duration::from_secs(2)..=Duration::from_hours(1);
const SHUTDOWN_TIMEOUT: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_secs(3600);
const HISTORY_ROWS: RangeInclusive<u32> = 1..=100_000_000;
/// One host for each unicast LID, or 0 for no simulated subnet.
const SIMULATED_HOSTS: RangeInclusive<u16> = 0..=0xbfff;

const LOG_LEVELS: &[(&str, Level)] = &[
    ("error", Level::ERROR),
    ("warn", Level::WARN),
    ("info", Level::INFO),
    ("debug", Level::DEBUG),
    ("trace", Level::TRACE),
];
const LOG_FORMATS: &[(&str, LogFormat)] = &[("text", LogFormat::Text), ("json", LogFormat::Json)];
const MTUS: &[(&str, u32)] =
    &[("256", 256), ("512", 512), ("1024", 1024), ("2048", 2048), ("4096", 4096)];
const POLL_MODES: &[(&str, PollMode)] =
    &[("adaptive", PollMode::Adaptive), ("sleep", PollMode::Sleep), ("spin", PollMode::Spin)];

/// When a new value takes effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Applies {
    OnReload,
    OnRestart,
}

/// Each row is `key => field: type = default, parser, when it applies;`.
macro_rules! settings {
    ($($key:literal => $field:ident: $type:ty = $default:expr, $parse:expr, $applies:ident;)*) => {
        /// The value of every setting.
        #[derive(Clone, Debug, PartialEq)]
        pub(crate) struct Settings {
            $(pub(crate) $field: Setting<$type>,)*
            pub(crate) declared: Declared,
            /// Those of ibacm's files that held something when these settings were read.
            pub(super) filled_acm_files: Vec<PathBuf>,
        }

        impl Settings {
            pub(super) const KEYS: &[&str] = &[$($key),*];

            pub(super) fn defaults() -> Result<Self, String> {
                Ok(Self {
                    $($field: Setting::new(Input::from($default), SettingSource::Default, $parse)
                        .map_err(|problem| format!("{}: {problem}", $key))?,)*
                    declared: Declared::default(),
                    filled_acm_files: Vec::new(),
                })
            }

            /// Gives `None` when there is no such key.
            pub(super) fn set(
                &mut self,
                key: &str,
                input: Input,
                source: SettingSource,
            ) -> Option<Result<(), String>> {
                match key {
                    $($key => Some(Setting::new(input, source, $parse).map(|new| self.$field = new)),)*
                    _ => None,
                }
            }

            pub(super) fn slots(&self) -> Vec<Slot<'_>> {
                vec![$(Slot { key: $key, input: &self.$field.input, source: self.$field.source }),*]
            }

            /// Takes from `new` what applies on reload, and lists every key whose value differs.
            pub(super) fn adopt(&mut self, new: Self) -> Vec<(&'static str, Applies)> {
                let mut changed = Vec::new();
                $(
                    if self.$field.value != new.$field.value {
                        changed.push(($key, Applies::$applies));
                    }
                    if Applies::$applies == Applies::OnReload {
                        self.$field = new.$field;
                    }
                )*
                changed.extend(self.declared.changes(&new.declared).map(|key| (key, Applies::OnReload)));
                self.declared = new.declared;
                self.filled_acm_files = new.filled_acm_files;
                changed
            }
        }
    };
}

settings! {
    "name" => name: String = host_name(), parse::name, OnRestart;
    "state_dir" => state_dir: PathBuf = state_folder(), parse::path, OnRestart;
    "sysfs" => sysfs: PathBuf = "/sys", parse::path, OnRestart;
    "grpc.listen" => grpc_listen: Vec<GrpcAddress> = grpc_socket(), listen::grpc_addresses, OnRestart;
    "grpc.allow_insecure_remote" => grpc_allow_insecure_remote: bool = "false", parse::boolean, OnRestart;
    "grpc.tls.cert_file" => grpc_tls_cert_file: Option<PemFile> = "off", parse::or_off(tls::read), OnReload;
    "grpc.tls.key_file" => grpc_tls_key_file: Option<PemFile> = "off", parse::or_off(tls::read), OnReload;
    "grpc.tls.client_ca_file" => grpc_tls_client_ca_file: Option<PemFile> = "off", parse::or_off(tls::read), OnReload;
    "access.view" => access_view: Vec<Grantee> = Input::List(Vec::new()), access::grantees, OnReload;
    "access.resolve" => access_resolve: Vec<Grantee> = Input::List(Vec::new()), access::grantees, OnReload;
    "access.admit" => access_admit: Vec<Grantee> = Input::List(Vec::new()), access::grantees, OnReload;
    "access.data" => access_data: Vec<Grantee> = Input::List(Vec::new()), access::grantees, OnReload;
    "access.admin" => access_admin: Vec<Grantee> = Input::List(Vec::new()), access::grantees, OnReload;
    "access.insecure_remote" => access_insecure_remote: Vec<Permission> = "view", access::permissions, OnReload;
    "http.listen" => http_listen: Option<SocketAddr> = "127.0.0.1:9460", parse::or_off(listen::address), OnRestart;
    "http.status_page" => http_status_page: bool = "true", parse::boolean, OnRestart;
    "http.allow_insecure_remote" => http_allow_insecure_remote: bool = "false", parse::boolean, OnReload;
    "http.host_names" => http_host_names: Vec<String> = Input::List(Vec::new()), listen::host_names, OnReload;
    "otlp.endpoint" => otlp_endpoint: Option<String> = "off", parse::or_off(parse::http_url), OnRestart;
    "otlp.sample_ratio" => otlp_sample_ratio: f64 = "1", parse::ratio, OnReload;
    "otlp.follow_parent" => otlp_follow_parent: bool = "true", parse::boolean, OnReload;
    "log.format" => log_format: LogFormat = "text", parse::one_of(LOG_FORMATS), OnRestart;
    "log.level" => log_level: Level = "info", parse::one_of(LOG_LEVELS), OnReload;
    "shutdown.timeout" => shutdown_timeout: Duration = "10s", parse::duration(SHUTDOWN_TIMEOUT), OnReload;
    "history.max_connections" => history_max_connections: u32 = "100000", parse::integer(0..=*HISTORY_ROWS.end()), OnReload;
    "history.max_events" => history_max_events: u32 = "100000", parse::integer(HISTORY_ROWS), OnReload;
    "history.max_audit_records" => history_max_audit_records: u32 = "20000", parse::integer(HISTORY_ROWS), OnReload;
    "worker.poll" => worker_poll: PollMode = "adaptive", parse::one_of(POLL_MODES), OnRestart;
    "connections.max" => connections_max: usize = "65536", parse::integer(1..=16_777_216), OnRestart;
    "connections.receive_buffer" => connections_receive_buffer: u64 = "64MiB", parse::size(256 * KIB..=TIB), OnRestart;
    "connections.receive_budget" => connections_receive_budget: u64 = "256MiB", parse::size(256 * KIB..=TIB), OnRestart;
    "connections.keepalive" => connections_keepalive: Option<Duration> = "30s", parse::or_off(parse::duration(PEER_TIMEOUT)), OnRestart;
    "connections.allow_keyless" => connections_allow_keyless: bool = "false", parse::boolean, OnReload;
    "connections.region_memory" => connections_region_memory: u64 = "1GiB", parse::size(0..=TIB), OnRestart;
    "messaging.listen" => messaging_listen: Option<SocketAddr> = "off", parse::or_off(listen::address), OnRestart;
    "messaging.key_file" => messaging_key_file: Option<KeyFile> = "off", parse::or_off(keys::read), OnReload;
    "messaging.allow_unauthenticated" => messaging_allow_unauthenticated: bool = "false", parse::boolean, OnRestart;
    "messaging.inbox" => messaging_inbox: u64 = "256MiB", parse::size(MESSAGE_QUEUE), OnRestart;
    "messaging.outbox" => messaging_outbox: u64 = "256MiB", parse::size(MESSAGE_QUEUE), OnRestart;
    "messaging.max_peers" => messaging_max_peers: usize = "65536", parse::integer(1..=1_048_576), OnRestart;
    "messaging.peer_timeout" => messaging_peer_timeout: Duration = "15s", parse::duration(PEER_TIMEOUT), OnRestart;
    "messaging.udp_mtu" => messaging_udp_mtu: Option<u16> = "auto", parse::or_auto(parse::integer(UDP_MTU)), OnRestart;
    "messaging.ports" => messaging_ports: Option<Vec<PortName>> = "auto", parse::ports, OnRestart;
    "messaging.traffic_class" => messaging_traffic_class: u8 = "0", parse::integer(0..=u8::MAX), OnRestart;
    "messaging.service_level" => messaging_service_level: u8 = "0", parse::integer(0..=7), OnRestart;
    "messaging.echo" => messaging_echo: bool = "false", parse::boolean, OnReload;
    "mesh.peers" => mesh_peers: Vec<Host> = "off", mesh::hosts, OnReload;
    "mesh.peers_file" => mesh_peers_file: Option<PathBuf> = "off", parse::or_off(parse::path), OnReload;
    "mesh.peers_dns" => mesh_peers_dns: Option<Host> = "off", parse::or_off(mesh::host), OnReload;
    "mesh.refresh" => mesh_refresh: Duration = "30s", parse::duration(MESH_REFRESH), OnReload;
    "mesh.fan_out" => mesh_fan_out: usize = "8", parse::integer(1..=64), OnReload;
    "mesh.interval" => mesh_interval: Duration = "200ms", parse::duration(MESH_INTERVAL), OnReload;
    "mesh.timeout" => mesh_timeout: Duration = "5s", parse::duration(MESH_TIMEOUT), OnReload;
    "mesh.window" => mesh_window: Duration = "1m", parse::duration(MESH_WINDOW), OnReload;
    "mesh.rail_groups" => mesh_rail_groups: RailGroups = "one", mesh::rail_groups, OnReload;
    "mesh.interfaces" => mesh_interfaces: Vec<String> = "none", mesh::interfaces, OnRestart;
    "sa.depth" => sa_depth: Depth = "auto", parse::depth, OnReload;
    "sa.max_depth" => sa_max_depth: u32 = "16", parse::integer(SA_DEPTH), OnReload;
    "sa.timeout" => sa_timeout: Duration = "2s", parse::duration(SA_TIMEOUT), OnReload;
    "sa.retries" => sa_retries: u32 = "2", parse::integer(SA_RETRIES), OnReload;
    "sa.queue_limit" => sa_queue_limit: usize = "65536", parse::integer(1..=16_777_216), OnRestart;
    "path_cache.max_paths" => path_cache_max_paths: usize = "250000", parse::integer(1..=16_777_216), OnReload;
    "path_cache.max_age" => path_cache_max_age: Option<Duration> = "1m", parse::or_never(parse::duration(PATH_AGE)), OnReload;
    "path_cache.negative_age" => path_cache_negative_age: Duration = "5s", parse::duration(NEGATIVE_AGE), OnReload;
    "path_cache.refresh_rate" => path_cache_refresh_rate: u32 = "10", parse::integer(1..=100_000), OnReload;
    "path_cache.by_service_id" => path_cache_by_service_id: bool = "false", parse::boolean, OnReload;
    "path_cache.snapshot_interval" => path_cache_snapshot_interval: Option<Duration> = "5m", parse::or_off(parse::duration(SNAPSHOT_INTERVAL)), OnReload;
    "acm.socket" => acm_socket: Option<PathBuf> = "off", parse::or_off(parse::path), OnRestart;
    "acm.tcp_port" => acm_tcp_port: Option<u16> = "off", parse::or_off(parse::integer(0..=u16::MAX)), OnRestart;
    "acm.links" => acm_links: bool = "true", parse::boolean, OnRestart;
    "acm.max_clients" => acm_max_clients: usize = "16384", parse::integer(1..=1_048_576), OnReload;
    "acm.timeout" => acm_timeout: Duration = "30s", parse::duration(ACM_TIMEOUT), OnReload;
    "acm.options" => acm_options: Option<PathBuf> = "off", parse::or_off(parse::path), OnReload;
    "acm.addresses" => acm_addresses: Option<PathBuf> = "off", parse::or_off(parse::path), OnReload;
    "acm.addresses_include_ips" => acm_addresses_include_ips: bool = "false", parse::boolean, OnReload;
    "acm.hosts" => acm_hosts: Option<PathBuf> = "off", parse::or_off(parse::path), OnReload;
    "acm.routes" => acm_routes: Option<PathBuf> = "off", parse::or_off(parse::path), OnReload;
    "expect.ports" => expect_ports: Option<Vec<PortName>> = "auto", parse::ports, OnReload;
    "expect.rate" => expect_rate: Option<u32> = "off", parse::or_off(parse::megabits), OnReload;
    "expect.mtu" => expect_mtu: Option<u32> = "off", parse::or_off(parse::one_of(MTUS)), OnReload;
    "simulated_subnet.hosts" => simulated_subnet_hosts: u16 = "0", parse::integer(SIMULATED_HOSTS), OnRestart;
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

fn grpc_socket() -> Input {
    Input::List(vec![GrpcAddress::Unix(socket::default_path(geteuid().as_raw())).to_string()])
}
