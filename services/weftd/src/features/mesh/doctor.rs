//! Tells the doctor what the mesh knows of this node.

use weft::messaging::{LossCause, MeshReport, RailLoss, RailName};
use weft_base::findings::Report;
use weft_client::text::counted;

use super::Mesh;

weft_base::findings! {
    pub(super) enum MeshFinding {
        /// No peer answers a rail's probes, and [the peers are well](../mesh.md#this-nodes-verdict).
        CutOff = "mesh.cut_off", Error, "check the rail's cable, its switch port, its address and this node's firewall";
        /// A rail loses 5% or more of its probes with most peers, and the peers are well.
        Loss = "mesh.loss", Error, "check the rail's cable, its switch port and its error counters";
        /// A rail loses probes with most peers, and none with some. The fault is beyond this node's link.
        PeersLost = "mesh.peers_lost", Warning, "run `weftctl --nodes LIST mesh` to find the nodes or the switch at fault";
        /// This node is cut off or loses probes, and nothing shows whether the fault is its own.
        Undecided = "mesh.undecided", Warning, "run `weftctl --nodes LIST mesh`, which compares the results of all nodes";
    }
}

pub(super) async fn check(mesh: Mesh) -> Report {
    // The mesh may be off, and a worker that does not answer is a finding of its own.
    mesh.status().await.ok().flatten().map(|status| examine(&status.report)).unwrap_or_default()
}

fn examine(mesh: &MeshReport) -> Report {
    let mut report = Report::default();
    for rail in &mesh.rails {
        if let Some(loss) = rail.loss {
            add_loss(&mut report, &rail.name, loss);
        }
    }
    if !report.0.findings.is_empty() {
        return report;
    }
    if let Some(first) = mesh.unreachable.first().filter(|_| mesh.is_cut_off) {
        let message = format!(
            "no probe is answered, and this node cannot reach {}; {}: {}",
            counted(mesh.unreachable.len() as u64, "peer"),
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

fn add_loss(report: &mut Report, rail: &RailName, loss: RailLoss) {
    let peers = counted(loss.peers as u64, "peer");
    let symptom = match loss.is_total {
        true => format!("no probe is answered, of those to {peers}"),
        false => format!("it loses {}% of its probes, in the median of {peers}", loss.percent),
    };
    let (kind, evidence) = match loss.cause {
        LossCause::ThisNode => (
            if loss.is_total { MeshFinding::CutOff } else { MeshFinding::Loss },
            "they report no loss with other nodes",
        ),
        LossCause::Elsewhere => (MeshFinding::PeersLost, "some answer every probe"),
        LossCause::Shared => (MeshFinding::Undecided, "other nodes lose probes too"),
        _ => (MeshFinding::Undecided, "too few peers have shown that they are well"),
    };
    report.find(kind, rail, format!("{symptom}; {evidence}"));
}
