//! The doctor's check for nodes that share a name, and its list of the GIDs in use.

use weft::messaging::Route;
use weft_base::findings::Report;

use super::Messaging;

weft_base::findings! {
    pub(super) enum NameFinding {
        /// Another running node [has this node's name](../messaging.md#two-nodes-with-one-name).
        OwnNameShared = "name.shared", Error, "give one of the two nodes another host name or --name";
        /// Two other nodes have one name.
        PeerNameShared = "peer.name_shared", Warning, "give one of the two nodes another host name or --name";
        /// A node has the name of a peer that was added at another address, where no such node
        /// answers.
        PeerElsewhere = "peer.other_address", Warning, "if the peer has moved, add it at its new address; otherwise give that node another name";
    }
}

pub(super) async fn check(messaging: Messaging) -> Report {
    let mut report = Report::default();
    // Messaging may be off, and a worker that does not answer is a finding of its own.
    for conflict in messaging.call(|it| it.name_conflicts()).await.unwrap_or_default() {
        let kind = match (conflict.both_answer, conflict.name == messaging.name) {
            (true, true) => NameFinding::OwnNameShared,
            (true, false) => NameFinding::PeerNameShared,
            (false, _) => NameFinding::PeerElsewhere,
        };
        report.find(kind, &conflict.name, &conflict);
    }
    for rail in messaging.call(|it| it.rails()).await.unwrap_or_default() {
        if let (Route::Verbs(port), None) = (rail.route, rail.problem) {
            report.pass(port, format!("messaging uses GID {}", rail.address));
        }
    }
    report
}
