//! Cluster keys, and what is derived from them. Every MAC is HMAC-SHA-256.

use std::{fmt, num::NonZeroU8, str::FromStr};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// Packets carry half of the MAC, as in RFC 4868.
pub(super) const TAG_LEN: usize = 16;
/// The old one and the new one.
const MAX_KEYS: usize = 2;
/// 128 bits in hexadecimal.
const MIN_SECRET_LEN: usize = 32;

pub(super) type Nonce = [u8; 16];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Secret([u8; 32]);

impl Secret {
    pub(super) fn derive(&self, parts: &[&[u8]]) -> [u8; 32] {
        mac(&self.0, parts).finalize().into_bytes().into()
    }

    /// In constant time. `tag` is the whole MAC, or its first bytes.
    pub(super) fn verifies(&self, parts: &[&[u8]], tag: &[u8]) -> bool {
        tag.len() >= TAG_LEN && mac(&self.0, parts).verify_truncated_left(tag).is_ok()
    }
}

fn mac(key: &[u8], parts: &[&[u8]]) -> Hmac<Sha256> {
    let mac = Hmac::new_from_slice(key).expect("HMAC takes a key of any length");
    parts.iter().fold(mac, |mac, part| mac.chain_update(part))
}

/// The keys with which nodes prove that they belong to the cluster: none, one, or two during a
/// rotation. It is parsed from lines of `ID SECRET`, and the last that a peer also has is used.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Keyring(Vec<(u8, Secret)>);

/// Why a text is not a [`Keyring`]. It never repeats the text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct InvalidKeyring {
    line: usize,
    problem: &'static str,
}

impl Keyring {
    /// The keys' ids, the preferred one first.
    pub fn ids(&self) -> impl Iterator<Item = u8> {
        self.0.iter().rev().map(|&(id, _)| id)
    }

    /// Whether nodes go unauthenticated.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn get(&self, id: u8) -> Option<&Secret> {
        self.0.iter().find(|(other, _)| *other == id).map(|(_, secret)| secret)
    }

    fn add(&mut self, line: &str) -> Result<(), &'static str> {
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        let (id, secret) = match (words.next(), words.next(), words.next()) {
            (None, ..) => return Ok(()),
            (Some(id), Some(secret), None) => (id, secret),
            _ => return Err("expected a key's id, a space and its secret"),
        };
        let id = id.parse::<NonZeroU8>().map_err(|_| "a key's id is a number from 1 to 255")?.get();
        if secret.len() < MIN_SECRET_LEN || !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(
                "a secret has 32 or more ASCII characters; `openssl rand -hex 32` makes one",
            );
        }
        if self.get(id).is_some() {
            return Err("another key has this id");
        }
        if self.0.len() == MAX_KEYS {
            return Err("at most two keys can be valid together");
        }
        let key = mac(secret.as_bytes(), &[b"weft cluster key"]).finalize().into_bytes();
        self.0.push((id, Secret(key.into())));
        Ok(())
    }
}

impl FromStr for Keyring {
    type Err = InvalidKeyring;

    fn from_str(text: &str) -> Result<Self, InvalidKeyring> {
        let mut keys = Self::default();
        let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
        for (line, text) in (1..).zip(lines) {
            keys.add(text).map_err(|problem| InvalidKeyring { line, problem })?;
        }
        match keys.is_empty() {
            true => Err(InvalidKeyring { line: 1, problem: "there is no key" }),
            false => Ok(keys),
        }
    }
}

impl fmt::Debug for Keyring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Keyring").field(&self.ids().collect::<Vec<_>>()).finish()
    }
}

/// One session's packet keys: one for each cluster key and direction.
#[derive(Default)]
pub(super) struct SessionKeys {
    /// The id, and the keys for sending and for receiving. The first is the one that is sent with.
    keys: Box<[(u8, Secret, Secret)]>,
}

impl SessionKeys {
    /// `agreed` is a key that the peer is known to have.
    pub(super) fn new(ring: &Keyring, agreed: u8, local: &Nonce, remote: &Nonce) -> Self {
        let derive = |key: &Secret, from, to| Secret(key.derive(&[b"weft packets", from, to]));
        let keys = ring.0.iter().rev();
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

    /// The packet without its tag, if that is right.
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
    fn a_key_file_may_be_untidy() {
        let tidy: Keyring = format!("1 {SECRET}\n9 {SECRET}x\n").parse().unwrap();
        let untidy = format!("\u{feff}# keys\r\n\r\n  1\t{SECRET} # old\r9  {SECRET}x");
        assert_eq!(untidy.parse(), Ok(tidy.clone()));
        assert_eq!(format!("{tidy:?}"), "Keyring([9, 1])");
    }

    #[test]
    fn a_bad_key_file_names_the_line_and_keeps_the_secret() {
        for (text, expected) in [
            ("# none".to_owned(), "line 1: there is no key"),
            (SECRET.to_owned(), "line 1: expected a key's id"),
            (format!("\n{SECRET} 1"), "line 2: a key's id is a number"),
            (format!("0 {SECRET}"), "line 1: a key's id is a number"),
            ("1 hunter2".to_owned(), "line 1: a secret has 32 or more"),
            (format!("1 {SECRET}\n1 {SECRET}"), "line 2: another key has this id"),
            (format!("1 {SECRET}\n2 {SECRET}\n3 {SECRET}"), "line 3: at most two"),
        ] {
            let error = text.parse::<Keyring>().unwrap_err().to_string();
            assert!(error.starts_with(expected) && !error.contains(SECRET), "{error}");
        }
    }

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
