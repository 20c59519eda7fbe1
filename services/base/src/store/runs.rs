//! The latest run's number and how it ended, in a file beside the database.
//!
//! The file is rewritten in place, which needs no free space. So run numbers, and ids with them, stay
//! unique on a full disk and after a backup is restored.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
};

const FILE_NAME: &str = "weftd.run";

#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) number: u32,
    pub(super) ending: Ending,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    /// The run is still going, or could not record its end.
    Unknown,
    Stopped,
    /// The run found damage, so the next start checks the whole database first.
    Damaged,
}

impl Ending {
    /// The words have equal length, so that each overwrites the last.
    fn word(self) -> &'static str {
        match self {
            Self::Unknown => "running",
            Self::Stopped => "stopped",
            Self::Damaged => "damaged",
        }
    }
}

pub(super) fn last(folder: &Path) -> Option<Run> {
    let text = fs::read_to_string(folder.join(FILE_NAME)).ok()?;
    let (number, word) = text.lines().next()?.split_once(' ')?;
    let mut endings = [Ending::Unknown, Ending::Stopped, Ending::Damaged].into_iter();
    Some(Run { number: number.parse().ok()?, ending: endings.find(|it| it.word() == word)? })
}

/// A failure is only logged, since the database has the number too.
pub(super) async fn record(folder: &Path, Run { number, ending }: Run) {
    let path = folder.join(FILE_NAME);
    let write = tokio::task::spawn_blocking(move || {
        let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
        file.write_all(format!("{number:010} {}\n", ending.word()).as_bytes())?;
        file.sync_data()
    });
    if let Ok(Err(error)) = write.await {
        tracing::warn!("cannot write {FILE_NAME} in the state folder: {error}");
    }
}
