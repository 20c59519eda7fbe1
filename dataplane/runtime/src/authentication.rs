use std::io;

use weft_protocol::endpoint::Credentials;

use crate::{Protocol, messaging::Keyring};

/// How the two ends of a `weft` connection prove that they belong to the cluster, before any data
/// flows. Payloads are neither encrypted nor signed, and raw connections are not authenticated.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Authentication {
    /// Without a key, every peer is trusted.
    pub keys: Keyring,
    /// Allows connections to and from peers that have no key. Set it only while a running cluster
    /// gets its first key.
    pub allow_keyless: bool,
}

impl Authentication {
    /// Requires one of these keys of every peer, unless there are none.
    pub fn new(keys: Keyring) -> Self {
        Self { keys, allow_keyless: false }
    }

    pub(crate) fn requires_key(&self, protocol: Protocol) -> bool {
        protocol == Protocol::Weft && !self.keys.is_empty() && !self.allow_keyless
    }

    /// The credentials for one connection, or `None` if it is raw or there is no key.
    pub(crate) fn credentials(&self, protocol: Protocol) -> io::Result<Option<Credentials>> {
        if protocol == Protocol::Raw || self.keys.is_empty() {
            return Ok(None);
        }
        let mut nonce = [0; _];
        getrandom::fill(&mut nonce).map_err(io::Error::other)?;
        Ok(Some(Credentials { keys: self.keys.clone(), nonce, allow_keyless: self.allow_keyless }))
    }
}
