use std::{net::IpAddr, time::Duration};

use ipnet::IpNet;

use crate::handshake::MAX_REASON;

/// Limit (Listeners and connections): A listener's backlog.
/// Past it: `INVALID_ARGUMENT`
const MAX_BACKLOG: u32 = 65_536;
/// The list is searched for every request.
///
/// Limit (Listeners and connections): A listener's allowed networks.
/// Past it: `INVALID_ARGUMENT`
const MAX_ALLOWED_NETWORKS: usize = 1024;
/// An rdma_cm client stops retrying its request a little after this.
///
/// Limit (Listeners and connections): A listener's decision timeout, which must be below the limit.
/// Past it: `INVALID_ARGUMENT`
const DECISION_LIMIT: Duration = Duration::from_secs(60);

/// What a listener does with a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Accepts it.
    #[default]
    Accept,
    /// Holds it until its owner decides, or it expires.
    Manual,
    /// Rejects it with the listener's reason.
    Reject,
}

/// The part of a listener that can change while it runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rules {
    /// What happens to a request.
    pub policy: Policy,
    /// What [`Policy::Reject`] tells clients. At most 128 bytes.
    pub reject_reason: String,
    /// The most requests that may wait for a decision: 1 to 65,536, and 1,024 by default.
    pub backlog: u32,
    /// The networks that clients may come from; any when empty. At most 1,024.
    pub allowed_networks: Vec<IpNet>,
    /// How long a request may wait: under 60 s, and 30 s by default.
    pub decision_timeout: Duration,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            policy: Policy::default(),
            reject_reason: String::new(),
            backlog: 1024,
            allowed_networks: Vec::new(),
            decision_timeout: Duration::from_secs(30),
        }
    }
}

/// A value in [`Rules`] is out of range.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem}")]
#[non_exhaustive]
pub struct InvalidRules {
    /// The name of the field.
    pub field: &'static str,
    /// What is wrong with it.
    pub problem: String,
}

impl Rules {
    /// Checks each field's range.
    pub fn validate(&self) -> Result<(), InvalidRules> {
        let invalid = |field, problem| Err(InvalidRules { field, problem });
        if let Err(problem) = check_reason(&self.reject_reason) {
            return invalid("reject_reason", problem);
        }
        if !(1..=MAX_BACKLOG).contains(&self.backlog) {
            return invalid("backlog", format!("must be 1 to {MAX_BACKLOG}, not {}", self.backlog));
        }
        if self.allowed_networks.len() > MAX_ALLOWED_NETWORKS {
            return invalid(
                "allowed_networks",
                format!("may list at most {MAX_ALLOWED_NETWORKS} networks"),
            );
        }
        if self.decision_timeout.is_zero() || self.decision_timeout >= DECISION_LIMIT {
            let problem = "must be above 0 and under 60 s, after which rdma_cm clients give up";
            return invalid("decision_timeout", problem.to_owned());
        }
        Ok(())
    }

    pub(super) fn allows(&self, client: IpAddr) -> bool {
        let client = client.to_canonical();
        self.allowed_networks.is_empty()
            || self.allowed_networks.iter().any(|net| net.contains(&client))
    }
}

/// Checks that a reason fits in a reject.
pub fn check_reason(reason: &str) -> Result<(), String> {
    match reason.len() {
        0..=MAX_REASON => Ok(()),
        len => Err(format!("is {len} bytes long, and a reject carries at most {MAX_REASON}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_past_each_limit_names_its_field() {
        type Change = fn(&mut Rules);
        let cases: [(Option<&str>, Change); _] = [
            (None, |rules| rules.reject_reason = "é".repeat(64)),
            (Some("reject_reason"), |rules| rules.reject_reason = "é".repeat(64) + "x"),
            (Some("backlog"), |rules| rules.backlog = 0),
            (Some("backlog"), |rules| rules.backlog = MAX_BACKLOG + 1),
            (Some("decision_timeout"), |rules| rules.decision_timeout = DECISION_LIMIT),
            (Some("decision_timeout"), |rules| rules.decision_timeout = Duration::ZERO),
            (Some("allowed_networks"), |rules| {
                rules.allowed_networks = vec![IpNet::default(); MAX_ALLOWED_NETWORKS + 1]
            }),
        ];
        for (field, change) in cases {
            let mut rules = Rules::default();
            change(&mut rules);
            assert_eq!(rules.validate().err().map(|error| error.field), field);
        }
    }

    #[test]
    fn a_mapped_address_counts_as_ipv4() {
        let rules =
            Rules { allowed_networks: vec!["192.0.2.0/24".parse().unwrap()], ..Rules::default() };
        assert!(rules.allows("::ffff:192.0.2.7".parse().unwrap()));
        assert!(!rules.allows("198.51.100.7".parse().unwrap()));
    }
}
