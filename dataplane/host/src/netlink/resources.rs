//! Asks RDMA netlink for the objects that programs have made, as `rdma resource show` does.
//!
//! On mlx5 each queue pair and each set of counters is a command to firmware. The rest is read from
//! the kernel's memory.

mod parse;

use std::{collections::BTreeMap, io};

use nix::{errno::Errno, sys::socket::SockProtocol::NetlinkRDMA};

pub use self::parse::{CmId, Context, CounterSet, Counts, Domain, Owner, QueuePair, Region};
use super::{Attributes, attribute, rdma};

const CMD_RES_GET: u16 = 9;
const CMD_RES_QP_GET: u16 = 10;
const CMD_RES_CM_ID_GET: u16 = 11;
const CMD_RES_MR_GET: u16 = 13;
const CMD_RES_PD_GET: u16 = 14;
const CMD_STAT_GET: u16 = 17;
const CMD_RES_CTX_GET: u16 = 22;

const ATTR_STAT_RES: u16 = 75;

/// One of a kind of object.
pub trait Resource: Sized {
    /// Those in one message of a dump. One that cannot be read is left out.
    fn parse(message: Attributes) -> Vec<Self>;
}

/// How many objects each device has. The first call loads the kernel's RDMA module, if it is not loaded.
pub fn counts() -> io::Result<Vec<Counts>> {
    dump(CMD_RES_GET, &[])
}

/// A device, by the index that [`Counts`] gives.
#[derive(Clone, Copy, Debug)]
pub struct Device(pub u32);

impl Device {
    /// One failure ends the dump, so an error says nothing about any one queue pair.
    pub fn queue_pairs(self) -> io::Result<Vec<QueuePair>> {
        dump(CMD_RES_QP_GET, &self.request(&[]))
    }

    /// `None` if it has gone.
    pub fn queue_pair(self, port: u8, number: u32) -> io::Result<Option<QueuePair>> {
        let request = self.request(&[(parse::PORT_INDEX, port.into()), (parse::LQPN, number)]);
        match super::get(NetlinkRDMA, rdma::NLDEV | CMD_RES_QP_GET, &request) {
            Err(error) if error.raw_os_error() == Some(Errno::ENOENT as i32) => Ok(None),
            reply => Ok(Some(parse::queue_pair(Attributes(&reply?)).ok_or(Errno::EBADMSG)?)),
        }
    }

    pub fn cm_ids(self) -> io::Result<Vec<CmId>> {
        dump(CMD_RES_CM_ID_GET, &self.request(&[]))
    }

    /// Needs Linux 5.13.
    pub fn contexts(self) -> io::Result<Vec<Context>> {
        dump(CMD_RES_CTX_GET, &self.request(&[]))
    }

    pub fn domains(self) -> io::Result<Vec<Domain>> {
        dump(CMD_RES_PD_GET, &self.request(&[]))
    }

    pub fn regions(self) -> io::Result<Vec<Region>> {
        dump(CMD_RES_MR_GET, &self.request(&[]))
    }

    /// The driver's counters for the whole port.
    pub fn counters(self, port: u8) -> io::Result<BTreeMap<String, u64>> {
        let request = self.request(&[(parse::PORT_INDEX, port.into())]);
        let reply = super::get(NetlinkRDMA, rdma::NLDEV | CMD_STAT_GET, &request)?;
        Ok(parse::counters(Attributes(&reply)))
    }

    /// There are none unless someone has set the port's mode, as with `rdma statistic qp set`.
    pub fn counter_sets(self, port: u8) -> io::Result<Vec<CounterSet>> {
        let of_queue_pairs = (ATTR_STAT_RES, parse::QP.into());
        dump(CMD_STAT_GET, &self.request(&[(parse::PORT_INDEX, port.into()), of_queue_pairs]))
    }

    fn request(self, more: &[(u16, u32)]) -> Vec<u8> {
        let all = [(parse::DEV_INDEX, self.0)].into_iter().chain(more.iter().copied());
        all.flat_map(|(kind, value)| attribute(kind, value.to_ne_bytes())).collect()
    }
}

fn dump<T: Resource>(command: u16, request: &[u8]) -> io::Result<Vec<T>> {
    let mut all = Vec::new();
    rdma::dump(command, request, |message| all.extend(T::parse(message)))?;
    Ok(all)
}
