//! What messaging derives from the cluster keys.

use crate::key::Keyring;
pub(super) use crate::key::{Nonce, Secret, TAG_LEN};

/// One session's packet keys: one for each cluster key and direction.
#[derive(Default)]
pub(super) struct SessionKeys {
    /// Each key's id, its sending key and its receiving key. Packets are sent with the first.
    keys: Box<[(u8, Secret, Secret)]>,
}

impl SessionKeys {
    /// `agreed` is a key that the peer is known to have.
    pub(super) fn new(ring: &Keyring, agreed: u8, local: &Nonce, remote: &Nonce) -> Self {
        let derive = |key: &Secret, from, to| Secret(key.derive(&[b"weft packets", from, to]));
        let keys = ring.keys();
        let keys =
            keys.map(|(id, key)| (*id, derive(key, local, remote), derive(key, remote, local)));
        let mut keys = Self { keys: keys.collect() };
        keys.send_with(agreed);
        keys
    }

    /// 0 without a key.
    pub(super) fn sending_id(&self) -> u8 {
        self.keys.first().map_or(0, |&(id, ..)| id)
    }

    pub(super) fn send_with(&mut self, id: u8) {
        if let Some(position) = self.keys.iter().position(|&(other, ..)| other == id) {
            self.keys.swap(0, position);
        }
    }

    pub(super) fn tag_len(&self) -> usize {
        if self.keys.is_empty() { 0 } else { TAG_LEN }
    }

    /// Puts the tag after the first `length` bytes, and returns the new length.
    pub(super) fn seal(&self, buffer: &mut [u8], length: usize) -> usize {
        if let Some((_, key, _)) = self.keys.first() {
            let tag = key.derive(&[&buffer[..length]]);
            buffer[length..][..TAG_LEN].copy_from_slice(&tag[..TAG_LEN]);
        }
        length + self.tag_len()
    }

    /// The packet without its tag, if the tag is valid.
    pub(super) fn open<'a>(&self, id: u8, packet: &'a [u8]) -> Option<&'a [u8]> {
        if self.keys.is_empty() {
            return (id == 0).then_some(packet);
        }
        let (_, _, key) = self.keys.iter().find(|&&(other, ..)| other == id)?;
        let (body, tag) = packet.split_last_chunk::<TAG_LEN>()?;
        key.verifies(&[body], tag).then_some(body)
    }
}

/// Unpredictable bytes from one secret seed, so that the engine needs no system call.
pub(super) struct Entropy {
    seed: Secret,
    drawn: u64,
}

impl Entropy {
    pub(super) fn new(seed: [u8; 32]) -> Self {
        Self { seed: Secret(seed), drawn: 0 }
    }

    pub(super) fn draw<const N: usize>(&mut self) -> [u8; N] {
        self.drawn += 1;
        let bytes = self.seed.derive(&[&self.drawn.to_be_bytes()]);
        std::array::from_fn(|index| bytes[index])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "0123456789abcdef0123456789abcdef";

    #[test]
    fn a_tag_holds_for_one_packet_direction_and_session() {
        let ring = format!("1 {SECRET}").parse().unwrap();
        let keys = |local, remote| SessionKeys::new(&ring, 1, &[local; 16], &[remote; 16]);
        let mut packet = [7; 40];
        assert_eq!(keys(1, 2).seal(&mut packet, 24), 40);
        assert_eq!(keys(2, 1).open(1, &packet), Some(&[7; 24][..]));
        assert_eq!(keys(2, 1).open(0, &packet), None);
        assert_eq!(keys(1, 2).open(1, &packet), None, "a reflection");
        assert_eq!(keys(3, 1).open(1, &packet), None, "another session");
        for index in 0..packet.len() {
            let mut changed = packet;
            changed[index] ^= 1;
            assert_eq!(keys(2, 1).open(1, &changed), None);
        }
    }
}
