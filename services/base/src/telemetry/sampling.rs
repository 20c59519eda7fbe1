//! Which traces are recorded.

use opentelemetry::{TraceId, trace::SpanKind};
use opentelemetry_sdk::trace::{Sampler, SamplingDecision, ShouldSample};

use super::{Settings, variables::Variables};
use crate::settings::{Live, Setting, Source, parse};

#[derive(Clone, Copy)]
struct Rule {
    follows_parent: bool,
    /// `None` takes the ratio from `OTEL_TRACES_SAMPLER_ARG`.
    ratio: Option<f64>,
}

const SAMPLERS: &[(&str, Rule)] = &[
    ("always_on", Rule { follows_parent: false, ratio: Some(1.0) }),
    ("always_off", Rule { follows_parent: false, ratio: Some(0.0) }),
    ("traceidratio", Rule { follows_parent: false, ratio: None }),
    ("parentbased_always_on", Rule { follows_parent: true, ratio: Some(1.0) }),
    ("parentbased_always_off", Rule { follows_parent: true, ratio: Some(0.0) }),
    ("parentbased_traceidratio", Rule { follows_parent: true, ratio: None }),
];

/// Follows the settings as they are reloaded. `OTEL_TRACES_SAMPLER` replaces their defaults.
#[derive(Clone)]
pub(super) struct Sampling {
    settings: Live<Settings>,
    standard: Option<Rule>,
}

impl Sampling {
    pub(super) fn new(settings: Live<Settings>, variables: &Variables) -> Self {
        let argument = || variables.parse("OTEL_TRACES_SAMPLER_ARG", parse::ratio);
        let named = variables.parse("OTEL_TRACES_SAMPLER", parse::one_of(SAMPLERS));
        let standard = named.map(|rule| Rule { ratio: rule.ratio.or_else(argument), ..rule });
        Self { settings, standard }
    }

    /// `parent` is the decision that came with the trace, if it began elsewhere. Ratio sampling uses the
    /// trace id, so nodes with the same ratio agree.
    pub(super) fn keeps(&self, trace_id: [u8; 16], parent: Option<bool>) -> bool {
        let settings = self.settings.get();
        let follows = self.standard.map(|rule| rule.follows_parent);
        if let Some(decision) =
            parent.filter(|_| or_standard(&settings.otlp_follow_parent, follows))
        {
            return decision;
        }
        let ratio = self.standard.and_then(|rule| rule.ratio);
        let sampler = Sampler::TraceIdRatioBased(or_standard(&settings.otlp_sample_ratio, ratio));
        let id = TraceId::from_bytes(trace_id);
        let result = sampler.should_sample(None, id, "", &SpanKind::Internal, &[], &[]);
        result.decision == SamplingDecision::RecordAndSample
    }
}

fn or_standard<T: Copy>(setting: &Setting<T>, standard: Option<T>) -> T {
    standard.filter(|_| setting.source == Source::Default).unwrap_or(setting.value)
}

#[cfg(test)]
pub(super) mod tests {
    use super::{super::variables::tests::variables, *};
    use crate::settings::Sources;

    pub(in crate::telemetry) fn sampling(
        set: &[(&str, &str)],
        standard: &[(&str, &str)],
    ) -> Sampling {
        Sampling::new(Live::fixed(Sources::of_flags(set).load().unwrap()), &variables(standard))
    }

    /// How many of 100 evenly spread ids are kept: with no parent, a sampled one and an unsampled one.
    fn kept(sampling: &Sampling) -> [usize; 3] {
        let ids = || (0..100).map(|n| u128::from(u64::MAX / 200 * (2 * n + 1)).to_be_bytes());
        [None, Some(true), Some(false)]
            .map(|parent| ids().filter(|&id| sampling.keeps(id, parent)).count())
    }

    #[test]
    fn each_standard_sampler_keeps_what_its_name_says() {
        for (name, expected) in [
            ("always_on", [100, 100, 100]),
            ("always_off", [0, 0, 0]),
            ("traceidratio", [25, 25, 25]),
            ("parentbased_always_on", [100, 100, 0]),
            ("parentbased_always_off", [0, 100, 0]),
            ("parentbased_traceidratio", [25, 100, 0]),
            ("jaeger_remote", [100, 100, 0]),
        ] {
            let standard = [("OTEL_TRACES_SAMPLER", name), ("OTEL_TRACES_SAMPLER_ARG", "0.25")];
            assert_eq!(kept(&sampling(&[], &standard)), expected, "{name}");
        }
    }

    #[test]
    fn a_setting_overrides_the_standard_variable() {
        let set = [("otlp.sample_ratio", "0.1"), ("otlp.follow_parent", "true")];
        assert_eq!(kept(&sampling(&set, &[("OTEL_TRACES_SAMPLER", "always_on")])), [10, 100, 0]);
    }
}
