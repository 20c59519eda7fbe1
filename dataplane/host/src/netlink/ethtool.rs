//! An interface's standard statistics, as `ethtool -I` and `ethtool -S --groups eth-phy` show them.
//! The numbers are those of `<linux/ethtool_netlink.h>`.
//!
//! A driver's own list, which plain `ethtool -S` shows, has only an ioctl.

use std::io;

use netlink_packet_core::NLA_F_NESTED;
use nix::{errno::Errno, libc, sys::socket::SockProtocol::NetlinkGeneric};

use super::{Attributes, attribute};

const MSG_LINKSTATE_GET: u8 = 6;
const MSG_PAUSE_GET: u8 = 21;
const MSG_FEC_GET: u8 = 29;
const MSG_STATS_GET: u8 = 32;

const HEADER_DEV_INDEX: u16 = 1;
const HEADER_DEV_NAME: u16 = 2;
const HEADER_FLAGS: u16 = 3;
const FLAG_STATS: u32 = 1 << 2;

/// In the link state, pause and FEC messages.
const HEADER: u16 = 1;
const LINKSTATE_EXT_DOWN_CNT: u16 = 7;
/// In the pause and FEC messages.
const STATS: u16 = 5;
const PAUSE_STAT_TX_FRAMES: u16 = 2;
const PAUSE_STAT_RX_FRAMES: u16 = 3;
const FEC_STAT_CORRECTED: u16 = 2;
const FEC_STAT_UNCORR: u16 = 3;
const FEC_STAT_CORR_BITS: u16 = 4;

const STATS_HEADER: u16 = 2;
const STATS_GROUPS: u16 = 3;
const STATS_GRP: u16 = 4;
const STATS_GRP_STAT: u16 = 4;
const STATS_ETH_PHY: u32 = 0;
const STATS_ETH_PHY_SYM_ERR: u16 = 0;

const BITSET_NOMASK: u16 = 1;
const BITSET_SIZE: u16 = 2;
const BITSET_VALUE: u16 = 4;

/// The statistics that one request gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Group {
    Link,
    Pause,
    Fec,
    Phy,
}

impl Group {
    pub(crate) const ALL: [Self; 4] = [Self::Link, Self::Pause, Self::Fec, Self::Phy];

    /// Leaves out what the driver does not count. Fails unless `index` and `name` are the same
    /// interface, which they need not be if sysfs is that of another network namespace.
    pub(crate) fn read(self, index: u32, name: &str) -> io::Result<Vec<(&'static str, u64)>> {
        let interface = [
            attribute(HEADER_DEV_INDEX, index.to_ne_bytes()),
            attribute(HEADER_DEV_NAME, format!("{name}\0")),
        ];
        let with_stats = [interface.concat(), attribute(HEADER_FLAGS, FLAG_STATS.to_ne_bytes())];
        let with_stats = attribute(HEADER | NLA_F_NESTED, with_stats.concat());
        let (command, request) = match self {
            Self::Link => (MSG_LINKSTATE_GET, with_stats),
            Self::Pause => (MSG_PAUSE_GET, with_stats),
            Self::Fec => (MSG_FEC_GET, with_stats),
            Self::Phy => {
                let groups = [
                    attribute(BITSET_NOMASK, []),
                    attribute(BITSET_SIZE, (STATS_ETH_PHY + 1).to_ne_bytes()),
                    attribute(BITSET_VALUE, (1_u32 << STATS_ETH_PHY).to_ne_bytes()),
                ];
                let header = attribute(STATS_HEADER | NLA_F_NESTED, interface.concat());
                let groups = attribute(STATS_GROUPS | NLA_F_NESTED, groups.concat());
                (MSG_STATS_GET, [header, groups].concat())
            }
        };
        let is_unsupported = |error: &io::Error| match error.raw_os_error() {
            // Older kernels refuse the flag that asks for this group.
            Some(libc::EINVAL) => self == Self::Link,
            number => number == Some(libc::EOPNOTSUPP),
        };
        match call(family()?, command, &request) {
            Err(error) if is_unsupported(&error) => Ok(Vec::new()),
            reply => Ok(self.parse(Attributes(&reply?))),
        }
    }

    fn parse(self, reply: Attributes) -> Vec<(&'static str, u64)> {
        let stats = reply.nested(STATS);
        let values = match self {
            // Unlike `carrier_down_count`, it leaves out the driver's own restarts of its queues.
            Self::Link => {
                vec![("link_down_events", reply.u32(LINKSTATE_EXT_DOWN_CNT).map(u64::from))]
            }
            Self::Pause => vec![
                ("tx_pause_frames", stats.u64(PAUSE_STAT_TX_FRAMES)),
                ("rx_pause_frames", stats.u64(PAUSE_STAT_RX_FRAMES)),
            ],
            // Each is an array: the total, and then each lane's.
            Self::Fec => vec![
                ("fec_corrected_blocks", stats.u64(FEC_STAT_CORRECTED)),
                ("fec_uncorrectable_blocks", stats.u64(FEC_STAT_UNCORR)),
                ("fec_corrected_bits", stats.u64(FEC_STAT_CORR_BITS)),
            ],
            Self::Phy => {
                let mut stats = reply.nested(STATS_GRP).each(STATS_GRP_STAT);
                vec![("symbol_errors", stats.find_map(|stat| stat.u64(STATS_ETH_PHY_SYM_ERR)))]
            }
        };
        values.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

/// The message type that generic netlink has given to ethtool.
fn family() -> io::Result<u16> {
    let name = attribute(libc::CTRL_ATTR_FAMILY_NAME as u16, *b"ethtool\0");
    let reply = call(libc::GENL_ID_CTRL as u16, libc::CTRL_CMD_GETFAMILY as u8, &name)?;
    Ok(Attributes(&reply).u16(libc::CTRL_ATTR_FAMILY_ID as u16).ok_or(Errno::ENOENT)?)
}

/// Gives the attributes of the reply.
fn call(family: u16, command: u8, attributes: &[u8]) -> io::Result<Vec<u8>> {
    const VERSION: u8 = 1;
    let header = [command, VERSION, 0, 0];
    let reply = super::get(NetlinkGeneric, family, &[&header, attributes].concat())?;
    Ok(reply.get(header.len()..).unwrap_or_default().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernel checks a request, and finds its interface, before it asks the driver.
    #[test]
    fn the_kernel_accepts_each_request_for_the_right_interface_alone() {
        for group in Group::ALL {
            assert_eq!(group.read(1, "lo").unwrap(), [], "{group:?}");
        }
        for group in [Group::Pause, Group::Fec, Group::Phy] {
            assert_eq!(group.read(1, "other").unwrap_err().raw_os_error(), Some(libc::ENODEV));
        }
    }

    /// No virtual interface counts these, so the replies are made up.
    #[test]
    fn replies_give_the_totals_that_the_driver_has() {
        let numbers = |kind, values: &[u64]| {
            attribute(kind, values.iter().flat_map(|it| it.to_ne_bytes()).collect::<Vec<_>>())
        };
        let nest = |kind: u16, parts: &[Vec<u8>]| attribute(kind | NLA_F_NESTED, parts.concat());
        let parse = |group: Group, reply: Vec<u8>| group.parse(Attributes(&reply));

        let link = [attribute(2, [1]), attribute(7, 3_u32.to_ne_bytes())].concat();
        assert_eq!(parse(Group::Link, link), [("link_down_events", 3)]);
        let pause = nest(5, &[numbers(2, &[20]), numbers(3, &[30])]);
        assert_eq!(parse(Group::Pause, pause), [("tx_pause_frames", 20), ("rx_pause_frames", 30)]);
        let fec = nest(5, &[numbers(2, &[9, 4, 5]), numbers(3, &[1]), numbers(4, &[])]);
        assert_eq!(
            parse(Group::Fec, fec),
            [("fec_corrected_blocks", 9), ("fec_uncorrectable_blocks", 1)]
        );
        let phy = nest(4, &[attribute(2, [0; 4]), nest(4, &[numbers(0, &[6])])]);
        assert_eq!(parse(Group::Phy, phy), [("symbol_errors", 6)]);
    }
}
