//! Asks the local port for its PortInfo, with a directed-route SMP of no hops (IBA 14.2.1.2 and
//! 14.2.5.6). It never leaves the adapter, so it needs neither a LID nor a subnet manager.

use super::{Location, PortState};
use crate::sa::{Lid, MAD_SIZE, mad::METHOD_GET};

/// The directed-route subnet management class.
pub const SMP_CLASS: u8 = 0x81;
pub const SMP_CLASS_VERSION: u8 = 1;
/// The LID for both ends of a fully directed route.
pub const PERMISSIVE_LID: Lid = Lid(0xffff);

const METHOD_GET_RESPONSE: u8 = 0x81;
const PORT_INFO: [u8; 2] = [0x00, 0x15];
/// The direction bit of the status field, which is set in a reply.
const DIRECTION_BIT: u16 = 0x8000;
const DATA: usize = 64;

/// The modifier stays 0, which means the port that the SMP arrives on.
pub(super) fn request(transaction: u32) -> [u8; MAD_SIZE] {
    let mut smp = [0; MAD_SIZE];
    smp[..4].copy_from_slice(&[1, SMP_CLASS, SMP_CLASS_VERSION, METHOD_GET]);
    smp[12..16].copy_from_slice(&transaction.to_be_bytes());
    smp[16..18].copy_from_slice(&PORT_INFO);
    // DrSLID and DrDLID.
    smp[32..36].fill(0xff);
    smp
}

/// Whether a MAD is for the [`Locator`](super::Locator), and not for the engine.
pub fn is_smp(mad: &[u8]) -> bool {
    mad.get(1) == Some(&SMP_CLASS)
}

/// Reads a successful reply to `request(transaction)`.
pub(super) fn parse_reply(transaction: u32, smp: &[u8]) -> Option<Location> {
    let (header, info) = smp.split_first_chunk::<DATA>()?;
    let info = info.first_chunk::<37>()?;
    let answers = is_smp(header)
        && header[3] == METHOD_GET_RESPONSE
        && u16::from_be_bytes([header[4], header[5]]) & !DIRECTION_BIT == 0
        && header[12..16] == transaction.to_be_bytes()
        && header[16..18] == PORT_INFO;
    answers.then(|| Location {
        state: match info[32] & 0x0f {
            2 | 3 => PortState::Initializing,
            4 => PortState::Active,
            _ => PortState::Down,
        },
        lid: Lid(u16::from_be_bytes([info[16], info[17]])),
        lmc: info[34] & 0x07,
        sm_lid: Lid(u16::from_be_bytes([info[18], info[19]])),
        sm_sl: info[36] & 0x0f,
    })
}
