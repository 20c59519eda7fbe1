//! The doctor's check for SA settings that are overridden.

use std::time::SystemTime;

use humantime::format_rfc3339_seconds;
use weft_base::findings::Report;

use super::layers::{Override, Scope};

weft_base::findings! {
    pub(super) enum OverrideFinding {
        /// A value from `weftctl sa set` is in force, with no end.
        PermanentOverride = "override.permanent", Warning, "end it with `weftctl sa reset`, and put the value in the configuration if it is to stay";
        /// Such a value is in force until its `--for` runs out.
        TimedOverride = "override.timed", Info, "wait, or end it now with `weftctl sa reset`";
    }
}

pub(crate) fn check_overrides(overrides: &[(Scope, Override)]) -> Report {
    let mut report = Report::default();
    for (scope, Override { value, expire_time }) in overrides {
        let subject = scope.as_ref().map(ToString::to_string).unwrap_or_default();
        let what = format!("the SA setting {} is overridden to {value}", value.field().name());
        let (finding, until) = match *expire_time {
            None => (OverrideFinding::PermanentOverride, "with no end".to_owned()),
            Some(end) if end > SystemTime::now() => {
                (OverrideFinding::TimedOverride, format!("until {}", format_rfc3339_seconds(end)))
            }
            Some(_) => continue,
        };
        report.find(finding, subject, format!("{what}, {until}"));
    }
    report
}
