//! Finds the nodes whose ports are set up unlike the same ports of other nodes.

use std::collections::BTreeMap;

use weft_proto::v1::{DiagnoseResponse, Finding, Severity};

/// A port, its model and the name of a value.
type Key<'a> = (&'a str, &'a str, &'a str);

/// Gives each finding with the index of its node. Without a majority, every node gets one.
pub fn find(nodes: &[&DiagnoseResponse]) -> Vec<(usize, Finding)> {
    let mut holders: BTreeMap<Key<'_>, BTreeMap<&str, Vec<usize>>> = BTreeMap::new();
    for (node, response) in nodes.iter().enumerate() {
        for profile in &response.profiles {
            for (name, value) in &profile.values {
                let values = holders.entry((&profile.port, &profile.model, name)).or_default();
                values.entry(value).or_default().push(node);
            }
        }
    }
    let mut findings = Vec::new();
    for ((port, _, name), values) in holders {
        let total: usize = values.values().map(Vec::len).sum();
        let usual = values.iter().find(|(_, nodes)| nodes.len() * 2 > total);
        for (value, nodes) in values.iter().filter(|(_, nodes)| nodes.len() * 2 <= total) {
            let others = match usual {
                Some((usual, most)) => format!("{} of {total} such nodes have {usual}", most.len()),
                None => format!("the {total} such nodes differ, with no majority"),
            };
            let finding = Finding {
                id: "fleet.differs".into(),
                severity: Severity::Warning.into(),
                subject: port.into(),
                message: format!("its {name} is {value}, and {others}"),
                fix: "make it the same on all of them, unless they are meant to differ".into(),
                undecided: false,
            };
            findings.extend(nodes.iter().map(|&node| (node, finding.clone())));
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    use weft_proto::v1::PortProfile;

    use super::*;

    /// Each node is its model and its MTU.
    fn named(nodes: &[(&str, &str)]) -> Vec<(usize, String)> {
        let response = |&(model, mtu): &(&str, &str)| {
            let values = [("MTU".into(), mtu.into())].into();
            let profiles = vec![PortProfile { port: "a:1".into(), model: model.into(), values }];
            DiagnoseResponse { profiles, ..DiagnoseResponse::default() }
        };
        let responses: Vec<_> = nodes.iter().map(response).collect();
        find(&Vec::from_iter(&responses)).into_iter().map(|(at, it)| (at, it.message)).collect()
    }

    #[test]
    fn only_the_minority_among_nodes_of_one_model_is_named() {
        let nodes = [("x", "4096"), ("y", "2048"), ("x", "1024"), ("x", "4096")];
        assert_eq!(named(&nodes), [(2, "its MTU is 1024, and 2 of 3 such nodes have 4096".into())]);
    }

    #[test]
    fn of_two_nodes_that_differ_neither_is_taken_for_right() {
        let found = named(&[("x", "1024"), ("x", "4096")]);
        assert_eq!(found.len(), 2);
        assert!(found.iter().all(|(_, message)| message.ends_with("no majority")));
    }
}
