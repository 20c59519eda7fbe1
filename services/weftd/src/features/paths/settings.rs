//! The settings of the SA and of the path cache, and the file's `[sa.ports.PORT]`.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use weft::{PortName, sa::Depth};
use weft_base::settings::{Declaration, Declared, Input, Table, parse, unknown_key};

use super::layers::{Field, Value};

/// The bounds of the SA's settings, which also hold for overrides made through the API.
pub(crate) const SA_DEPTH: RangeInclusive<u32> = 1..=1024;
pub(crate) const SA_TIMEOUT: RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_secs(60);
pub(crate) const SA_RETRIES: RangeInclusive<u32> = 0..=15;
pub(crate) const PATH_AGE: RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_hours(30 * 24);
const NEGATIVE_AGE: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_hours(1);
const SNAPSHOT_INTERVAL: RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_hours(24);
/// One host for each unicast LID, or 0 for no simulated subnet.
const SIMULATED_HOSTS: RangeInclusive<u16> = 0..=0xbfff;

weft_base::settings! {
    pub(crate) struct Settings {
        /// SA queries in flight on each port: 1 to 1024, or
        /// [`"auto"`](../path-cache.md#the-automatic-depth). Above [the kernel's
        /// cap](../path-cache.md#the-kernels-cap) of 16, more is no faster.
        "sa.depth" => sa_depth: Depth = "auto", depth, OnReload;
        /// The ceiling of `"auto"`.
        "sa.max_depth" => sa_max_depth: u32 = "16", parse::integer(SA_DEPTH), OnReload;
        /// How long to wait for each SA reply.
        "sa.timeout" => sa_timeout: Duration = "2s", parse::duration(SA_TIMEOUT), OnReload;
        /// How many times to repeat an unanswered query.
        "sa.retries" => sa_retries: u32 = "2", parse::integer(SA_RETRIES), OnReload;
        /// How many SA queries may wait on each port.
        /// Past it, a query fails with `QUEUE_FULL`.
        "sa.queue_limit" => sa_queue_limit: usize = "65536", parse::integer(1..=16_777_216), OnRestart;
        /// How many paths each port [caches](../path-cache.md).
        /// Past it, an old path is evicted.
        "path_cache.max_paths" => path_cache_max_paths: usize = "250000", parse::integer(1..=16_777_216), OnReload;
        /// The age from which a path is [checked before it is
        /// served](../path-cache.md#when-a-path-is-checked), or `"never"`.
        "path_cache.max_age" => path_cache_max_age: Option<Duration> = "1m", parse::or_never(parse::duration(PATH_AGE)), OnReload;
        /// How long "no such path" is remembered.
        "path_cache.negative_age" => path_cache_negative_age: Duration = "5s", parse::duration(NEGATIVE_AGE), OnReload;
        /// Has no effect.
        "path_cache.refresh_rate" => path_cache_refresh_rate: u32 = "10", parse::integer(1..=100_000), OnReload;
        /// Keeps a path for each service id, for fabrics whose QoS policy matches on it.
        "path_cache.by_service_id" => path_cache_by_service_id: bool = "false", parse::boolean, OnReload;
        /// How often the cache is saved. `"off"` also deletes the snapshots.
        "path_cache.snapshot_interval" => path_cache_snapshot_interval: Option<Duration> = "5m", parse::or_off(parse::duration(SNAPSHOT_INTERVAL)), OnReload;
        /// Adds a [simulated subnet](../path-cache.md#the-simulated-subnet) of this many hosts.
        "simulated_subnet.hosts" => simulated_subnet_hosts: u16 = "0", parse::integer(SIMULATED_HOSTS), OnRestart;
    }
    parts {
        sa_ports: Declared<PortSettings>,
    }
}

/// One port's own values.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PortSettings {
    port: PortName,
    values: BTreeMap<Field, Value>,
}

impl Settings {
    pub(crate) fn of_ports(&self) -> impl Iterator<Item = (&PortName, Value)> {
        let ports = self.sa_ports.items.values().map(|item| &item.value);
        ports.flat_map(|it| it.values.values().map(|&value| (&it.port, value)))
    }

    /// What the SA's engines start with.
    pub(crate) fn engine_config(&self) -> weft::sa::Config {
        let mut config = weft::sa::Config::default();
        config.queue_limit = self.sa_queue_limit.value;
        config.simulated_hosts = Some(self.simulated_subnet_hosts.value).filter(|&n| n > 0);
        config
    }
}

impl Declaration for PortSettings {
    const TABLE: Table = Table { name: "sa.ports", max_items: usize::MAX, needs: None };
    type Draft = BTreeMap<Field, Value>;

    fn split(rest: &str) -> Result<(&str, &str), String> {
        rest.rsplit_once('.').ok_or(r#"it belongs in a table such as [sa.ports."mlx5_0:1"]"#.into())
    }

    fn set(values: &mut Self::Draft, _: &str, key: &str, input: &Input) -> Result<(), String> {
        let value = match Field::named(key) {
            Some(Field::Depth) => Value::Depth(depth(input)?),
            Some(Field::Timeout) => Value::Timeout(parse::duration(SA_TIMEOUT)(input)?),
            Some(Field::Retries) => Value::Retries(parse::integer(SA_RETRIES)(input)?),
            None => return Err(unknown_key(key, &Field::ALL.map(Field::name))),
        };
        values.insert(value.field(), value);
        Ok(())
    }

    fn complete(values: Self::Draft, name: &str) -> Result<Self, String> {
        Ok(Self { port: parse::port(name)?, values })
    }
}

fn depth(input: &Input) -> Result<Depth, String> {
    input.text()?.parse().map_err(|_| input.expected("auto, or a whole number from 1 to 1024"))
}
