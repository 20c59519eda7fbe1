//! Remembers which of a peer's recent probes arrived, so that each reply can report them.

use crate::ud::rail::RailId;

struct RailHistory {
    rail: RailId,
    latest: u32,
    /// Bit `n` stands for the probe that came `n` before the latest.
    bits: u64,
}

/// At most one entry for each of the peer's rails.
#[derive(Default)]
pub(in crate::ud) struct ProbeHistory(Vec<RailHistory>);

impl ProbeHistory {
    /// Notes a probe from the peer's `rail`. Bit `n` of the result is set if the probe `n` before it came.
    pub(in crate::ud) fn note(&mut self, rail: RailId, token: u32) -> u64 {
        let Some(heard) = self.0.iter_mut().find(|heard| heard.rail == rail) else {
            self.0.reserve_exact(1);
            self.0.push(RailHistory { rail, latest: token, bits: 1 });
            return 1;
        };
        let behind = heard.latest.wrapping_sub(token);
        if behind < u64::BITS {
            heard.bits |= 1 << behind;
            return heard.bits >> behind;
        }
        heard.bits = heard.bits.checked_shl(token.wrapping_sub(heard.latest)).unwrap_or(0) | 1;
        heard.latest = token;
        heard.bits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_show_across_the_wrap_and_close_when_a_probe_comes_late() {
        let (mut probe_history, tokens) =
            (ProbeHistory::default(), [u32::MAX - 1, u32::MAX, 0, 1, 2]);
        let mut note = |rail, token| probe_history.note(RailId(rail), token);
        assert_eq!([0, 1, 3].map(|index| note(1, tokens[index])), [0b1, 0b11, 0b1101]);
        assert_eq!(note(2, tokens[4]), 0b1);
        assert_eq!([2, 4].map(|index| note(1, tokens[index])), [0b111, 0b11111]);
        assert_eq!(note(1, tokens[4] + 64), 0b1);
    }
}
