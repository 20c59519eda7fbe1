//! Mutual authentication with the cluster key, before any frame is sent.
//!
//! The listener's accept carries a challenge. The client sends its proof first, so an
//! unauthenticated client learns nothing that depends on a key.

use bytes::{Buf, Bytes};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::Frame;
use crate::{
    handshake::Challenge,
    key::{Keyring, Nonce},
};

const CLIENT: &[u8] = b"weft connection client";
const LISTENER: &[u8] = b"weft connection listener";
/// The key id in a proof whose sender has no matching key.
const NO_KEY: u8 = 0;

/// A node's keys, for one connection.
#[derive(Clone, Debug)]
pub struct Credentials {
    pub keys: Keyring,
    /// Must be unpredictable, and never reused.
    pub nonce: Nonce,
    /// Whether to accept a listener that has no key yet, while a cluster gets its first key.
    pub allow_keyless: bool,
}

impl Credentials {
    pub fn challenge(&self) -> Challenge {
        let mut ids = self.keys.ids();
        Challenge {
            nonce: self.nonce,
            key_ids: std::array::from_fn(|_| ids.next().unwrap_or(NO_KEY)),
        }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Proof {
    key_id: u8,
    /// The client's nonce.
    nonce: Nonce,
    mac: [u8; 32],
}

pub(super) struct Exchange {
    keys: Keyring,
    challenge: Challenge,
    /// Set on the client's side only. The listener reads the nonce from the client's proof.
    client_nonce: Option<Nonce>,
    arriving: Vec<u8>,
    /// Why the listener has refused the client's proof, or why the client expects it to.
    refusal: Option<String>,
    outgoing: Option<Frame>,
}

impl Exchange {
    pub(super) fn listener(credentials: Credentials) -> Self {
        let (client_nonce, arriving, refusal, outgoing) = Default::default();
        let challenge = credentials.challenge();
        Self { keys: credentials.keys, challenge, client_nonce, arriving, refusal, outgoing }
    }

    pub(super) fn client(credentials: Credentials, challenge: Challenge) -> Self {
        let nonce = credentials.nonce;
        let mut exchange =
            Self { challenge, client_nonce: Some(nonce), ..Self::listener(credentials) };
        let shared = exchange.keys.ids().find(|id| challenge.key_ids.contains(id));
        if shared.is_none() {
            let theirs: Vec<_> = challenge.key_ids.into_iter().filter(|&id| id != NO_KEY).collect();
            let ours: Vec<_> = exchange.keys.ids().collect();
            exchange.refusal =
                Some(format!("this node has the keys {ours:?}, and the listener {theirs:?}"));
        }
        exchange.prove(CLIENT, shared.unwrap_or(NO_KEY), nonce);
        exchange
    }

    pub(super) fn poll_frame(&mut self) -> Option<Frame> {
        self.outgoing.take()
    }

    pub(super) fn refusal(&self) -> Option<&str> {
        self.refusal.as_deref()
    }

    /// Consumes the peer's proof from the front of `bytes`, and returns the id of the proved key. A
    /// listener that refuses the proof returns `None`, and waits for the client to read the refusal
    /// and disconnect.
    pub(super) fn handle_bytes(&mut self, bytes: &mut &[u8]) -> Option<Result<u8, String>> {
        let wanted = (size_of::<Proof>() - self.arriving.len()).min(bytes.len());
        if wanted == 0 {
            return None;
        }
        self.arriving.extend_from_slice(&bytes[..wanted]);
        bytes.advance(wanted);
        let proof = Proof::read_from_bytes(&self.arriving).ok()?;
        match self.client_nonce {
            Some(nonce) if self.verifies(LISTENER, &proof, nonce) => Some(Ok(proof.key_id)),
            Some(_) => Some(Err(self.refusal.take().unwrap_or_else(|| {
                "the listener's key has the same id as this node's, and another secret".into()
            }))),
            None if self.verifies(CLIENT, &proof, proof.nonce) => {
                self.prove(LISTENER, proof.key_id, proof.nonce);
                Some(Ok(proof.key_id))
            }
            None => {
                self.prove(LISTENER, NO_KEY, proof.nonce);
                self.refusal = Some(match self.keys.get(proof.key_id) {
                    Some(_) => format!(
                        "the client's key {} has another secret than this node's",
                        proof.key_id
                    ),
                    None => "the client has none of this node's keys".into(),
                });
                None
            }
        }
    }

    fn prove(&mut self, role: &[u8], key_id: u8, nonce: Nonce) {
        let mut proof = Proof::new_zeroed();
        if let Some(key) = self.keys.get(key_id) {
            proof = Proof {
                key_id,
                nonce,
                mac: key.derive(&[role, self.challenge.as_bytes(), &nonce]),
            };
        }
        self.outgoing = Some(Frame::bare(Bytes::copy_from_slice(proof.as_bytes())));
    }

    fn verifies(&self, role: &[u8], proof: &Proof, nonce: Nonce) -> bool {
        let parts = [role, self.challenge.as_bytes(), &nonce];
        self.keys.get(proof.key_id).is_some_and(|key| key.verifies(&parts, &proof.mac))
    }
}
