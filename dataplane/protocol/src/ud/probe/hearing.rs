//! What a responder remembers of a peer's probes, so that its answers can say which arrived.

use crate::ud::rail::RailId;

/// Tells a mesh probe's token from that of a caller's ping. The bits below it count a track's probes.
pub(in crate::ud) const MESH_TOKEN: u32 = 1 << 30;

pub(super) fn next_token(token: u32) -> u32 {
    MESH_TOKEN | (token.wrapping_add(1) % MESH_TOKEN)
}

/// How many probes `later` comes after `earlier`, across the wrap.
pub(super) fn distance(later: u32, earlier: u32) -> u32 {
    later.wrapping_sub(earlier) % MESH_TOKEN
}

struct Heard {
    rail: RailId,
    latest: u32,
    /// Bit `n` stands for the probe that came `n` before the latest.
    bits: u64,
}

/// At most one entry for each of the peer's rails.
#[derive(Default)]
pub(in crate::ud) struct Hearing(Vec<Heard>);

impl Hearing {
    /// Notes a probe from the peer's `rail`. Bit `n` of the result is set if the probe `n` before it came.
    pub(in crate::ud) fn note(&mut self, rail: RailId, token: u32) -> u64 {
        let Some(heard) = self.0.iter_mut().find(|heard| heard.rail == rail) else {
            self.0.reserve_exact(1);
            self.0.push(Heard { rail, latest: token, bits: 1 });
            return 1;
        };
        let behind = distance(heard.latest, token);
        if behind < u64::BITS {
            heard.bits |= 1 << behind;
            return heard.bits >> behind;
        }
        heard.bits = heard.bits.checked_shl(distance(token, heard.latest)).unwrap_or(0) | 1;
        heard.latest = token;
        heard.bits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_show_across_the_wrap_and_close_when_a_probe_comes_late() {
        let (mut hearing, mut tokens) = (Hearing::default(), vec![MESH_TOKEN | (MESH_TOKEN - 2)]);
        (0..4).for_each(|index| tokens.push(next_token(tokens[index])));
        let mut note = |rail, token| hearing.note(RailId(rail), token);
        assert_eq!([0, 1, 3].map(|index| note(1, tokens[index])), [0b1, 0b11, 0b1101]);
        assert_eq!(note(2, tokens[4]), 0b1);
        assert_eq!([2, 4].map(|index| note(1, tokens[index])), [0b111, 0b11111]);
        assert_eq!(note(1, tokens[4] + 64), 0b1);
    }
}
