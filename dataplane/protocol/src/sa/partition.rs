//! Chooses the partition in which a port talks to its peers.

use super::PKey;

/// The index and the key that messaging uses from a port's P_Key table.
///
/// Two limited members cannot reach each other, so this is the first key with full membership, or
/// else the first key. `wanted` narrows the choice to one partition, whatever its membership bit.
/// The table is read no further than needed, since each read can be a firmware command.
pub fn choose_pkey(
    table: impl IntoIterator<Item = PKey>,
    wanted: Option<PKey>,
) -> Option<(u16, PKey)> {
    // An empty entry is zero apart from its membership bit, and can be anywhere in the table.
    let is_candidate = |key: PKey| {
        key.partition() != 0 && wanted.is_none_or(|wanted| wanted.partition() == key.partition())
    };
    let mut limited = None;
    for (index, key) in (0..=u16::MAX).zip(table).filter(|&(_, key)| is_candidate(key)) {
        if key.is_full_member() {
            return Some((index, key));
        }
        limited = limited.or(Some((index, key)));
    }
    limited
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(table: &[u16], wanted: Option<u16>) -> Option<(u16, u16)> {
        let chosen = choose_pkey(table.iter().copied().map(PKey), wanted.map(PKey));
        chosen.map(|(index, key)| (index, key.0))
    }

    #[test]
    fn the_first_full_membership_is_chosen_or_else_the_first_limited_one() {
        assert_eq!(choose(&[0x7fff, 0x8010], None), Some((1, 0x8010)));
        assert_eq!(choose(&[0xffff, 0x8010], None), Some((0, 0xffff)));
        assert_eq!(choose(&[0, 0x8000, 0x8123, 0xffff], None), Some((2, 0x8123)));
        assert_eq!(choose(&[0, 0x7fff, 0x0010], None), Some((1, 0x7fff)));
        assert_eq!(choose(&[0, 0x8000], None), None);
    }

    #[test]
    fn a_wanted_partition_gets_the_ports_best_key_in_it_and_no_other() {
        let table = [0x7fff, 0x8010, 0x0020, 0x8020];
        assert_eq!(choose(&table, Some(0x0020)), Some((3, 0x8020)));
        assert_eq!(choose(&table, Some(0xffff)), Some((0, 0x7fff)));
        assert_eq!(choose(&table, Some(0x8030)), None);
    }

    #[test]
    fn the_rest_of_the_table_is_not_read() {
        let mut table = [0x7fff, 0x8010, 0, 0].map(PKey).into_iter();
        choose_pkey(&mut table, None);
        assert_eq!(table.len(), 2);
    }
}
