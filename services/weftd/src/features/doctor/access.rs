//! Who can reach the API, and how long its certificates last.

use std::time::{Duration, SystemTime};

use weft_base::{access::Settings, findings::Report};

use super::findings::Kind;

/// A certificate with a short life gets a fifth of it instead, which is after its usual renewal.
const NOTICE: Duration = Duration::from_hours(14 * 24);

pub(super) fn check(report: &mut Report, settings: &Settings) {
    if let Some(message) = settings.describe_exposure() {
        report.find(Kind::InsecureRemote, "", message);
    }
    for unknown in settings.unknown_grantees() {
        report.find(Kind::UnknownGrantee, "", unknown);
    }
    let now = SystemTime::now();
    for lifetime in settings.tls().ok().flatten().map(|tls| tls.lifetimes).unwrap_or_default() {
        let life = lifetime.end.duration_since(lifetime.start).unwrap_or_default();
        let file = lifetime.path.display();
        if !(lifetime.start..=lifetime.end).contains(&now) {
            report.find(Kind::CertificateInvalid, file, &lifetime);
        } else if lifetime.end < now + NOTICE.min(life / 5) {
            report.find(Kind::CertificateExpiring, file, &lifetime);
        } else {
            report.pass(file, &lifetime);
        }
    }
}
