//! OpenTelemetry's standard variables. They are often set for a whole node, so an unusable one only causes a
//! warning, as their specification asks.

use std::{collections::HashMap, env, fmt::Display, ops::RangeInclusive};

use crate::settings::{Input, parse};

pub(super) struct Variables(pub(super) HashMap<String, String>);

impl Variables {
    pub(super) fn of_process() -> Self {
        let text = env::vars_os().map(|(name, value)| {
            (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned())
        });
        Self(text.filter(|(name, _)| name.starts_with("OTEL_")).collect())
    }

    /// An empty variable counts as unset.
    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    pub(super) fn parse<T>(
        &self,
        name: &str,
        parse: impl Fn(&Input) -> Result<T, String>,
    ) -> Option<T> {
        parse(&self.text(name)?.into()).inspect_err(|problem| warn(name, problem)).ok()
    }

    pub(super) fn number(&self, name: &str, range: RangeInclusive<usize>) -> Option<usize> {
        self.parse(name, parse::integer(range))
    }

    pub(super) fn disable_traces(&self) -> bool {
        let lacks_otlp =
            |list: &str| !list.split(',').any(|it| it.trim().eq_ignore_ascii_case("otlp"));
        self.parse("OTEL_SDK_DISABLED", parse::boolean) == Some(true)
            || self.text("OTEL_TRACES_EXPORTER").is_some_and(lacks_otlp)
    }

    /// The collector, if it is one that weftd can talk to.
    pub(super) fn endpoint(&self) -> Option<String> {
        let endpoint = self.parse(&self.for_traces("ENDPOINT"), parse::http_url)?;
        let protocol = self.for_traces("PROTOCOL");
        if self.text(&protocol).is_some_and(|protocol| protocol != "grpc") {
            tracing::warn!("sending no traces: {protocol} is not grpc, which alone weftd speaks");
            return None;
        }
        Some(endpoint)
    }

    /// The exporter's variable for traces, if that is set, and else the one for all signals.
    pub(super) fn for_traces(&self, what: &str) -> String {
        let own = format!("OTEL_EXPORTER_OTLP_TRACES_{what}");
        if self.text(&own).is_some() { own } else { format!("OTEL_EXPORTER_OTLP_{what}") }
    }
}

fn warn(name: &str, problem: impl Display) {
    tracing::warn!("ignoring {name}: {}", crate::text::Escaped(&problem.to_string()));
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in crate::telemetry) fn variables(pairs: &[(&str, &str)]) -> Variables {
        Variables(pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect())
    }

    #[test]
    fn the_endpoint_is_the_most_specific_one_and_only_if_it_takes_grpc() {
        let all = ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1");
        let traces = |url| ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", url);
        for (other, expected) in [
            (traces(""), Some(all.1)),
            (traces("http://127.0.0.1:2"), Some("http://127.0.0.1:2")),
            (traces("https://127.0.0.1:2"), Some("https://127.0.0.1:2")),
            (traces("ftp://127.0.0.1:2"), None),
            (("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"), Some(all.1)),
            (("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf"), None),
        ] {
            assert_eq!(variables(&[all, other]).endpoint().as_deref(), expected, "{other:?}");
        }
    }

    #[test]
    fn either_switch_turns_traces_off() {
        for (name, value, off) in [
            ("OTEL_SDK_DISABLED", "TRUE", true),
            ("OTEL_SDK_DISABLED", "perhaps", false),
            ("OTEL_TRACES_EXPORTER", "none", true),
            ("OTEL_TRACES_EXPORTER", "console, otlp", false),
        ] {
            assert_eq!(variables(&[(name, value)]).disable_traces(), off, "{name}={value}");
        }
    }
}
