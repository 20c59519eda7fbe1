//! The messages of first contact, as `docs/wire-protocol.md` specifies them.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use bytes::{Buf, BufMut};

use super::{
    Refusal,
    auth::{Nonce, Secret},
    is_valid_name,
    rail::{MAX_RAILS, MIN_MTU, RailAddress, RailId, RemoteRail},
};
use crate::{
    QpNumber,
    sa::{Gid, PKey},
};

const GREETING: u8 = 1;
const INTRODUCTION: u8 = 2;
const REFUSAL: u8 = 3;

const UDP: u8 = 1;
const ROCE: u8 = 2;
const INFINIBAND: u8 = 3;

const FEATURE_TRACES: u8 = 1;

const PROOF_LEN: usize = 32;

pub(super) enum Said<'a> {
    /// The caller lists its keys, and the answer names one. Without keys, both lists are empty.
    Greeting {
        challenge: Nonce,
        key_ids: &'a [u8],
        /// A caller's is empty, and asks for the answerer's.
        name: Option<&'a [u8]>,
    },
    Introduction {
        body: &'a [u8],
        proof: &'a [u8],
    },
    Refusal(Refusal),
}

impl<'a> Said<'a> {
    pub(super) fn decode(frame: &'a [u8]) -> Option<Self> {
        let (&kind, mut rest) = frame.split_first()?;
        match kind {
            GREETING => {
                let (challenge, key_ids) = (array(&mut rest)?, field(&mut rest)?);
                Some(Self::Greeting { challenge, key_ids, name: field(&mut rest) })
            }
            INTRODUCTION => {
                let (body, proof) = rest.split_last_chunk::<PROOF_LEN>()?;
                Some(Self::Introduction { body, proof })
            }
            REFUSAL => Some(Self::Refusal(Refusal::from_wire(*rest.first()?))),
            _ => None,
        }
    }
}

pub(super) fn greeting(challenge: &Nonce, key_ids: impl Iterator<Item = u8>, out: &mut Vec<u8>) {
    out.put_u8(GREETING);
    out.put_slice(challenge);
    put_field(out, |out| out.extend(key_ids));
}

/// May follow a greeting.
pub(super) fn put_name(name: &str, out: &mut Vec<u8>) {
    put_field(out, |out| out.put_slice(name.as_bytes()));
}

pub(super) fn refusal(refusal: Refusal) -> [u8; 2] {
    [REFUSAL, refusal as u8]
}

/// What the greetings settled.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    /// The caller's, then the answerer's.
    pub challenges: [Nonce; 2],
    /// 0 without keys.
    pub key_id: u8,
}

impl Terms {
    /// Covers the side, so that a proof cannot be reflected.
    fn transcript<'a>(&'a self, from_caller: bool, body: &'a [u8]) -> [&'a [u8]; 3] {
        [
            if from_caller { b"weft caller" } else { b"weft answer" },
            self.challenges.as_flattened(),
            body,
        ]
    }

    pub(super) fn is_proven(
        &self,
        key: &Secret,
        from_caller: bool,
        body: &[u8],
        proof: &[u8],
    ) -> bool {
        key.verifies(&self.transcript(from_caller, body), proof)
    }
}

/// A node's half of a session with one peer.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Introduction<'a> {
    pub name: &'a str,
    pub to: &'a str,
    pub epoch: u64,
    pub nonce: Nonce,
    /// The nonce of the other half, if this one is in a session.
    pub partner: Option<Nonce>,
    pub slot: u32,
    /// For at least this long, it has taken nothing from the peer in any earlier session.
    pub deaf_for: Duration,
    pub listen: SocketAddr,
    pub rails: Box<[RemoteRail]>,
    /// Whether it knows the TRACE frame, which would end the session of a node that does not.
    pub takes_traces: bool,
}

impl<'a> Introduction<'a> {
    pub(super) fn encode(
        &self,
        terms: &Terms,
        key: Option<&Secret>,
        from_caller: bool,
        out: &mut Vec<u8>,
    ) {
        out.put_u8(INTRODUCTION);
        let start = out.len();
        put_field(out, |out| out.put_slice(self.name.as_bytes()));
        put_field(out, |out| out.put_slice(self.to.as_bytes()));
        out.put_u64(self.epoch);
        out.put_slice(&self.nonce);
        out.put_slice(&self.partner.unwrap_or_default());
        out.put_u32(self.slot);
        out.put_u32(self.deaf_for.as_millis().try_into().unwrap_or(u32::MAX));
        put_socket_address(out, self.listen);
        out.put_u8(self.rails.len() as u8);
        self.rails.iter().for_each(|rail| put_field(out, |out| put_rail(out, rail)));
        out.put_u8(if self.takes_traces { FEATURE_TRACES } else { 0 });
        let proof = key.map(|key| key.derive(&terms.transcript(from_caller, &out[start..])));
        out.put_slice(&proof.unwrap_or_default());
    }

    /// `seen_at` stands in for unspecified addresses, and gives link-local ones their interface.
    pub(super) fn decode(mut body: &'a [u8], seen_at: SocketAddr) -> Option<Self> {
        let bytes = &mut body;
        let mut name = || str::from_utf8(field(bytes)?).ok().filter(|name| is_valid_name(name));
        let (name, to) = (name()?, name()?);
        let (epoch, nonce, partner) = (bytes.try_get_u64().ok()?, array(bytes)?, array(bytes)?);
        let (slot, deaf_ms) = (bytes.try_get_u32().ok()?, bytes.try_get_u32().ok()?);
        let listen = socket_address(bytes, seen_at)?;
        let fields =
            (0..bytes.try_get_u8().ok()?).map(|_| field(bytes)).collect::<Option<Vec<_>>>()?;
        // A later version may have kinds of rail that this one cannot use.
        let rails =
            fields.into_iter().filter_map(|field| rail(field, seen_at)).take(MAX_RAILS).collect();
        let partner = (partner != Nonce::default()).then_some(partner);
        let deaf_for = Duration::from_millis(deaf_ms.into());
        let takes_traces = bytes.try_get_u8().is_ok_and(|features| features & FEATURE_TRACES != 0);
        Some(Self { name, to, epoch, nonce, partner, slot, deaf_for, listen, rails, takes_traces })
    }
}

fn put_rail(out: &mut Vec<u8>, rail: &RemoteRail) {
    let kind = match rail.address {
        RailAddress::Udp(_) => UDP,
        RailAddress::Roce { .. } => ROCE,
        RailAddress::InfiniBand { .. } => INFINIBAND,
    };
    out.put_slice(&[kind, rail.id.0]);
    out.put_u16(rail.mtu);
    out.put_u32(rail.label);
    match rail.address {
        RailAddress::Udp(address) => put_socket_address(out, address),
        RailAddress::Roce { gid, qp, qkey } | RailAddress::InfiniBand { gid, qp, qkey, .. } => {
            out.put_slice(&gid.0);
            out.put_u32(qp.0);
            out.put_u32(qkey);
        }
    }
    if let RailAddress::InfiniBand { pkey, .. } = rail.address {
        out.put_u16(pkey.0);
    }
}

fn rail(mut bytes: &[u8], seen_at: SocketAddr) -> Option<RemoteRail> {
    let bytes = &mut bytes;
    let ([kind, id], mtu, label) =
        (array(bytes)?, bytes.try_get_u16().ok()?, bytes.try_get_u32().ok()?);
    let address = if kind == UDP {
        RailAddress::Udp(socket_address(bytes, seen_at)?)
    } else {
        let (gid, qp) = (Gid(array(bytes)?), QpNumber(bytes.try_get_u32().ok()?));
        let qkey = bytes.try_get_u32().ok()?;
        match kind {
            ROCE => RailAddress::Roce { gid, qp, qkey },
            INFINIBAND => {
                RailAddress::InfiniBand { gid, qp, qkey, pkey: PKey(bytes.try_get_u16().ok()?) }
            }
            _ => return None,
        }
    };
    (usize::from(id) < MAX_RAILS && mtu >= MIN_MTU).then_some(RemoteRail {
        id: RailId(id),
        label,
        address,
        mtu,
    })
}

fn put_socket_address(out: &mut Vec<u8>, address: SocketAddr) {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    out.put_slice(&ip.octets());
    out.put_u16(address.port());
}

fn socket_address(bytes: &mut &[u8], seen_at: SocketAddr) -> Option<SocketAddr> {
    let (ip, port) = (Ipv6Addr::from(array::<16>(bytes)?), bytes.try_get_u16().ok()?);
    let mut address =
        if ip.is_unicast_link_local() { seen_at } else { SocketAddr::new(ip.into(), 0) };
    match ip.to_canonical() {
        ip if ip.is_unspecified() => address = seen_at,
        ip => address.set_ip(ip),
    }
    address.set_port(port);
    Some(address)
}

/// A field is a byte that gives its length, and then that many.
fn put_field(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    out.put_u8(0);
    let start = out.len();
    write(out);
    out[start - 1] = (out.len() - start) as u8;
}

fn field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = bytes.try_get_u8().ok()?;
    bytes.split_off(..usize::from(length))
}

fn array<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}
