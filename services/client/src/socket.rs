//! Where weftd serves gRPC, and clients look for it, by default.

use std::{env, path::PathBuf};

/// The socket of a daemon that runs as root or as a system service.
pub const SYSTEM_PATH: &str = "/run/weft/weftd.sock";

/// The socket of a daemon that the user `uid` starts without flags.
pub fn default_path(uid: u32) -> PathBuf {
    if uid == 0 {
        return SYSTEM_PATH.into();
    }
    match env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from) {
        Some(folder) if folder.is_absolute() => folder.join("weft/weftd.sock"),
        _ => format!("/tmp/weft-{uid}/weftd.sock").into(),
    }
}
