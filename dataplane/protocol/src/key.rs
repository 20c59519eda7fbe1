//! Cluster keys. Every MAC is HMAC-SHA-256.

use std::{fmt, num::NonZeroU8, str::FromStr};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// Packets carry half of the MAC, as in RFC 4868.
pub(crate) const TAG_LEN: usize = 16;
/// The old key and the new one, during a rotation.
///
/// Limit (Messaging): Cluster keys.
/// Past it: The key file is refused.
pub(crate) const MAX_KEYS: usize = 2;
/// The length of 128 bits in hexadecimal.
const MIN_SECRET_LEN: usize = 32;

pub type Nonce = [u8; 16];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Secret(pub(crate) [u8; 32]);

impl Secret {
    pub(crate) fn derive(&self, parts: &[&[u8]]) -> [u8; 32] {
        mac(&self.0, parts).finalize().into_bytes().into()
    }

    /// In constant time. `tag` is the whole MAC, or its first bytes.
    pub(crate) fn verifies(&self, parts: &[&[u8]], tag: &[u8]) -> bool {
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

/// Why a text is not a [`Keyring`]. It never quotes the text, which is secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct InvalidKeyring {
    line: usize,
    problem: &'static str,
}

impl Keyring {
    /// The keys' ids, the preferred one first.
    pub fn ids(&self) -> impl Iterator<Item = u8> {
        self.keys().map(|&(id, _)| id)
    }

    /// The keys, the preferred one first.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &(u8, Secret)> {
        self.0.iter().rev()
    }

    /// Whether there is no key, so that nodes are not authenticated.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn get(&self, id: u8) -> Option<&Secret> {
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
        for (line, text) in (1..).zip(text.lines()) {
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

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "0123456789abcdef0123456789abcdef";

    #[test]
    fn a_key_file_may_be_untidy() {
        let tidy: Keyring = format!("1 {SECRET}\n9 {SECRET}x\n").parse().unwrap();
        let untidy = format!("# keys\r\n\r\n  1\t{SECRET} # old\n9  {SECRET}x");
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
}
