//! Regions and grants, between the API's form and the library's.

use weft::{Atomics, Grantee, RegionInfo, RegionOptions, Rights};
use weft_base::{
    error::{Result, invalid},
    time::timestamp,
};
use weft_proto::v1::{self, grant};

use super::TransferEvent;
use crate::dataplane::fields;

const CPU: &str = "cpu";

pub(super) fn options(region: &v1::Region) -> RegionOptions {
    let mut options = RegionOptions::new(&region.name, region.length as usize);
    options.atomics = match region.atomics.as_str() {
        "" => Atomics::Auto,
        CPU => Atomics::Cpu,
        device => Atomics::Device(device.into()),
    };
    options
}

pub(super) fn parse_grant(grant: v1::Grant) -> Result<(Grantee, Rights)> {
    let grantee = match grant.grantee {
        Some(grant::Grantee::Listener(name)) => Grantee::Listener(name),
        Some(grant::Grantee::ConnectionId(id)) => {
            Grantee::Connection(fields::id("grant.connection_id", &id)?)
        }
        None => return Err(invalid("grant", "must name a listener or a connection")),
    };
    let v1::Rights { read, write, atomic } = grant.rights.unwrap_or_default();
    Ok((grantee, Rights { read, write, atomic }))
}

pub(super) fn region(info: &RegionInfo) -> v1::Region {
    let grant = |(grantee, granted): &(Grantee, Rights)| v1::Grant {
        grantee: Some(match grantee {
            Grantee::Listener(name) => grant::Grantee::Listener(name.clone()),
            Grantee::Connection(id) => grant::Grantee::ConnectionId(id.to_string()),
        }),
        rights: Some(rights(*granted)),
        public: info.public.contains(grantee),
    };
    v1::Region {
        name: info.name.clone(),
        length: info.len as u64,
        atomics: match &info.atomics {
            Atomics::Device(device) => device.clone(),
            _ => CPU.into(),
        },
        grants: info.grants.iter().map(grant).collect(),
        create_time: Some(timestamp(info.created)),
    }
}

pub(super) fn rights(Rights { read, write, atomic }: Rights) -> v1::Rights {
    v1::Rights { read, write, atomic }
}

/// The kind and the message of a grant's event.
pub(super) fn tell_of_grant(
    grantee: &Grantee,
    rights: Rights,
    is_public: bool,
) -> (TransferEvent, String) {
    let whom = match grantee {
        Grantee::Listener(name) if is_public => {
            format!("every client of listener {name}, with or without a key")
        }
        Grantee::Listener(name) => format!("the clients of listener {name}"),
        Grantee::Connection(id) => format!("the peer of connection {id}"),
    };
    let all = [(rights.read, "read"), (rights.write, "write"), (rights.atomic, "atomic")];
    let given: Vec<_> = all.iter().filter(|(has, _)| *has).map(|(_, right)| *right).collect();
    match given.is_empty() {
        true => (TransferEvent::RegionRevoked, format!("revoked from {whom}")),
        false => (TransferEvent::RegionGranted, format!("granted to {whom}: {}", given.join(", "))),
    }
}
