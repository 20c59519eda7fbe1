//! What InfiniBand ports say of their subnet administrator (SA).

use super::{
    Findings,
    graph::{Mesh, State, distinct},
    place::Place,
};
use crate::{Conclusion, Id};

/// Without the SA, probes pass only on paths that are already cached. A node that has just started
/// then looks cut off. A port that really is cut off gets no answer either, but the others do.
pub(super) fn silent_sa(mesh: &mut Mesh<'_>, found: &mut Findings) {
    let answers = |port: usize| mesh.ports[port].state?.sa_answers;
    let mut lead = vec![0_isize; mesh.rails.len()];
    for (id, port) in mesh.ports.iter().enumerate() {
        lead[port.rail] += answers(id).map_or(0, |answers| if answers { -1 } else { 1 });
    }
    let ports = Vec::from_iter((0..mesh.ports.len()).filter(|&it| lead[mesh.ports[it].rail] > 0));
    let silent = Vec::from_iter(ports.iter().copied().filter(|&it| answers(it) == Some(false)));
    let nodes = distinct(silent.iter().map(|&it| mesh.ports[it].node));
    let has_silent_path = |&port: &usize| {
        mesh.paths_at(&mesh.paths_in(Place::Port(port))).any(|it| it.state == State::Silent)
    };
    let (whole, closed) =
        (mesh.subject(Place::Fabric), if nodes.len() > 1 { &ports } else { &silent });
    let conclusion = if nodes.len() > 1 {
        let summary = "The SA does not answer, so probes and connections to new peers fail.";
        Conclusion::inferred(Id::SaUnreachable, whole, summary)
    } else if silent.iter().any(has_silent_path) {
        let summary = "One node gets no answer from the SA, and no other has asked it.";
        Conclusion::unknown(&[Id::SaUnreachable, Id::PathLoss], whole, summary)
    } else {
        return;
    };
    let rails = distinct(silent.iter().map(|&it| mesh.names(it).1)).join(", ");
    let fact = format!("path queries from {rails} time out on {}", mesh.list(nodes));
    let next = "Run `sminfo` and `weftctl sa status`, and check the subnet manager.";
    found.add(conclusion.because("", fact).next(next), []);
    closed.iter().for_each(|&port| mesh.close_place(Place::Port(port)));
}
