//! Lets other users reach a unix socket while any of them has a permission.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use nix::unistd::geteuid;
use tokio::task::spawn_blocking;

use crate::{
    access::{AccessEvent, Settings},
    events::Events,
    settings::Live,
};

/// A socket's file, which this daemon made.
#[derive(Clone)]
pub(super) struct SocketFile {
    pub(super) path: PathBuf,
    pub(super) inode: u64,
}

impl SocketFile {
    /// Sets the mode now, and again when the first local grant is added or the last is removed.
    pub(super) async fn follow(self, mut live: Live<Settings>, events: Events) {
        let mut is_open = live.latest().grants_to_local_users();
        if is_open {
            self.apply(is_open, &events).await;
        }
        tokio::spawn(async move {
            loop {
                live.wait_for(|it| it.grants_to_local_users() != is_open).await;
                is_open = !is_open;
                self.apply(is_open, &events).await;
            }
        });
    }

    async fn apply(&self, is_open: bool, events: &Events) {
        let file = self.clone();
        let change = move || if is_open { file.open() } else { file.set_mode(0o600) };
        if let Ok(Err(error)) = spawn_blocking(change).await {
            let message = format!("{} does not follow the grants: {error}", self.path.display());
            events.record(AccessEvent::SocketMode, "", message);
        }
    }

    fn set_mode(&self, mode: u32) -> io::Result<()> {
        if fs::symlink_metadata(&self.path)?.ino() != self.inode {
            return Err(io::Error::other("another file has taken its place"));
        }
        fs::set_permissions(&self.path, Permissions::from_mode(mode))
    }

    fn open(&self) -> io::Result<()> {
        self.set_mode(0o666)?;
        let mut folders = self.path.ancestors().skip(1).peekable();
        if let Some(folder) = folders.peek()
            && is_only_for_sockets(folder)?
        {
            fs::set_permissions(folder, Permissions::from_mode(0o711))?;
        }
        // A folder that its group can enter is assumed to be intentional.
        match folders.find(|it| it.metadata().is_ok_and(|it| it.mode() & 0o011 == 0)) {
            Some(shut) => Err(io::Error::other(format!(
                "other users cannot enter {}; change its mode, or move the socket",
                shut.display()
            ))),
            None => Ok(()),
        }
    }
}

/// Whether `folder` is private, as weftd makes them, and holds only sockets.
fn is_only_for_sockets(folder: &Path) -> io::Result<bool> {
    let found = fs::symlink_metadata(folder)?;
    let is_socket = |entry: io::Result<fs::DirEntry>| {
        entry.and_then(|entry| entry.file_type()).is_ok_and(|kind| kind.is_socket())
    };
    Ok(found.uid() == geteuid().as_raw()
        && found.mode() & 0o7777 == 0o700
        && fs::read_dir(folder)?.all(is_socket))
}
