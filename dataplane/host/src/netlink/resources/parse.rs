//! The objects of RDMA netlink. The numbers are those of `<rdma/rdma_netlink.h>`.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use nix::libc::{AF_INET, AF_INET6};

use super::{Attributes, Resource};

pub(super) const DEV_INDEX: u16 = 1;
const DEV_NAME: u16 = 2;
pub(super) const PORT_INDEX: u16 = 3;
pub(super) const LQPN: u16 = 21;
const RQPN: u16 = 22;
const RQ_PSN: u16 = 23;
const SQ_PSN: u16 = 24;
const TYPE: u16 = 26;
const STATE: u16 = 27;
const PID: u16 = 28;
const KERN_NAME: u16 = 29;
const SRC_ADDR: u16 = 33;
const DST_ADDR: u16 = 34;
const MRLEN: u16 = 45;
const PDN: u16 = 60;
const CTXN: u16 = 64;
const COUNTER_ID: u16 = 79;

// Tables. The kind of a table's entries is the next number.
const SUMMARY: u16 = 15;
pub(super) const QP: u16 = 19;
const CM_ID: u16 = 30;
const MR: u16 = 40;
const PD: u16 = 46;
const STAT_COUNTER: u16 = 77;
const HWCOUNTERS: u16 = 80;
const CTX: u16 = 86;

/// Who made an object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Owner {
    Thread(u32),
    Module(String),
    /// A thread that has ended, or that this PID namespace cannot see.
    #[default]
    Hidden,
}

/// How many objects one device has, the kernel's own included.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub index: u32,
    pub device: String,
    pub contexts: u64,
    pub queue_pairs: u64,
    pub cm_ids: u64,
    pub regions: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueuePair {
    pub owner: Owner,
    pub domain: Option<u32>,
    /// 0 until it has one.
    pub port: u8,
    pub number: u32,
    pub peer_number: u32,
    /// As `enum ib_qp_type`: 2 is RC, 3 is UC and 4 is UD.
    pub kind: u8,
    /// As `enum ib_qp_state`, from 0 for RESET to 6 for ERR.
    pub state: u8,
    pub send_psn: Option<u32>,
    pub receive_psn: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CmId {
    pub owner: Owner,
    pub port: u8,
    pub queue_pair: Option<u32>,
    /// As `enum rdma_cm_state`.
    pub state: u8,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
}

impl CmId {
    /// Connecting, or connected.
    pub const CONNECT: u8 = 5;
    pub const DISCONNECT: u8 = 6;
    pub const LISTEN: u8 = 8;
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Context {
    pub owner: Owner,
    pub number: u32,
}

/// A protection domain.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Domain {
    pub owner: Owner,
    pub number: u32,
    pub context: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Region {
    pub owner: Owner,
    pub domain: Option<u32>,
    pub bytes: u64,
}

/// Counters that count only some of a port's queue pairs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CounterSet {
    pub id: u32,
    pub queue_pairs: Vec<u32>,
    pub values: BTreeMap<String, u64>,
}

fn entries(message: Attributes<'_>, table: u16) -> impl Iterator<Item = Attributes<'_>> {
    message.nested(table).each(table + 1)
}

fn byte(entry: Attributes, kind: u16) -> Option<u8> {
    entry.nested(kind).0.first().copied()
}

fn port(entry: Attributes) -> u8 {
    entry.u32(PORT_INDEX).and_then(|it| it.try_into().ok()).unwrap_or(0)
}

fn owner(entry: Attributes) -> Owner {
    match (entry.u32(PID), entry.text(KERN_NAME)) {
        (Some(thread @ 1..), _) => Owner::Thread(thread),
        (_, Some(module)) => Owner::Module(module.into()),
        _ => Owner::Hidden,
    }
}

/// From a `sockaddr_storage`. `None` for another family, such as `AF_IB`.
fn address(entry: Attributes, kind: u16) -> Option<SocketAddr> {
    let (&[family @ .., high, low], rest) = entry.nested(kind).0.split_first_chunk::<4>()?;
    let ip = match u16::from_ne_bytes(family).into() {
        AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
        AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_be_bytes([high, low])))
}

/// A table whose entries have a name and a value, in the two kinds after their own.
fn named(message: Attributes, table: u16) -> BTreeMap<String, u64> {
    let pair = |it: Attributes| Some((it.text(table + 2)?.into(), it.u64(table + 3)?));
    entries(message, table).filter_map(pair).collect()
}

pub(super) fn counters(message: Attributes) -> BTreeMap<String, u64> {
    named(message, HWCOUNTERS)
}

pub(super) fn queue_pair(entry: Attributes) -> Option<QueuePair> {
    Some(QueuePair {
        owner: owner(entry),
        domain: entry.u32(PDN),
        port: port(entry),
        number: entry.u32(LQPN)?,
        peer_number: entry.u32(RQPN).unwrap_or(0),
        kind: byte(entry, TYPE)?,
        state: byte(entry, STATE)?,
        send_psn: entry.u32(SQ_PSN),
        receive_psn: entry.u32(RQ_PSN),
    })
}

impl Resource for Counts {
    fn parse(message: Attributes) -> Vec<Self> {
        let counts = named(message, SUMMARY);
        let [contexts, queue_pairs, cm_ids, regions] =
            ["ctx", "qp", "cm_id", "mr"].map(|name| counts.get(name).copied().unwrap_or(0));
        let device = message.u32(DEV_INDEX).zip(message.text(DEV_NAME).map(Into::into));
        let counts =
            |(index, device)| Self { index, device, contexts, queue_pairs, cm_ids, regions };
        Vec::from_iter(device.map(counts))
    }
}

impl Resource for QueuePair {
    fn parse(message: Attributes) -> Vec<Self> {
        entries(message, QP).filter_map(queue_pair).collect()
    }
}

impl Resource for CmId {
    fn parse(message: Attributes) -> Vec<Self> {
        let parse = |entry| {
            Some(Self {
                owner: owner(entry),
                port: port(entry),
                queue_pair: entry.u32(LQPN),
                state: byte(entry, STATE)?,
                local: address(entry, SRC_ADDR),
                peer: address(entry, DST_ADDR).filter(|it| !it.ip().is_unspecified()),
            })
        };
        entries(message, CM_ID).filter_map(parse).collect()
    }
}

impl Resource for Context {
    fn parse(message: Attributes) -> Vec<Self> {
        let parse = |it| Some(Self { owner: owner(it), number: it.u32(CTXN)? });
        entries(message, CTX).filter_map(parse).collect()
    }
}

impl Resource for Domain {
    fn parse(message: Attributes) -> Vec<Self> {
        let parse =
            |it| Some(Self { owner: owner(it), number: it.u32(PDN)?, context: it.u32(CTXN) });
        entries(message, PD).filter_map(parse).collect()
    }
}

impl Resource for Region {
    fn parse(message: Attributes) -> Vec<Self> {
        let parse =
            |it| Some(Self { owner: owner(it), domain: it.u32(PDN), bytes: it.u64(MRLEN)? });
        entries(message, MR).filter_map(parse).collect()
    }
}

impl Resource for CounterSet {
    fn parse(message: Attributes) -> Vec<Self> {
        let parse = |entry: Attributes| {
            let queue_pairs = entries(entry, QP).filter_map(|it| it.u32(LQPN)).collect();
            Some(Self { id: entry.u32(COUNTER_ID)?, queue_pairs, values: counters(entry) })
        };
        entries(message, STAT_COUNTER).filter_map(parse).collect()
    }
}
