//! What must hold for any input to each parser, and to the state machine behind it.

mod frames;
#[path = "../../../../services/client/src/host.rs"]
mod host;
mod ibacm_files;
mod ibacm_messages;
mod mads;
mod messaging;
mod private_data;
mod resources;
mod script;
mod text;
mod tracer;

use std::sync::LazyLock;

use weft_protocol::{endpoint::Credentials, key::Keyring};

use super::{Address, hostlist, spelling};

pub struct Target {
    /// Panics if a property does not hold.
    pub check: fn(&[u8]),
    /// Good inputs, to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const PRIVATE_DATA: Target = Target { check: private_data::check, seeds: private_data::seeds };
pub const FRAMES: Target = Target { check: frames::check, seeds: frames::seeds::all };
pub const DATAGRAMS: Target =
    Target { check: messaging::check, seeds: messaging::seeds::datagrams };
pub const STREAMS: Target = Target { check: messaging::check, seeds: messaging::seeds::streams };
pub const MADS: Target = Target { check: mads::check, seeds: mads::seeds };
pub const IBACM_MESSAGES: Target =
    Target { check: ibacm_messages::check, seeds: ibacm_messages::seeds };
pub const IBACM_FILES: Target = Target { check: ibacm_files::check, seeds: ibacm_files::seeds };
pub const RESOURCES: Target = Target { check: resources::check, seeds: resources::seeds };
pub const TEXT: Target = Target { check: text::check, seeds: text::seeds };
pub const TRACE_RECORDS: Target = Target { check: tracer::check_record, seeds: tracer::records };
pub const BTF: Target = Target { check: tracer::check_btf, seeds: tracer::btf_files };

const KEY_FILE: &str = "1 0123456789abcdef0123456789abcdef\n";
static KEYS: LazyLock<Keyring> = LazyLock::new(|| KEY_FILE.parse().unwrap());

fn credentials() -> Credentials {
    Credentials { keys: KEYS.clone(), nonce: [7; 16], allow_keyless: false }
}
