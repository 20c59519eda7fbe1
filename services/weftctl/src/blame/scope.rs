//! The things that can be blamed, and the paths that pass through each.

use weft_proto::v1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct End<'a> {
    pub node: &'a str,
    pub rail: &'a str,
}

#[derive(Clone, Copy)]
pub(super) struct Path<'a> {
    /// The prober.
    pub from: End<'a>,
    pub to: End<'a>,
    pub counts: &'a v1::ProbePath,
}

/// If two scopes hold the same paths, the earlier variant is preferred, since it claims less. The
/// two ends of a pair are sorted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Scope<'a> {
    Pair(&'a str, &'a str),
    /// A pair, between one rail of each.
    Link(End<'a>, End<'a>),
    Node(&'a str),
    Port(End<'a>),
    Rails(&'a str, &'a str),
}

impl<'a> Path<'a> {
    pub(super) fn scopes(&self) -> [Scope<'a>; 7] {
        let (a, b) = (self.from.min(self.to), self.from.max(self.to));
        [
            Scope::Pair(a.node, b.node),
            Scope::Link(a, b),
            Scope::Node(a.node),
            Scope::Node(b.node),
            Scope::Port(a),
            Scope::Port(b),
            Scope::Rails(a.rail.min(b.rail), a.rail.max(b.rail)),
        ]
    }

    pub(super) fn is_in(&self, scope: Scope<'a>) -> bool {
        self.scopes().contains(&scope)
    }

    pub(super) fn sample(&self) -> Sample {
        let lost = super::lost(self.counts) as f64;
        Sample { lost, probes: lost + self.counts.answered_count as f64 }
    }
}

impl<'a> Scope<'a> {
    /// Whether this is a part of `whole` that can fail by itself.
    pub(super) fn refines(self, whole: Self) -> bool {
        match (self, whole) {
            (Self::Link(..), Self::Pair(..)) | (Self::Port(_), Self::Rails(..)) => true,
            (Self::Port(port), Self::Node(node)) => port.node == node,
            _ => false,
        }
    }

    /// The node that a direction of loss is relative to.
    pub(super) fn node(self) -> Option<&'a str> {
        match self {
            Self::Pair(node, _) | Self::Node(node) => Some(node),
            Self::Link(end, _) | Self::Port(end) => Some(end.node),
            Self::Rails(..) => None,
        }
    }
}

/// Some probes, and how many of them were lost.
#[derive(Clone, Copy, Default)]
pub(super) struct Sample {
    pub probes: f64,
    pub lost: f64,
}

impl Sample {
    pub(super) fn of(paths: &[Path<'_>]) -> Self {
        paths.iter().map(Path::sample).fold(Self::default(), Self::plus)
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self { probes: self.probes + other.probes, lost: self.lost + other.lost }
    }

    pub(super) fn minus(self, other: Self) -> Self {
        Self { probes: self.probes - other.probes, lost: self.lost - other.lost }
    }

    pub(super) fn rate(self) -> f64 {
        self.lost / self.probes.max(1.0)
    }

    /// The logarithm of how much better two rates of loss, one here and one in the rest of `whole`,
    /// fit than one rate for both.
    pub(super) fn contrast(self, whole: Self) -> f64 {
        self.log_likelihood() + whole.minus(self).log_likelihood() - whole.log_likelihood()
    }

    fn log_likelihood(self) -> f64 {
        let term = |count: f64| if count > 0.0 { count * (count / self.probes).ln() } else { 0.0 };
        term(self.lost) + term(self.probes - self.lost)
    }
}
