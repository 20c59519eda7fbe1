//! The settings of traces and of the log.

use tracing::Level;

use super::logs::LogFormat;
use crate::settings::parse;

const LOG_LEVELS: &[(&str, Level)] = &[
    ("error", Level::ERROR),
    ("warn", Level::WARN),
    ("info", Level::INFO),
    ("debug", Level::DEBUG),
    ("trace", Level::TRACE),
];
const LOG_FORMATS: &[(&str, LogFormat)] = &[("text", LogFormat::Text), ("json", LogFormat::Json)];

crate::settings! {
    pub struct Settings {
        /// The collector for [traces](../observability.md#traces), such as
        /// `"http://127.0.0.1:4317"`. With `https`, the connection uses TLS.
        "otlp.endpoint" => otlp_endpoint: Option<String> = "off", parse::or_off(parse::http_url), OnRestart;
        /// The share of traces to [record](../observability.md#sampling), from 0 to 1.
        "otlp.sample_ratio" => otlp_sample_ratio: f64 = "1", parse::ratio, OnReload;
        /// Whether a trace that began elsewhere keeps its own sampling decision.
        "otlp.follow_parent" => otlp_follow_parent: bool = "true", parse::boolean, OnReload;
        /// `text` or [`json`](../observability.md#logs).
        "log.format" => log_format: LogFormat = "text", parse::one_of(LOG_FORMATS), OnRestart;
        /// `error`, `warn`, `info`, `debug` (adds each gRPC call) or `trace` (adds the libraries'
        /// logs).
        "log.level" => log_level: Level = "info", parse::one_of(LOG_LEVELS), OnReload;
    }
}
