//! Listeners.

use weft_proto::v1;

use super::{
    layout::{Table, fields, line, sections},
    value::{nonzero, span, time, word},
};

pub(crate) fn list(response: &v1::ListListenersResponse) -> String {
    let rows = response.listeners.iter().map(|listener| {
        let counters = listener.counters.unwrap_or_default();
        let bound = listener.bindings.iter().filter(|b| b.state() == v1::BindingState::Bound);
        [
            ("NAME", listener.name.clone()),
            ("ADDRESS", listener.address.clone()),
            ("STATE", word::<v1::ListenerState>(listener.state)),
            (
                "TRANSPORTS",
                bound.map(|b| word::<v1::Transport>(b.transport)).collect::<Vec<_>>().join(","),
            ),
            ("PROTOCOL", protocol(listener)),
            ("POLICY", word::<v1::Policy>(listener.policy)),
            (">WAITING", counters.pending.to_string()),
            (">ACCEPTED", counters.accepted.to_string()),
            (">REJECTED", counters.rejected.to_string()),
            (
                "SOURCE",
                word::<v1::ResourceSource>(listener.source)
                    + if listener.overridden_fields.is_empty() { "" } else { ",overridden" },
            ),
            (
                "INTERFACE",
                listener.interface.as_ref().map(|it| it.name.clone()).unwrap_or_default(),
            ),
        ]
    });
    Table::from_iter(rows).list("listeners", &response.next_page_token)
}

pub(crate) fn details(listener: Option<&v1::Listener>) -> String {
    let Some(listener) = listener else { return String::new() };
    let allowed = match listener.allowed_networks.as_slice() {
        [] => "any".to_owned(),
        networks => networks.join(", "),
    };
    let updated = listener.update_time.filter(|&time| Some(time) != listener.create_time);
    let summary = fields([
        ("Listener", listener.name.clone()),
        ("Address", listener.address.clone()),
        ("Interface", listener.interface.as_ref().map(interface).unwrap_or_default()),
        ("State", word::<v1::ListenerState>(listener.state)),
        ("Protocol", protocol(listener)),
        ("Policy", word::<v1::Policy>(listener.policy)),
        ("Reason", listener.reject_reason.clone()),
        ("Allow", allowed),
        ("Backlog", nonzero(listener.backlog)),
        ("Decision timeout", span(listener.decision_timeout)),
        ("Requests", requests(listener.counters.unwrap_or_default())),
        ("Source", word::<v1::ResourceSource>(listener.source)),
        ("Overridden", listener.overridden_fields.join(", ")),
        ("Created", time(listener.create_time)),
        ("Updated", time(updated)),
    ]);
    let bindings = listener.bindings.iter().map(|binding| {
        [
            word::<v1::Transport>(binding.transport),
            word::<v1::BindingState>(binding.state),
            binding.device.clone(),
            binding.detail.clone(),
        ]
    });
    sections([summary, Table::new(["TRANSPORT", "STATE", "DEVICE", "DETAIL"], bindings).text()])
}

pub(crate) fn deleted(name: &str, response: &v1::DeleteListenerResponse) -> String {
    line(match response.counters {
        Some(counters) => format!("Deleted listener {name}. Its requests: {}.", requests(counters)),
        None => format!("Discarded the kept overrides of {name}."),
    })
}

fn interface(interface: &v1::ListenerInterface) -> String {
    let version = if interface.ipv6 { "IPv6" } else { "IPv4" };
    format!("{}, {version}, port {}", interface.name, interface.port)
}

fn protocol(listener: &v1::Listener) -> String {
    word::<v1::Protocol>(listener.protocol) + if listener.echo { ",echo" } else { "" }
}

fn requests(counters: v1::ListenerCounters) -> String {
    let causes = tally([
        (counters.backlog_full, "backlog full"),
        (counters.expired, "expired"),
        (counters.not_allowed, "not allowed"),
    ]);
    let rejected =
        if causes.is_empty() { "rejected".to_owned() } else { format!("rejected ({causes})") };
    let outcomes = tally([
        (counters.pending, "waiting"),
        (counters.accepted, "accepted"),
        (counters.rejected, &rejected),
        (counters.abandoned, "abandoned"),
    ]);
    if outcomes.is_empty() { "none".to_owned() } else { outcomes }
}

fn tally<const N: usize>(counts: [(u64, &str); N]) -> String {
    let seen = counts.iter().filter(|(count, _)| *count > 0);
    seen.map(|(count, what)| format!("{count} {what}")).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_are_told_by_outcome_and_cause() {
        assert_eq!(requests(v1::ListenerCounters::default()), "none");
        let counters =
            v1::ListenerCounters { accepted: 5, rejected: 3, expired: 2, ..Default::default() };
        assert_eq!(requests(counters), "5 accepted, 3 rejected (2 expired)");
    }
}
