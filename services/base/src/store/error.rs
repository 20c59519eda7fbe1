//! Sorts the database's failures by what an operator can do about them.

use std::io;

use crate::error::{ApiError, CommonReason, failure, stopping};

/// SQLite's primary result codes, from <https://sqlite.org/rescode.html>.
const SQLITE_BUSY: u32 = 5;
const SQLITE_CORRUPT: u32 = 11;
const SQLITE_FULL: u32 = 13;
const SQLITE_NOTADB: u32 = 26;
/// The extended code for a write-ahead log index that cannot grow.
const SQLITE_IOERR_SHMSIZE: u32 = 4874;

/// Why a read or a write failed.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the disk of the state folder is full; make room and try again")]
    Full,
    #[error(
        "a backup needs {} MiB free on the disk of the state folder, which has {}; make room, or \
         stop weftd and copy the folder",
        .needed.div_ceil(1 << 20),
        .free >> 20
    )]
    NoRoomForBackup { needed: u64, free: u64 },
    #[error("another backup is under way; try again when it has ended")]
    BackupUnderWay,
    #[error(
        "the database is busy; check the state folder's disk, and that no other program writes there"
    )]
    Busy,
    #[error("the database is damaged; restore a backup, or move it away to start with nothing")]
    Damaged,
    #[error("weftd is stopping")]
    Closed,
    #[error("the change was interrupted, and may or may not have been made")]
    Interrupted,
    #[error("the database failed: {0}")]
    Other(sqlx::Error),
}

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        let code = error.as_database_error().and_then(|error| error.code()?.parse::<u32>().ok());
        // The upper bits of an extended code only refine the primary one.
        match (error, code.map(|code| code & 0xff)) {
            (sqlx::Error::PoolClosed, _) => Self::Closed,
            (sqlx::Error::PoolTimedOut, _) | (_, Some(SQLITE_BUSY)) => Self::Busy,
            (_, Some(SQLITE_FULL)) => Self::Full,
            _ if code == Some(SQLITE_IOERR_SHMSIZE) => Self::Full,
            (_, Some(SQLITE_CORRUPT | SQLITE_NOTADB)) => Self::Damaged,
            (error, _) => Self::Other(error),
        }
    }
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::Full,
            _ => Self::Other(error.into()),
        }
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        let reason = match error {
            StoreError::Closed => return stopping(),
            StoreError::Full | StoreError::NoRoomForBackup { .. } => CommonReason::DiskFull,
            StoreError::BackupUnderWay => CommonReason::BackupUnderWay,
            StoreError::Busy => CommonReason::DatabaseBusy,
            StoreError::Damaged => CommonReason::DatabaseDamaged,
            StoreError::Interrupted | StoreError::Other(_) => {
                return failure(CommonReason::DatabaseFailed, error, &[]).or_out_of_descriptors();
            }
        };
        failure(reason, error, &[])
    }
}
