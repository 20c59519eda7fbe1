//! The state folder, and what an ibacm has left behind. A hung disk blocks these.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use nix::{
    sys::statfs::{self, FsType},
    unistd::{AccessFlags, access},
};
use weft_base::{
    findings::Report,
    store::{self, LEAST_ROOM},
};
use weft_host::sockets::is_listened_on;

use super::{Setup, findings::Kind};

const MIB: u64 = 1 << 20;
/// Enough for the default histories and a path cache.
const AMPLE_ROOM: u64 = 256 * MIB;

/// Where SQLite's log and its locks cannot be relied on.
const REMOTE_FILE_SYSTEMS: [(FsType, &str); 6] = [
    (statfs::NFS_SUPER_MAGIC, "NFS"),
    (statfs::SMB_SUPER_MAGIC, "SMB"),
    (FsType(0x00c3_6400), "CephFS"),
    (FsType(0x0bd0_0bd0), "Lustre"),
    (FsType(0x1983_0326), "BeeGFS"),
    (FsType(0x4750_4653), "GPFS"),
];

pub(super) fn check(setup: &Setup) -> Report {
    let mut report = Report::default();
    let folder = &setup.state_dir;
    if let Err(error) = check_state_folder(&mut report, folder) {
        report.find(
            Kind::StateUnusable,
            folder.display(),
            format!("weftd cannot write there: {error}"),
        );
    }
    let socket = setup.acm_socket.as_deref().unwrap_or("/run/ibacm-unix.sock".as_ref());
    // The second is usually a link to the first.
    let files = ["ibacm-tcp.port", "ibacm.port"].map(|name| socket.with_file_name(name));
    if let Some((file, port)) = files.iter().find_map(|file| Some((file, dead_port(file)?))) {
        let message = format!(
            "nothing listens on its port, {port}, and librdmacm tries only that, so jobs get no \
             paths from the ibacm socket"
        );
        report.find(Kind::StalePortFile, file.display(), message);
    }
    report
}

fn check_state_folder(report: &mut Report, folder: &Path) -> io::Result<()> {
    // weftd makes what is missing.
    let nearest = folder.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(folder);
    if !nearest.metadata()?.is_dir() {
        return Err(io::Error::other(format!("{} is not a folder", nearest.display())));
    }
    access(nearest, AccessFlags::W_OK | AccessFlags::X_OK)?;
    let database = folder.join(store::FILE_NAME);
    if database.exists() {
        access(&database, AccessFlags::R_OK | AccessFlags::W_OK)?;
    }

    let (free, subject) = (weft_host::process::free_bytes(nearest)?, folder.display());
    let room = format!("its disk has {} MiB free", free / MIB);
    match free {
        ..LEAST_ROOM => report.find(Kind::StateFull, &subject, room),
        LEAST_ROOM..AMPLE_ROOM => report.find(Kind::StateLowSpace, &subject, room),
        _ => report.pass(&subject, format!("writable, and {room}")),
    }
    let system = statfs::statfs(nearest)?.filesystem_type();
    if let Some((_, name)) = REMOTE_FILE_SYSTEMS.iter().find(|(magic, _)| *magic == system) {
        report.find(
            Kind::StateRemote,
            subject,
            format!("it is on {name}, where SQLite is not safe"),
        );
    } else if system == statfs::TMPFS_MAGIC {
        let message = "it is in memory, so a reboot loses the listeners, peers and history";
        report.find(Kind::StateVolatile, subject, message);
    }
    Ok(())
}

/// The port in `file`, if nothing listens on it.
fn dead_port(file: &Path) -> Option<u16> {
    let mut text = String::new();
    fs::metadata(file).ok().filter(fs::Metadata::is_file)?;
    File::open(file).ok()?.take(64).read_to_string(&mut text).ok()?;
    text.trim().parse().ok().filter(|&port| port != 0 && !is_listened_on(port))
}
