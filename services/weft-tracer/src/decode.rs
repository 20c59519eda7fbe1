//! Makes an event of a record. It has no I/O and no clock.

use std::{
    hash::{BuildHasher, RandomState},
    net::{Ipv6Addr, SocketAddr},
    time::Duration,
};

use pbjson_types::Timestamp;
use weft_proto::v1::{
    TraceCmKind, TraceCmStep, TraceEvent, TracePath, TraceProcess, TraceQpDestroyed, TraceQpError,
    TraceQpModified, TraceRegistrationFailed, trace_event::Detail,
};

use crate::record::{Bytes, CGROUP_DEPTH, Kind, Number, Record};

// The bits of `enum ib_qp_attr_mask`.
const STATE: u32 = 0;
const PATH: u32 = 7;
const MTU: u32 = 8;
const TIMEOUT: u32 = 9;
const RETRY_COUNT: u32 = 10;
const RNR_RETRY_COUNT: u32 = 11;
const RQ_PSN: u32 = 12;
const SQ_PSN: u32 = 16;
const PEER_QP_NUMBER: u32 = 20;

const INFINIBAND_PATH: u32 = 1;
const OPA_PATH: u32 = 3;
const HAS_GIDS: u32 = 1;
const AF_IB: i32 = 27;
const CAP_IPC_LOCK: u32 = 14;
const SIGNAL_GROUP_EXIT: u32 = 4;
const NANOSECONDS_IN_A_TICK: u64 = 10_000_000;

pub struct Decoder {
    page_size: u64,
    /// An rdma_cm id is known by its address in the kernel, which must not leave this process.
    ids: RandomState,
}

impl Decoder {
    pub fn new(page_size: u64) -> Self {
        Self { page_size, ids: RandomState::new() }
    }

    /// `boot` is the Unix time at which `CLOCK_MONOTONIC` was 0. Gives `None` for what is no record,
    /// and for a queue pair's event that is no error.
    pub fn decode(&self, record: &[u8], boot: Duration) -> Option<TraceEvent> {
        let record = Record(record.try_into().ok()?);
        let kind = Kind::ALL.into_iter().find(|&it| it as u64 == record.wide(Number::Kind))?;
        let (qp_number, event) = (record.number(Number::QpNumber), record.number(Number::Event));
        let error = record.number(Number::Result).wrapping_neg();
        let detail = match kind {
            Kind::QpModified => Detail::QpModified(modification(record, error)),
            Kind::QpDestroyed => Detail::QpDestroyed(TraceQpDestroyed { qp_number }),
            Kind::QpEvent if matches!(event, 1..=3 | 7) => {
                Detail::QpError(TraceQpError { qp_number, event })
            }
            Kind::RegistrationFailed => {
                let size_bytes = record.wide(Number::ThirdArgument);
                Detail::RegistrationFailed(TraceRegistrationFailed { size_bytes, error })
            }
            Kind::CmEvent if event < 16 && record.was_read(Number::Event) => {
                self.step(record, TraceCmKind::try_from(event as i32 + 1).ok()?)
            }
            Kind::CmConnect => self.step(record, TraceCmKind::ConnectCalled),
            Kind::CmAccept => self.step(record, TraceCmKind::AcceptCalled),
            Kind::CmReject => self.step(record, TraceCmKind::RejectCalled),
            Kind::CmDisconnect => self.step(record, TraceCmKind::DisconnectCalled),
            Kind::QpEvent | Kind::CmEvent => return None,
        };
        let time = boot.checked_add(Duration::from_nanos(record.wide(Number::Time)))?;
        Some(TraceEvent {
            time: Some(Timestamp {
                seconds: time.as_secs().try_into().ok()?,
                nanos: time.subsec_nanos() as i32,
            }),
            process: self.process(record),
            device: record.text(Bytes::Device),
            detail: Some(detail),
        })
    }

    fn step(&self, record: Record<'_>, kind: TraceCmKind) -> Detail {
        Detail::CmStep(TraceCmStep {
            id: self.ids.hash_one(record.wide(Number::FirstArgument)),
            local_address: address(record.bytes(Bytes::LocalAddress)).unwrap_or_default(),
            peer_address: address(record.bytes(Bytes::PeerAddress)).unwrap_or_default(),
            qp_number: record.number(Number::QpNumber),
            port: record.number(Number::Port),
            kind: kind.into(),
            status: record.number(Number::CmStatus) as i32,
            kernel_owner: record.text(Bytes::KernelOwner),
        })
    }

    fn process(&self, record: Record<'_>) -> Option<TraceProcess> {
        let pid = record.number(Number::Pid);
        if pid == 0 {
            return None;
        }
        let parts = (0..CGROUP_DEPTH).rev().map(|level| record.text(Bytes::Cgroup(level)));
        let cgroup = parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/");
        // An object can outlive its process, whose main thread's memory then holds something else.
        let has_leader = record.number(Number::LeaderPid) == pid;
        let start = if has_leader { record.wide(Number::StartTime) } else { 0 };
        let is_exiting = record.number(Number::SignalFlags) & SIGNAL_GROUP_EXIT != 0;
        Some(TraceProcess {
            pid,
            tid: record.number(Number::Tid),
            name: if has_leader { record.text(Bytes::Name) } else { String::new() },
            uid: record.number(Number::Uid),
            start_ticks: start / NANOSECONDS_IN_A_TICK,
            cgroup: format!("/{cgroup}"),
            memlock_limit_bytes: (record.was_read(Number::MemlockLimit))
                .then(|| record.wide(Number::MemlockLimit)),
            pinned_bytes: record.wide(Number::PinnedPages).saturating_mul(self.page_size),
            memlock_exempt: record.wide(Number::Capabilities) >> CAP_IPC_LOCK & 1 == 1
                && record.number(Number::UserNamespaceLevel) == 0,
            exit_status: (is_exiting && record.was_read(Number::ExitStatus))
                .then(|| record.number(Number::ExitStatus)),
        })
    }
}

fn modification(record: Record<'_>, error: u32) -> TraceQpModified {
    let mask = record.number(Number::ThirdArgument);
    let given = |bit: u32, field| {
        (mask >> bit & 1 == 1 && record.was_read(field)).then(|| record.number(field))
    };
    let path_type = given(PATH, Number::PathType);
    TraceQpModified {
        qp_number: record.number(Number::QpNumber),
        qp_type: record.number(Number::QpType),
        port: record.number(Number::Port),
        error,
        state: given(STATE, Number::State),
        peer_qp_number: given(PEER_QP_NUMBER, Number::PeerQpNumber),
        // Any other type means that the layout is not the one that was assumed.
        path: (path_type.filter(|it| (INFINIBAND_PATH..=OPA_PATH).contains(it)))
            .map(|path_type| path(record, path_type, error)),
        mtu: given(MTU, Number::Mtu).filter(|code| (1..=5).contains(code)).map(|code| 128 << code),
        timeout: given(TIMEOUT, Number::Timeout),
        retry_count: given(RETRY_COUNT, Number::RetryCount),
        rnr_retry_count: given(RNR_RETRY_COUNT, Number::RnrRetryCount),
        sq_psn: given(SQ_PSN, Number::SqPsn),
        rq_psn: given(RQ_PSN, Number::RqPsn),
    }
}

fn path(record: Record<'_>, path_type: u32, error: u32) -> TracePath {
    let mut path = TracePath {
        // RoCE keeps a hardware address in the same place.
        peer_lid: if path_type == INFINIBAND_PATH { record.number(Number::PeerLid) } else { 0 },
        service_level: record.number(Number::ServiceLevel),
        ..TracePath::default()
    };
    if record.number(Number::PathFlags) & HAS_GIDS != 0 {
        let gid = |field| ipv6(record.bytes(field)).filter(|it| !it.is_unspecified());
        let text = |gid: Option<Ipv6Addr>| gid.map(|it| it.to_string()).unwrap_or_default();
        path.peer_gid = text(gid(Bytes::PeerGid));
        // After an error, the queue pair still has the GID of its previous path.
        path.local_gid = text(gid(Bytes::LocalGid).filter(|_| error == 0));
        path.gid_index = Some(record.number(Number::GidIndex));
        path.traffic_class = record.number(Number::TrafficClass);
    }
    path
}

fn ipv6(bytes: &[u8]) -> Option<Ipv6Addr> {
    Some((*bytes.first_chunk::<16>()?).into())
}

/// Reads a `sockaddr_in`, a `sockaddr_in6` or a `sockaddr_ib`, whose port is the end of its service id.
fn address(bytes: &[u8]) -> Option<String> {
    let (ip, port) = match u16::from_le_bytes(*bytes.first_chunk()?).into() {
        libc::AF_INET => ((*bytes.get(4..)?.first_chunk::<4>()?).into(), 2),
        libc::AF_INET6 => (ipv6(bytes.get(8..)?)?.into(), 2),
        AF_IB => (ipv6(bytes.get(8..)?)?.into(), 30),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes(*bytes.get(port..)?.first_chunk()?)).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::RECORD_LEN;

    fn decode(kind: Kind, numbers: &[(Number, u64)], bytes: &[(Bytes, &[u8])]) -> TraceEvent {
        let mut record = [0; RECORD_LEN];
        for (field, value) in numbers.iter().chain(&[(Number::Kind, kind as u64)]) {
            record[field.range()].copy_from_slice(&value.to_le_bytes());
        }
        for (field, value) in bytes {
            record[field.range()][..value.len()].copy_from_slice(value);
        }
        Decoder::new(4096).decode(&record, Duration::ZERO).unwrap()
    }

    #[test]
    fn an_infiniband_path_has_a_lid_and_only_the_fields_that_were_given_and_read() {
        let numbers = [
            (Number::ThirdArgument, 1 << PATH | 1 << MTU | 1 << TIMEOUT),
            (Number::Unread, 1 << Number::Timeout as u32),
            (Number::PathType, 1),
            (Number::PeerLid, 12),
            (Number::Mtu, 5),
            (Number::RetryCount, 7),
        ];
        let event = decode(Kind::QpModified, &numbers, &[(Bytes::PeerGid, &[1; 16])]);
        let path = Some(TracePath { peer_lid: 12, ..TracePath::default() });
        let expected = TraceQpModified { path, mtu: Some(4096), ..TraceQpModified::default() };
        assert_eq!((event.detail, event.process), (Some(Detail::QpModified(expected)), None));
    }

    #[test]
    fn a_capability_in_a_user_namespace_does_not_lift_the_locked_memory_limit() {
        let exempt = [0, 1].map(|level| {
            let numbers =
                [(Number::Pid, 7), (Number::Capabilities, !0), (Number::UserNamespaceLevel, level)];
            decode(Kind::RegistrationFailed, &numbers, &[]).process.unwrap().memlock_exempt
        });
        assert_eq!(exempt, [true, false]);
    }

    #[test]
    fn an_id_does_not_give_away_its_address_in_the_kernel() {
        let pointer = 0xffff_8880_0123_4000;
        let ids = [(); 2].map(|()| {
            match decode(Kind::CmConnect, &[(Number::FirstArgument, pointer)], &[]).detail {
                Some(Detail::CmStep(step)) => step.id,
                other => panic!("{other:?}"),
            }
        });
        assert!(ids[0] != ids[1] && !ids.contains(&pointer));
    }

    #[test]
    fn each_family_of_address_has_its_port() {
        let mut bytes = [0; 48];
        (bytes[3], bytes[4], bytes[8], bytes[31]) = (80, 10, 0xfd, 81);
        let read = [2, 10, 27, 0].map(|family| {
            bytes[0] = family;
            address(&bytes).unwrap_or_default()
        });
        assert_eq!(read, ["10.0.0.0:80", "[fd00::]:80", "[fd00::]:81", ""]);
    }
}
