//! The messages of first contact, as `wire-protocol.md` specifies them.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use bytes::{Buf, BufMut};

use super::{
    Identity, NameConflict, RailName, Refusal,
    auth::{Nonce, Secret},
    is_valid_name,
    probe::{Standing, Standings},
    rail::{MAX_RAILS, MIN_MTU, RailAddress, RailId, RemoteRail},
};
use crate::{
    PortName, QpNumber,
    sa::{Gid, PKey},
};

/// The version of the messaging protocol. Nodes that differ in it refuse each other.
pub const VERSION: u8 = 2;

const GREETING: u8 = 1;
const INTRODUCTION: u8 = 2;
const REFUSAL: u8 = 3;

const UDP: u8 = 1;
const ROCE: u8 = 2;
const INFINIBAND: u8 = 3;

/// The causes of a REFUSAL that are not a [`Refusal`].
const TRY_AGAIN: u8 = 5;
const NAME_IN_USE: u8 = 6;

const PROOF_LEN: usize = 32;
/// The kernel's limit on a device's name. With it, the longest INTRODUCTION fits in one frame.
const MAX_RAIL_NAME: usize = 63;

pub(super) enum BootstrapMessage<'a> {
    /// The caller lists its keys, and the answer names one. Without keys, both lists are empty.
    Greeting {
        challenge: Nonce,
        key_ids: &'a [u8],
        identity: Identity,
    },
    /// A greeting from a node that speaks another version.
    OtherVersion(u8),
    Introduction {
        body: &'a [u8],
        proof: &'a [u8],
    },
    Refusal(Refusal),
    /// The answerer is checking whether another node has the caller's name.
    TryAgain,
    NameInUse {
        addresses: [SocketAddr; 2],
        both_answer: bool,
    },
}

impl<'a> BootstrapMessage<'a> {
    pub(super) fn decode(frame: &'a [u8], seen_at: SocketAddr) -> Option<Self> {
        let (&kind, mut rest) = frame.split_first()?;
        match kind {
            GREETING => {
                let (challenge, key_ids) = (array(&mut rest)?, field(&mut rest)?);
                let name = field(&mut rest);
                // A greeting of version 1 has no version byte. It is recognised so that it can be
                // refused by name.
                let version = name.and_then(|_| rest.try_get_u8().ok()).unwrap_or(1);
                if version != VERSION {
                    return Some(Self::OtherVersion(version));
                }
                let name = str::from_utf8(name?).ok().filter(|name| is_valid_name(name))?.into();
                let (epoch, asker) = (rest.try_get_u64().ok()?, array::<16>(&mut rest)?);
                let asker = Ipv6Addr::from(asker).to_canonical();
                let is_stalled = rest.try_get_u8().ok()? != 0;
                Some(Self::Greeting {
                    challenge,
                    key_ids,
                    identity: Identity { name, epoch, asker, is_stalled },
                })
            }
            INTRODUCTION => {
                let (body, proof) = rest.split_last_chunk::<PROOF_LEN>()?;
                Some(Self::Introduction { body, proof })
            }
            REFUSAL => Some(match rest.try_get_u8().ok()? {
                TRY_AGAIN => Self::TryAgain,
                NAME_IN_USE => {
                    let both_answer = rest.try_get_u8().ok()? != 0;
                    let mut address = || socket_address(&mut rest, seen_at);
                    Self::NameInUse { addresses: [address()?, address()?], both_answer }
                }
                cause => Self::Refusal(Refusal::from_wire(cause)),
            }),
            _ => None,
        }
    }
}

pub(super) fn greeting(
    challenge: &Nonce,
    key_ids: impl Iterator<Item = u8>,
    identity: &Identity,
    out: &mut Vec<u8>,
) {
    out.put_u8(GREETING);
    out.put_slice(challenge);
    put_field(out, |out| out.extend(key_ids));
    put_field(out, |out| out.put_slice(identity.name.as_bytes()));
    out.put_u8(VERSION);
    out.put_u64(identity.epoch);
    put_ip_address(out, identity.asker);
    out.put_u8(identity.is_stalled.into());
}

pub(super) fn refusal(refusal: Refusal) -> [u8; 2] {
    [REFUSAL, refusal as u8]
}

pub(super) fn try_again() -> [u8; 2] {
    [REFUSAL, TRY_AGAIN]
}

pub(super) fn name_in_use(conflict: &NameConflict) -> Vec<u8> {
    let mut out = vec![REFUSAL, NAME_IN_USE, conflict.both_answer.into()];
    conflict.addresses.iter().for_each(|&address| put_socket_address(&mut out, address));
    out
}

/// The challenges and the key that the two greetings agreed on.
#[derive(Clone, Copy)]
pub(super) struct Negotiated {
    /// The caller's, then the answerer's.
    pub challenges: [Nonce; 2],
    /// 0 without keys.
    pub key_id: u8,
}

impl Negotiated {
    /// Includes which side sent the proof, so that it cannot be reflected.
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
    /// The peer's nonce, if this one is already part of a session.
    pub partner: Option<Nonce>,
    pub slot: u32,
    /// For at least this long, the sender has accepted no packet of an earlier session from the
    /// receiver.
    pub no_input_for: Duration,
    pub listen: SocketAddr,
    pub rails: Box<[RemoteRail]>,
    /// One for each of `rails`.
    pub rail_names: Vec<RailName>,
    /// How the sender's rails fare with its other peers. Empty if it does not probe.
    pub standings: Standings,
}

impl<'a> Introduction<'a> {
    pub(super) fn encode(
        &self,
        negotiated: &Negotiated,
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
        out.put_u32(self.no_input_for.as_millis().try_into().unwrap_or(u32::MAX));
        put_socket_address(out, self.listen);
        out.put_u8(self.rails.len() as u8);
        for (rail, name) in self.rails.iter().zip(&self.rail_names) {
            put_field(out, |out| put_rail(out, rail, name));
        }
        put_field(out, |out| self.standings.iter().for_each(|it| put_standing(out, it)));
        let proof = key.map(|key| key.derive(&negotiated.transcript(from_caller, &out[start..])));
        out.put_slice(&proof.unwrap_or_default());
    }

    /// `seen_at` is the stream's remote address. It replaces unspecified addresses, and gives
    /// link-local ones their interface.
    pub(super) fn decode(mut body: &'a [u8], seen_at: SocketAddr) -> Option<Self> {
        let bytes = &mut body;
        let mut name = || str::from_utf8(field(bytes)?).ok().filter(|name| is_valid_name(name));
        let (name, to) = (name()?, name()?);
        let (epoch, nonce, partner) = (bytes.try_get_u64().ok()?, array(bytes)?, array(bytes)?);
        let (slot, no_input_ms) = (bytes.try_get_u32().ok()?, bytes.try_get_u32().ok()?);
        let listen = socket_address(bytes, seen_at)?;
        let fields =
            (0..bytes.try_get_u8().ok()?).map(|_| field(bytes)).collect::<Option<Vec<_>>>()?;
        // A later version may have kinds of rail that this one cannot use.
        let (rails, rail_names): (Vec<_>, _) =
            fields.into_iter().filter_map(|field| rail(field, seen_at)).take(MAX_RAILS).unzip();
        let standings = field(bytes)?.as_chunks().0.iter().map(standing).collect();
        let partner = (partner != Nonce::default()).then_some(partner);
        let no_input_for = Duration::from_millis(no_input_ms.into());
        Some(Self {
            name,
            to,
            epoch,
            nonce,
            partner,
            slot,
            no_input_for,
            listen,
            rails: rails.into(),
            rail_names,
            standings,
        })
    }
}

fn put_rail(out: &mut Vec<u8>, rail: &RemoteRail, name: &RailName) {
    let kind = match rail.address {
        RailAddress::Udp(_) => UDP,
        RailAddress::Roce { .. } => ROCE,
        RailAddress::InfiniBand { .. } => INFINIBAND,
    };
    out.put_slice(&[kind, rail.id.0]);
    out.put_u16(rail.mtu);
    let (name, number) = match name {
        RailName::Verbs(port) => (&*port.device, port.number),
        RailName::Interface(name) => (&**name, 0),
        RailName::Udp => ("", 0),
    };
    put_field(out, |out| out.extend(name.bytes().take(MAX_RAIL_NAME)));
    out.put_u8(number);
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

fn rail(mut bytes: &[u8], seen_at: SocketAddr) -> Option<(RemoteRail, RailName)> {
    let bytes = &mut bytes;
    let ([kind, id], mtu) = (array(bytes)?, bytes.try_get_u16().ok()?);
    let name = str::from_utf8(field(bytes)?).ok().filter(|name| name.len() <= MAX_RAIL_NAME)?;
    let name = match (name, bytes.try_get_u8().ok()?) {
        ("", _) => RailName::Udp,
        (name, _) if kind == UDP => RailName::Interface(name.into()),
        (device, number) => RailName::Verbs(PortName { device: device.into(), number }),
    };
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
    let rail = RemoteRail { id: RailId(id), label: name.label(), address, mtu };
    (usize::from(id) < MAX_RAILS && mtu >= MIN_MTU).then_some((rail, name))
}

/// One for each of [`MAX_RAILS`] fits a field.
fn put_standing(
    out: &mut Vec<u8>,
    &(label, Standing { sound, lossy, unreached, is_failing }): &(u32, Standing),
) {
    out.put_u32(label);
    out.extend([sound, lossy, unreached].map(|count| count.try_into().unwrap_or(u8::MAX)));
    out.put_u8(is_failing.into());
}

fn standing(&[label @ .., sound, lossy, unreached, failing]: &[u8; 8]) -> (u32, Standing) {
    let [sound, lossy, unreached] = [sound, lossy, unreached].map(u32::from);
    (u32::from_be_bytes(label), Standing { sound, lossy, unreached, is_failing: failing != 0 })
}

fn put_ip_address(out: &mut Vec<u8>, address: IpAddr) {
    let address = match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    out.put_slice(&address.octets());
}

fn put_socket_address(out: &mut Vec<u8>, address: SocketAddr) {
    put_ip_address(out, address.ip());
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
