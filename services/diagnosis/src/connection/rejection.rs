//! Explains a listener's rejection to its client, and on its own node.

use weft_proto::v1::{Connection, Explanation, RejectCause};

use super::say;

pub(super) fn explain(connection: &Connection) -> Explanation {
    let listener = format!("The listener at {}", connection.peer_address);
    describe(connection, &listener, &connection.local_address)
}

/// On the listener's node.
pub(super) fn explain_own(connection: &Connection) -> Explanation {
    let (name, client) = (&connection.listener, &connection.peer_address);
    let listener = format!("{client} asked to connect. This node's listener {name}");
    let next_step = format!(
        "`weftctl listener get {name}` shows its rules, and `listener update` changes them."
    );
    Explanation { next_step, ..describe(connection, &listener, client) }
}

fn describe(connection: &Connection, listener: &str, client: &str) -> Explanation {
    let end = connection.end.clone().unwrap_or_default();
    let client = client.rsplit_once(':').map_or("the client", |(host, _)| host);
    let not_allowed = format!("does not have {client} on its allow-list");
    let (title, what, next_step) = match end.reject_cause() {
        RejectCause::Operator => (
            "Rejected by the operator",
            "held the request, and its operator or scheduler rejected it",
            "Ask whoever decides for that listener. `weftctl events` on the peer has the decision.",
        ),
        RejectCause::Policy => (
            "Rejected by policy",
            "is set to reject every request",
            "Use another listener, or reopen this one on the peer with `weftctl listener update \
             NAME --policy accept`.",
        ),
        RejectCause::NotAllowed => (
            "Not on the allow-list",
            not_allowed.as_str(),
            "Connect from an allowed address with `--source`, or give the whole new list on the \
             peer with `weftctl listener update NAME --allow CIDR`.",
        ),
        RejectCause::BacklogFull => (
            "The backlog is full",
            "already held as many undecided requests as it allows",
            "Try again later. On the peer, decide those in `weftctl request list`, or use `weftctl \
             listener update NAME --backlog N`.",
        ),
        RejectCause::Expired => (
            "The decision expired",
            "held the request, and nobody accepted or rejected it in time",
            "Check that the peer's scheduler watches its requests, or allow longer there with \
             `weftctl listener update NAME --decision-timeout DURATION`.",
        ),
        RejectCause::ListenerClosed => (
            "The listener closed",
            "was deleted, or its daemon stopped, before it decided",
            "Connect again once `weftctl listener list` on the peer shows it.",
        ),
        RejectCause::Incompatible => (
            "Another protocol",
            "speaks another protocol, or another version of it",
            "Connect with the `--protocol` that `weftctl listener list` shows on the peer.",
        ),
        RejectCause::NoResources => (
            "The listener's node is out of resources",
            "could not set up another connection",
            "On the peer, `weftctl events` says what it lacked, and `weftctl doctor` checks its \
             limits.",
        ),
        RejectCause::KeyRequired => (
            "A cluster key is required",
            "admits only nodes that have its cluster key, and the client has none",
            "Start this node's weftd with the peer's `--cluster-key-file`. While keys are being \
             rolled out, `connections.allow_keyless` on the peer admits nodes that have none.",
        ),
        RejectCause::Unspecified => (
            "Rejected",
            "rejected it, for a cause that this release does not know",
            "`weftctl events` on the peer has the cause.",
        ),
    };
    let mut detail = format!("{listener} {what}.");
    if !end.reject_reason.is_empty() {
        detail += &format!(" Its reason: “{}”", end.reject_reason);
    }
    say(title, detail, next_step)
}
