//! `backup`.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use tempfile::NamedTempFile;
use weft_client::{Daemon, rpc::with_deadline};
use weft_proto::v1;

use super::Dialling;
use crate::{
    error::{Error, Result},
    output::{self, Output},
    render,
};

/// weftd copies the whole database before it answers.
///
/// Limit (weftctl): Extra time that weftctl waits for `backup`.
/// Past it: The command fails.
const COPY_TIMEOUT: Duration = Duration::from_secs(600);

/// Save a copy of the daemon's database, while it runs
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl backup weft-backup.db
  weftctl -s gpu002 backup - | gzip > gpu002.db.gz

To restore it, stop weftd, move weft.db* out of its state folder, and put the copy there as weft.db.")]
pub(super) struct Backup {
    /// A file on this machine that does not exist yet, or - for standard output
    file: PathBuf,
}

impl Backup {
    pub(super) async fn run(&self, daemon: Dialling<'_>, output: Output) -> Result<()> {
        if self.file.as_os_str() == "-" {
            if output == Output::Json || io::stdout().is_terminal() {
                let problem = "a database is neither JSON nor fit for a terminal; name a file";
                return Err(Error::Usage(problem.into()));
            }
            return download(&daemon.await?, |chunk| output::print(chunk)).await.map(drop);
        }
        let name = self.file.display().to_string();
        let unsaved = |source| Error::Unsaved { name: name.clone(), source };
        let mut temp_file = self.temp_file().map_err(unsaved)?;
        let write = |chunk: &[u8]| temp_file.as_file_mut().write_all(chunk).map_err(unsaved);
        let length = download(&daemon.await?, write).await?;
        self.persist(temp_file).map_err(unsaved)?;
        let summary = v1::BackUpDatabaseResponse { length, ..Default::default() };
        output.show(&summary, |summary| render::node::backup(summary, &name))
    }

    /// A file that only its owner can read. It gets the final name only once the copy is complete.
    fn temp_file(&self) -> io::Result<NamedTempFile> {
        if self.file.symlink_metadata().is_ok() {
            return Err(io::Error::other("it exists, and a backup replaces nothing"));
        }
        tempfile::Builder::new().prefix(".weft-backup-").tempfile_in(self.folder())
    }

    fn persist(&self, temp_file: NamedTempFile) -> io::Result<()> {
        temp_file.as_file().sync_all()?;
        temp_file.persist_noclobber(&self.file)?;
        File::open(self.folder())?.sync_all()
    }

    fn folder(&self) -> &Path {
        self.file.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."))
    }
}

/// Passes each chunk of the database to `write`, and returns the total length.
async fn download(daemon: &Daemon, mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<u64> {
    let request = v1::BackUpDatabaseRequest {};
    let mut items =
        with_deadline(COPY_TIMEOUT, daemon.node().back_up_database(request)).await?.into_inner();
    let (mut length, mut written) = (None, 0);
    while let Some(item) = with_deadline(Duration::ZERO, items.message()).await? {
        length = length.or(Some(item.length));
        written += item.data.len() as u64;
        write(&item.data)?;
    }
    length.filter(|&length| length == written).ok_or_else(|| {
        Error::Incomplete(format!("{written} bytes came, which is not the whole database"))
    })
}
