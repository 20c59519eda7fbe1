//! Links that keep dropping. They need not lose probes, which can wait in the kernel for ARP.

use super::{
    Findings,
    graph::{Mesh, distinct},
    place::{MAX_SEPARATE, Place},
};
use crate::{Conclusion, Id};

/// Fewer drops within the window may be someone's work, such as a new cable or MTU.
const MIN_DROPS: u32 = 3;

/// Gives the ports that it has accounted for, in order. They may be up or down just now.
pub(super) fn explain(mesh: &mut Mesh<'_>, found: &mut Findings) -> Vec<usize> {
    let with_drops =
        |least| Vec::from_iter((0..mesh.ports.len()).filter(|&port| drops(mesh, port) >= least));
    // Nodes answer at different moments, so some may be one drop behind.
    let (sure, likely) = (with_drops(MIN_DROPS), with_drops(MIN_DROPS - 1));
    let nodes = distinct(likely.iter().map(|&port| mesh.ports[port].node)).len();
    if sure.is_empty() || nodes == 1 || nodes <= MAX_SEPARATE && nodes < mesh.nodes.len() {
        for &port in &sure {
            let next = "Check its cable, its transceiver and its switch port.";
            add(mesh, Place::Port(port), &[port], ("The port keeps losing its link.", next), found);
        }
        sure
    } else {
        let place = match distinct(likely.iter().map(|&port| mesh.ports[port].rail))[..] {
            [rail] => Place::Rails([rail; 2]),
            _ => Place::Fabric,
        };
        let next = "Check the switch or the cable that these ports share, and its power.";
        add(mesh, place, &likely, ("Several nodes keep losing their links.", next), found);
        likely
    }
}

fn drops(mesh: &Mesh<'_>, port: usize) -> u32 {
    mesh.ports[port].state.map_or(0, |it| it.link_loss_count)
}

fn add(
    mesh: &mut Mesh<'_>,
    place: Place,
    ports: &[usize],
    (summary, next): (&str, &str),
    found: &mut Findings,
) {
    let ((node, rail), count) = (mesh.names(ports[0]), drops(mesh, ports[0]));
    let mut conclusion = Conclusion::observed(Id::LinkDown, mesh.subject(place), summary)
        .because(node, format!("{rail} has lost its link {count} times within `mesh.window`"));
    if ports.len() > 1 {
        let nodes = mesh.list(distinct(ports.iter().map(|&port| mesh.ports[port].node)));
        conclusion = conclusion.because("", format!("links drop on {nodes}"));
    }
    found.add(conclusion.next(next), [mesh.suspect(place, "the link keeps dropping", 0)]);
    ports.iter().for_each(|&port| mesh.close_place(Place::Port(port)));
}
