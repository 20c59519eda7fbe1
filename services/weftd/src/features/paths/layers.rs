//! Which value of each SA setting wins: the port's override, else the node's, else what is
//! configured for the port, else for the node.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use weft::{
    PortName,
    sa::{CacheSettings, Depth, InvalidSetting, Settings},
};
use weft_base::settings::Source;

use super::settings;

/// A smaller step of the wall clock is not worth a write.
const CLOCK_STEP: Duration = Duration::from_secs(1);

/// One port, or with `None`, the whole node.
pub(crate) type Scope = Option<PortName>;

/// A setting that can be overridden.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Field {
    Depth,
    Timeout,
    Retries,
}

impl Field {
    pub(crate) const ALL: [Self; 3] = [Self::Depth, Self::Timeout, Self::Retries];

    /// The field's name in masks, events and the database.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Depth => "depth",
            Self::Timeout => "timeout",
            Self::Retries => "retries",
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|field| field.name() == name)
    }
}

/// A value of one setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    Depth(Depth),
    Timeout(Duration),
    Retries(u32),
}

impl Value {
    /// Reads what `Display` wrote, if it is within the setting's range.
    pub(crate) fn parse(field: Field, text: &str) -> Option<Self> {
        let value = match field {
            Field::Depth => Self::Depth(text.parse().ok()?),
            Field::Timeout => Self::Timeout(humantime::parse_duration(text).ok()?),
            Field::Retries => Self::Retries(text.parse().ok()?),
        };
        value.checked().ok()
    }

    pub(crate) fn checked(self) -> Result<Self, InvalidSetting> {
        self.applied_to(Settings::default()).map(|_| self)
    }

    pub(crate) fn field(self) -> Field {
        match self {
            Self::Depth(_) => Field::Depth,
            Self::Timeout(_) => Field::Timeout,
            Self::Retries(_) => Field::Retries,
        }
    }

    fn applied_to(self, settings: Settings) -> Result<Settings, InvalidSetting> {
        match self {
            Self::Depth(depth) => settings.with_depth(depth),
            Self::Timeout(timeout) => settings.with_timeout(timeout),
            Self::Retries(retries) => settings.with_retries(retries),
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Depth(depth) => depth.fmt(f),
            Self::Timeout(timeout) => humantime::format_duration(timeout).fmt(f),
            Self::Retries(retries) => retries.fmt(f),
        }
    }
}

/// A value that an operator set through the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Override {
    pub(crate) value: Value,
    pub(crate) expire_time: Option<SystemTime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Configured(Source),
    NodeOverride,
    PortOverride,
}

/// The value that wins, and where it comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Winner {
    pub(crate) value: Value,
    pub(crate) source: Origin,
    pub(crate) expire_time: Option<SystemTime>,
}

/// Every source of the SA's settings. Each value was checked on its way in.
pub(crate) struct Layers {
    pub(super) configured: Arc<settings::Settings>,
    /// Overrides expire by the monotonic clock. `expire_time` is for display, and for the next start.
    overrides: BTreeMap<(Scope, Field), (Override, Option<Instant>)>,
}

impl Layers {
    pub(super) fn new(configured: Arc<settings::Settings>) -> Self {
        Self { configured, overrides: BTreeMap::new() }
    }

    pub(crate) fn winner(&self, scope: &Scope, field: Field) -> Winner {
        let find = |scope: &Scope, source| {
            let Override { value, expire_time } = self.get(scope, field)?;
            Some(Winner { value, source, expire_time })
        };
        let of_port = scope.as_ref().and_then(|_| find(scope, Origin::PortOverride));
        let overridden = of_port.or_else(|| find(&None, Origin::NodeOverride));
        overridden.unwrap_or_else(|| configured(&self.configured, scope, field))
    }

    pub(crate) fn settings(&self, scope: &Scope) -> Settings {
        let base = Settings::default().with_max_depth(self.configured.sa_max_depth.value);
        Field::ALL.into_iter().fold(base.unwrap_or_default(), |settings, field| {
            self.winner(scope, field).value.applied_to(settings).unwrap_or(settings)
        })
    }

    pub(crate) fn queue_limit(&self) -> usize {
        self.configured.sa_queue_limit.value
    }

    pub(super) fn cache_settings(&self) -> CacheSettings {
        let mut cache = CacheSettings::default();
        cache.max_paths = self.configured.path_cache_max_paths.value;
        cache.max_age = self.configured.path_cache_max_age.value;
        cache.negative_age = self.configured.path_cache_negative_age.value;
        cache.by_service_id = self.configured.path_cache_by_service_id.value;
        cache
    }

    /// The settings of each port that has a value of its own.
    pub(crate) fn exceptions(&self) -> BTreeMap<PortName, Settings> {
        let overridden = self.overrides.keys().filter_map(|(scope, _)| scope.as_ref());
        let ports = overridden.chain(self.configured.of_ports().map(|(port, _)| port));
        ports.map(|port| (port.clone(), self.settings(&Some(port.clone())))).collect()
    }

    pub(crate) fn overrides(&self) -> Vec<(Scope, Override)> {
        self.overrides.iter().map(|((scope, _), &(entry, _))| (scope.clone(), entry)).collect()
    }

    pub(super) fn get(&self, scope: &Scope, field: Field) -> Option<Override> {
        Some(self.overrides.get(&(scope.clone(), field))?.0)
    }

    /// Replaces an override with one that lasts until `deadline`, or with `None`, removes it.
    pub(super) fn put(
        &mut self,
        scope: Scope,
        field: Field,
        new: Option<Override>,
        deadline: Option<Instant>,
    ) {
        match new {
            Some(new) => self.overrides.insert((scope, field), (new, deadline)),
            None => self.overrides.remove(&(scope, field)),
        };
    }

    pub(super) fn next_expiry(&self) -> Option<Instant> {
        self.overrides.values().filter_map(|&(_, deadline)| deadline).min()
    }

    /// Removes and returns the expired overrides.
    pub(super) fn expire(&mut self, now: Instant) -> Fields {
        let ran_out =
            |_: &_, (_, deadline): &mut (_, Option<_>)| deadline.is_some_and(|at| at <= now);
        by_scope(self.overrides.extract_if(.., ran_out).map(|(key, _)| key))
    }

    /// Corrects the expire times after a step of the wall clock, and returns the changed fields.
    pub(super) fn follow_clock(&mut self, now: Instant, wall: SystemTime) -> Fields {
        by_scope(self.overrides.iter_mut().filter_map(|(key, (entry, deadline))| {
            let end = wall + (*deadline)?.saturating_duration_since(now);
            let step =
                end.duration_since(entry.expire_time?).unwrap_or_else(|back| back.duration());
            (step >= CLOCK_STEP).then(|| {
                entry.expire_time = Some(end);
                key.clone()
            })
        }))
    }
}

pub(super) type Fields = BTreeMap<Scope, Vec<Field>>;

fn by_scope(keys: impl Iterator<Item = (Scope, Field)>) -> Fields {
    let mut fields = Fields::new();
    keys.for_each(|(scope, field)| fields.entry(scope).or_default().push(field));
    fields
}

fn configured(settings: &settings::Settings, scope: &Scope, field: Field) -> Winner {
    let settings::Settings { sa_depth, sa_timeout, sa_retries, .. } = settings;
    let of_port = settings
        .of_ports()
        .find(|(port, value)| scope.as_ref() == Some(port) && value.field() == field);
    let (value, source) = match (of_port, field) {
        (Some((_, value)), _) => (value, Source::File),
        (None, Field::Depth) => (Value::Depth(sa_depth.value), sa_depth.source),
        (None, Field::Timeout) => (Value::Timeout(sa_timeout.value), sa_timeout.source),
        (None, Field::Retries) => (Value::Retries(sa_retries.value), sa_retries.source),
    };
    Winner { value, source: Origin::Configured(source), expire_time: None }
}

/// What a reload changes, for the node and for each port that either file names.
pub(super) fn reloaded(old: &settings::Settings, new: &settings::Settings) -> Vec<(Scope, Value)> {
    let ports = old.of_ports().chain(new.of_ports());
    let ports = ports.map(|(port, value)| (Some(port.clone()), value.field()));
    let all: BTreeSet<_> = Field::ALL.map(|field| (None, field)).into_iter().chain(ports).collect();
    let changed = |(scope, field): (Scope, Field)| {
        let value = configured(new, &scope, field).value;
        (value != configured(old, &scope, field).value).then_some((scope, value))
    };
    all.into_iter().filter_map(changed).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::features::paths::settings::{SA_DEPTH, SA_RETRIES, SA_TIMEOUT};

    #[test]
    fn whatever_the_configuration_allows_is_valid_and_reads_back() {
        let (least, most) = (Depth::Fixed(*SA_DEPTH.start()), Depth::Fixed(*SA_DEPTH.end()));
        let depths = [least, most, Depth::Auto].map(Value::Depth);
        let retries = [*SA_RETRIES.start(), *SA_RETRIES.end()].map(Value::Retries);
        let odd = Duration::new(1, 234_567_891);
        let timeouts = [*SA_TIMEOUT.start(), odd, *SA_TIMEOUT.end()].map(Value::Timeout);
        for value in depths.into_iter().chain(retries).chain(timeouts) {
            assert_eq!(Value::parse(value.field(), &value.to_string()), Some(value));
        }
        assert_eq!(["0", "fast"].map(|text| Value::parse(Field::Depth, text)), [None; 2]);
    }
}
