//! Names and IP addresses, for which weftd has no source yet.

use weft::sa::{Gid, Port};

pub(super) struct Names;

impl Names {
    pub(super) async fn gid(&self, _: &Port, name: &str) -> Result<Gid, String> {
        Err(format!("no hosts file gives the GID of {name}"))
    }
}
