//! Finds the other end of each queue pair. Every node gives out the same numbers, so they alone
//! pair nothing.
//!
//! Two queue pairs are paired by their numbers, addresses and lifetimes. They stay unpaired if two
//! candidates fit equally well.

use std::collections::HashMap;

use super::{SAME_TIME, view::End};

/// For each end, the index of its other end. Two are paired only if each is the other's one best fit.
pub(super) fn pair(ends: &[End]) -> Vec<Option<usize>> {
    // The nodes of one job often have the same numbers, so a known address narrows the search.
    let mut by_numbers: HashMap<_, Vec<usize>> = HashMap::new();
    let mut by_address: HashMap<_, Vec<usize>> = HashMap::new();
    for (at, End { qp, .. }) in ends.iter().enumerate().filter(|(_, it)| it.qp.peer_number != 0) {
        by_numbers.entry((qp.number, qp.peer_number)).or_default().push(at);
        by_address.entry((qp.number, qp.peer_number, &*qp.local_address)).or_default().push(at);
    }
    let best_of = |at: usize, candidates: Option<&Vec<usize>>| {
        let others = candidates?.iter().filter(|&&other| other != at);
        let mut fits: Vec<_> =
            others.filter_map(|&other| Some((misfit(&ends[at], &ends[other])?, other))).collect();
        fits.sort_unstable();
        match fits[..] {
            [(best, _), (second, _), ..] if best == second => None,
            _ => fits.first().map(|&(_, other)| other),
        }
    };
    let best = |(at, End { qp, .. }): (usize, &End)| {
        let addressed = by_address.get(&(qp.peer_number, qp.number, &*qp.peer_address));
        best_of(at, addressed.filter(|_| !qp.peer_address.is_empty()))
            .or_else(|| best_of(at, by_numbers.get(&(qp.peer_number, qp.number))))
    };
    let chosen: Vec<_> = ends.iter().enumerate().map(best).collect();
    let mutual = |(at, other): (usize, &Option<usize>)| other.filter(|&it| chosen[it] == Some(at));
    chosen.iter().enumerate().map(mutual).collect()
}

/// Whether an address, and not only the numbers, says that these are one connection.
pub(super) fn is_confirmed(a: &End, b: &End) -> bool {
    leads_to(a, b) == Some(true) || leads_to(b, a) == Some(true)
}

/// `None` if they cannot be one connection. Otherwise, the lower the likelier.
fn misfit(a: &End, b: &End) -> Option<(bool, u32)> {
    let began_before_end_of = |a: &End, b: &End| match (a.at(a.qp.create_time), b.closed()) {
        (Some(created), Some(closed)) => created < closed + SAME_TIME,
        _ => true,
    };
    let is_possible = a.qp.r#type == b.qp.r#type
        && began_before_end_of(a, b)
        && began_before_end_of(b, a)
        && leads_to(a, b) != Some(false)
        && leads_to(b, a) != Some(false);
    let distance = |a: &End, b: &End| a.ahead_of(b).map_or(1 << 23, |it| it.min((1 << 24) - it));
    is_possible.then(|| (!is_confirmed(a, b), distance(a, b) + distance(b, a)))
}

/// `None` if the addresses do not say.
fn leads_to(from: &End, to: &End) -> Option<bool> {
    let (wanted, own) = (&from.qp.peer_address, &to.qp.local_address);
    // rdma_cm gives an IP address where the tracer gives a LID.
    let is_comparable = !own.is_empty() && wanted.starts_with("lid:") == own.starts_with("lid:");
    match wanted.as_str() {
        "" | "::" => None,
        _ if is_comparable => Some(wanted == own),
        // A pod's address is not among the node's, so its absence says nothing.
        _ => to.member.report.addresses.contains(wanted).then_some(true),
    }
}
