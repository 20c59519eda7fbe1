//! What a probe copies out of the kernel. Every record has room for every field.

use std::ops::Range;

/// Limit (The tracer): Parts of a cgroup's path, of up to 127 bytes each.
/// Past it: Only the last parts are kept.
pub const CGROUP_DEPTH: u8 = 8;
const NUMBERS: usize = Number::CmStatus as usize + 1;
pub const RECORD_LEN: usize = Bytes::Cgroup(CGROUP_DEPTH).range().start;

/// What a record reports.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    QpModified = 1,
    QpDestroyed,
    QpEvent,
    RegistrationFailed,
    CmEvent,
    CmConnect,
    CmAccept,
    CmReject,
    CmDisconnect,
}

impl Kind {
    pub const ALL: [Self; 9] = [
        Self::QpModified,
        Self::QpDestroyed,
        Self::QpEvent,
        Self::RegistrationFailed,
        Self::CmEvent,
        Self::CmConnect,
        Self::CmAccept,
        Self::CmReject,
        Self::CmDisconnect,
    ];
}

/// A field of up to 8 bytes, little-endian.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Kind,
    /// A bit for each number that this kernel's layout hides.
    Unread,
    /// Nanoseconds of `CLOCK_MONOTONIC`.
    Time,
    Result,
    FirstArgument,
    ThirdArgument,
    Pid,
    Tid,
    LeaderPid,
    Uid,
    StartTime,
    MemlockLimit,
    PinnedPages,
    Capabilities,
    UserNamespaceLevel,
    SignalFlags,
    ExitStatus,
    Port,
    QpNumber,
    QpType,
    State,
    Mtu,
    RqPsn,
    SqPsn,
    PeerQpNumber,
    Timeout,
    RetryCount,
    RnrRetryCount,
    PathType,
    PathFlags,
    PeerLid,
    GidIndex,
    TrafficClass,
    ServiceLevel,
    Event,
    CmStatus,
}

impl Number {
    pub const fn range(self) -> Range<usize> {
        8 * self as usize..8 * (self as usize + 1)
    }
}

/// A longer field.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bytes {
    PeerGid,
    LocalGid,
    LocalAddress,
    PeerAddress,
    Name,
    Device,
    KernelOwner,
    /// A part of the path, counted from its end.
    Cgroup(u8),
}

impl Bytes {
    pub const fn range(self) -> Range<usize> {
        let (start, length) = match self {
            Self::PeerGid => (0, 16),
            Self::LocalGid => (16, 16),
            Self::LocalAddress => (32, 48),
            Self::PeerAddress => (80, 48),
            Self::Name => (128, 16),
            Self::Device => (144, 64),
            Self::KernelOwner => (208, 32),
            Self::Cgroup(level) => (240 + 128 * level as usize, 128),
        };
        8 * NUMBERS + start..8 * NUMBERS + start + length
    }

    /// Whether it ends at a zero byte.
    pub(crate) fn is_text(self) -> bool {
        matches!(self, Self::Name | Self::Device | Self::KernelOwner | Self::Cgroup(_))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Record<'a>(pub(crate) &'a [u8; RECORD_LEN]);

impl<'a> Record<'a> {
    /// 0 if it was not read.
    pub(crate) fn wide(self, field: Number) -> u64 {
        self.0[field.range()].try_into().map_or(0, u64::from_le_bytes)
    }

    pub(crate) fn number(self, field: Number) -> u32 {
        self.wide(field) as u32
    }

    pub(crate) fn was_read(self, field: Number) -> bool {
        self.wide(Number::Unread) >> field as u32 & 1 == 0
    }

    pub(crate) fn bytes(self, field: Bytes) -> &'a [u8] {
        &self.0[field.range()]
    }

    pub(crate) fn text(self, field: Bytes) -> String {
        let text = self.bytes(field).split(|&byte| byte == 0).next().unwrap_or_default();
        String::from_utf8_lossy(text).into_owned()
    }
}
