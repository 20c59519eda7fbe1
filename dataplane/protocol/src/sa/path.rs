//! The PathRecord attribute (IBA 15.2.5.16), and the query for one.

use zerocopy::{
    FromBytes, FromZeros, Immutable, IntoBytes,
    big_endian::{U16, U32, U64},
    transmute,
};

use super::{
    Destination, Gid, Lid, Outcome, PKey, Reply, Request,
    mad::{METHOD_GET, status},
};

pub(super) const ATTRIBUTE: u16 = 0x0035;

/// Bits of the component mask, which number the record's fields.
pub(super) mod component {
    pub(crate) const SERVICE_ID: u64 = 0b11;
    pub(crate) const DGID: u64 = 1 << 2;
    pub(crate) const SGID: u64 = 1 << 3;
    pub(crate) const DLID: u64 = 1 << 4;
    pub(crate) const SLID: u64 = 1 << 5;
    pub(crate) const TRAFFIC_CLASS: u64 = 1 << 10;
    pub(crate) const REVERSIBLE: u64 = 1 << 11;
    pub(crate) const NUMB_PATH: u64 = 1 << 12;
    pub(crate) const PKEY: u64 = 1 << 13;
    pub(crate) const QOS_CLASS: u64 = 1 << 14;
}

const REVERSIBLE: u8 = 0x80;
/// The MTU, rate and lifetime each have a selector in their top two bits.
const SELECTOR_MASK: u8 = 0xc0;
const SELECTOR_EXACTLY: u8 = 0x80;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Wire {
    service_id: U64,
    dgid: [u8; 16],
    sgid: [u8; 16],
    dlid: U16,
    slid: U16,
    /// Raw traffic (1 bit), reserved (3), flow label (20), hop limit (8).
    flow_label_hop_limit: U32,
    traffic_class: u8,
    /// Reversible (1 bit), number of paths (7).
    reversible_numb_path: u8,
    pkey: U16,
    /// QoS class (12 bits), service level (4).
    qos_class_sl: U16,
    mtu: u8,
    rate: u8,
    packet_lifetime: u8,
    preference: u8,
    reserved: [u8; 6],
}

/// What to ask the SA for: one reversible path from the local port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathQuery {
    /// The destination.
    pub destination: Destination,
    /// The partition; that of the port's first P_Key when `None`.
    pub pkey: Option<PKey>,
    /// The source LID, if the port has several. `None` means the first.
    pub source_lid: Option<Lid>,
    /// The QoS class, of which the lower 12 bits count. 0 leaves it to the SA.
    pub qos_class: u16,
    /// The traffic class. 0 leaves it to the SA.
    pub traffic_class: u8,
    /// The service id. It counts only where the cache is set to tell service ids apart.
    pub service_id: u64,
}

impl PathQuery {
    /// A query that leaves all else to the defaults.
    pub fn new(destination: Destination) -> Self {
        let (pkey, source_lid, qos_class, traffic_class, service_id) = Default::default();
        Self { destination, pkey, source_lid, qos_class, traffic_class, service_id }
    }
}

impl Request {
    /// A PathRecord query. The source is named by GID, because its LID may change while the request
    /// is queued.
    pub fn path(source: Gid, query: &PathQuery) -> Self {
        let mut mask = component::SGID | component::REVERSIBLE | component::NUMB_PATH;
        let mut wire = Wire {
            service_id: query.service_id.into(),
            sgid: source.0,
            slid: query.source_lid.unwrap_or_default().0.into(),
            traffic_class: query.traffic_class,
            reversible_numb_path: REVERSIBLE | 1,
            pkey: query.pkey.unwrap_or_default().0.into(),
            qos_class_sl: (query.qos_class << 4).into(),
            ..Wire::new_zeroed()
        };
        match query.destination {
            Destination::Lid(lid) => (wire.dlid, mask) = (lid.0.into(), mask | component::DLID),
            Destination::Gid(gid) => (wire.dgid, mask) = (gid.0, mask | component::DGID),
        }
        for (given, component) in [
            (query.service_id != 0, component::SERVICE_ID),
            (query.source_lid.is_some(), component::SLID),
            (query.traffic_class != 0, component::TRAFFIC_CLASS),
            (query.pkey.is_some(), component::PKEY),
            (query.qos_class != 0, component::QOS_CLASS),
        ] {
            mask |= if given { component } else { 0 };
        }
        let record: [u8; 64] = transmute!(wire);
        Self::new(METHOD_GET, ATTRIBUTE, 0, mask, record)
    }
}

/// How to reach one port from another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathRecord {
    /// The source's GID.
    pub source_gid: Gid,
    /// The destination's GID.
    pub destination_gid: Gid,
    /// The source's LID.
    pub source_lid: Lid,
    /// The destination's LID.
    pub destination_lid: Lid,
    /// The partition key.
    pub pkey: PKey,
    /// The service level.
    pub service_level: u8,
    /// The MTU as InfiniBand encodes it: see [`PathRecord::mtu`].
    pub mtu_code: u8,
    /// The rate as InfiniBand encodes it: see [`PathRecord::rate_mbps`].
    pub rate_code: u8,
    /// The packet lifetime: 4.096 microseconds times two to this power.
    pub packet_lifetime: u8,
    /// Whether the path also works from the destination to the source.
    pub reversible: bool,
    /// The traffic class of the global route header.
    pub traffic_class: u8,
    /// The flow label of the global route header.
    pub flow_label: u32,
    /// The hop limit of the global route header.
    pub hop_limit: u8,
    /// The QoS class.
    pub qos_class: u16,
    /// The service id.
    pub service_id: u64,
    /// The SA's preference among paths: 0 is the best.
    pub preference: u8,
}

impl PathRecord {
    /// The MTU in bytes, if the code is known.
    pub fn mtu(&self) -> Option<u32> {
        (1..=5).contains(&self.mtu_code).then(|| 128 << self.mtu_code)
    }

    /// The nominal rate in megabits a second, if the code is known.
    pub fn rate_mbps(&self) -> Option<u32> {
        const GIGABITS_FROM_CODE_3: [u32; 22] = [
            10, 30, 5, 20, 40, 60, 80, 120, 14, 56, 112, 168, 25, 100, 200, 300, 28, 50, 400, 600,
            800, 1200,
        ];
        match usize::from(self.rate_code) {
            2 => Some(2500),
            code => Some(GIGABITS_FROM_CODE_3.get(code.checked_sub(3)?)? * 1000),
        }
    }

    /// Reads the 64 bytes that the SA sends, and ignores any more. `None` if there are fewer.
    pub fn from_bytes(data: &[u8]) -> Option<Self> {
        let (wire, _padding) = Wire::read_from_prefix(data).ok()?;
        Some(Self {
            source_gid: Gid(wire.sgid),
            destination_gid: Gid(wire.dgid),
            source_lid: Lid(wire.slid.get()),
            destination_lid: Lid(wire.dlid.get()),
            pkey: PKey(wire.pkey.get()),
            service_level: (wire.qos_class_sl.get() & 0xf) as u8,
            mtu_code: wire.mtu & !SELECTOR_MASK,
            rate_code: wire.rate & !SELECTOR_MASK,
            packet_lifetime: wire.packet_lifetime & !SELECTOR_MASK,
            reversible: wire.reversible_numb_path & REVERSIBLE != 0,
            traffic_class: wire.traffic_class,
            flow_label: wire.flow_label_hop_limit.get() >> 8 & 0xf_ffff,
            hop_limit: wire.flow_label_hop_limit.get() as u8,
            qos_class: wire.qos_class_sl.get() >> 4,
            service_id: wire.service_id.get(),
            preference: wire.preference,
        })
    }

    /// The 64 bytes that the SA sends, which are also verbs' `struct ibv_path_record`.
    pub fn to_bytes(&self) -> [u8; 64] {
        transmute!(Wire {
            service_id: self.service_id.into(),
            dgid: self.destination_gid.0,
            sgid: self.source_gid.0,
            dlid: self.destination_lid.0.into(),
            slid: self.source_lid.0.into(),
            flow_label_hop_limit: (self.flow_label << 8 | u32::from(self.hop_limit)).into(),
            traffic_class: self.traffic_class,
            reversible_numb_path: if self.reversible { REVERSIBLE } else { 0 },
            pkey: self.pkey.0.into(),
            qos_class_sl: (self.qos_class << 4 | u16::from(self.service_level)).into(),
            mtu: SELECTOR_EXACTLY | self.mtu_code,
            rate: SELECTOR_EXACTLY | self.rate_code,
            packet_lifetime: SELECTOR_EXACTLY | self.packet_lifetime,
            preference: self.preference,
            reserved: [0; 6],
        })
    }
}

/// Why a query gave no path.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PathError {
    /// The SA knows no such path.
    #[error("the SA knows no such path: the destination is down, absent or in another partition")]
    NoPath,
    /// No reply came, after every retry.
    #[error("the SA did not reply: check the subnet manager and the links to it")]
    TimedOut,
    /// The SA said that it is busy.
    #[error("the SA is busy: try again later, or lower the depth")]
    Busy,
    /// The SA replied with this MAD status.
    #[error("the SA refused the query with status {:#06x}: {}", .0, status::describe(*.0))]
    Refused(u16),
    /// The SA's reply was too short to hold a path.
    #[error("the SA's reply is too short to hold a path")]
    Truncated,
    /// The query could not be sent, for this reason.
    #[error("the query could not be sent: {0}")]
    SendFailed(String),
    /// The port's queue was full.
    #[error("the port's queue is full: try again later, or raise the depth")]
    QueueFull,
    /// The engine stopped first.
    #[error("the SA engine has stopped")]
    Stopped,
}

impl Outcome {
    /// What this outcome means for a request made by [`Request::path`].
    pub(crate) fn into_path(self) -> Result<PathRecord, PathError> {
        match self {
            Self::Answered(Reply { status, data }) => match status {
                status::SUCCESS => PathRecord::from_bytes(&data).ok_or(PathError::Truncated),
                _ if status & status::BUSY != 0 => Err(PathError::Busy),
                // OpenSM calls a GID invalid when no port has it.
                status::NO_RECORDS | status::INVALID_GID => Err(PathError::NoPath),
                _ => Err(PathError::Refused(status)),
            },
            Self::TimedOut => Err(PathError::TimedOut),
            Self::SendFailed(reason) => Err(PathError::SendFailed(reason)),
            Self::QueueFull => Err(PathError::QueueFull),
            // A caller that cancels its own query never sees the result, so this means that the
            // engine stopped.
            Self::Cancelled => Err(PathError::Stopped),
        }
    }
}

#[cfg(test)]
mod tests;
