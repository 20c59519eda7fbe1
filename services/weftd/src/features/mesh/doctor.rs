//! Tells the doctor what the mesh knows of this node.

use weft::messaging::{MeshReport, RailName, RailReport};
use weft_base::findings::Report;
use weft_client::text::counted;
use weft_diagnosis::own::{Fault, Symptom, Verdict};
use weft_host::netlink::interfaces;

use super::{Mesh, routes::Routes};

weft_base::findings! {
    pub(super) enum MeshFinding {
        /// No peer answers a rail's probes, and [the peers are well](../mesh.md#this-nodes-verdict).
        CutOff = "mesh.cut_off", Error, "check the rail's cable, its switch port, its address and this node's firewall, unless `weftctl --nodes LIST mesh` names another cause";
        /// A rail loses 5% or more of its probes with most peers, and the peers are well.
        Loss = "mesh.loss", Error, "check the rail's cable, its switch port and its error counters, unless `weftctl --nodes LIST mesh` names another cause";
        /// A rail passes small probes and loses full-size ones with most peers, and the peers are well.
        BlackHole = "mesh.black_hole", Error, "give the rail's switch port an MTU that is at least the interface's";
        /// A rail loses probes with most peers, and none with some. The fault is beyond this node's link.
        PeersLost = "mesh.peers_lost", Warning, "run `weftctl --nodes LIST mesh` to find the nodes or the switch at fault";
        /// One of `mesh.interfaces` is missing, has no address or cannot be bound.
        UnusableInterface = "mesh.unusable_interface", Warning, "restore the interface and its address, or take it out of `mesh.interfaces`";
        /// This node is cut off or loses probes, and nothing shows whether the fault is its own.
        Undecided = "mesh.undecided", Warning, "run `weftctl --nodes LIST mesh`, which compares the results of all nodes", undecided;
    }
}

pub(super) async fn check(mesh: Mesh) -> Report {
    // The mesh may be off, and a worker that does not answer is a finding of its own.
    let Ok(Some(status)) = mesh.status().await else { return Report::default() };
    let was_never_answered = |rail: &&RailReport| rail.reaches.is_empty() && rail.tally.lost() > 0;
    let mut apart = Vec::from_iter(status.report.rails.iter().filter(was_never_answered));
    if !apart.is_empty() {
        let read = Routes::reader(&status.report);
        let routes = mesh.ask_host(|| read(&interfaces::all().unwrap_or_default())).await;
        apart.retain(|rail| {
            routes.as_ref().is_none_or(|it| it.are_all_missing(rail, &status.report))
        });
    }
    let memory = &mut *mesh.memory.lock();
    memory.judge.review(&status.report);
    let mut verdicts = memory.judge.verdicts().to_vec();
    // Without the SA, a node that has just started reaches nobody, while its peers have their paths.
    // A rail that has neither answers nor routes may be on another network by design.
    for verdict in verdicts.iter_mut().filter(|it| it.fault == Fault::ThisNode) {
        if memory.sa_answers(&status.report, &verdict.rail) == Some(false)
            || apart.iter().any(|it| it.name == verdict.rail)
        {
            verdict.fault = Fault::Unknown;
        }
    }
    examine(&status.report, &verdicts)
}

fn examine(mesh: &MeshReport, verdicts: &[Verdict]) -> Report {
    let mut report = Report::default();
    verdicts.iter().for_each(|verdict| report.find(finding(verdict), &verdict.rail, verdict));
    // The checks of the host cover the RDMA ports.
    for rail in mesh.rails.iter().filter(|it| matches!(it.name, RailName::Interface(_))) {
        if let Some(problem) = &rail.problem {
            report.find(MeshFinding::UnusableInterface, &rail.name, problem);
        }
    }
    if !report.0.findings.is_empty() {
        return report;
    }
    let unreachable: Vec<_> = mesh.unreachable.iter().filter(|it| it.cause.is_fault()).collect();
    if let Some(first) = unreachable.first().filter(|_| mesh.is_cut_off) {
        let message = format!(
            "no probe is answered, and this node cannot reach {}; {}: {}",
            counted(unreachable.len() as u64, "peer"),
            first.target,
            first.problem
        );
        report.find(MeshFinding::Undecided, "", message);
    } else if mesh.rails.iter().any(|rail| rail.is_answered) {
        let answered = mesh.rails.iter().filter(|rail| rail.is_answered).count();
        report.pass("mesh", format!("peers answer on {}", counted(answered as u64, "rail")));
    }
    report
}

fn finding(verdict: &Verdict) -> MeshFinding {
    match (verdict.fault, verdict.symptom) {
        (Fault::ThisNode, Symptom::Silence) => MeshFinding::CutOff,
        (Fault::ThisNode, Symptom::Loss { .. }) => MeshFinding::Loss,
        (Fault::ThisNode, Symptom::BlackHole { .. }) => MeshFinding::BlackHole,
        (Fault::Elsewhere, _) => MeshFinding::PeersLost,
        (Fault::Shared | Fault::Unknown, _) => MeshFinding::Undecided,
    }
}
