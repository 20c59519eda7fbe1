//! A peer's desired state, from the API, the file's `[peers]` or the store.

use weft::PortName;
use weft_base::{
    error::{ApiError, invalid},
    settings::{Declaration, Input, Table, nearest, parse, unknown_key},
};
use weft_proto::v1;

use crate::dataplane::{address::HostAddress, fields::text};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PeerSpec {
    pub(super) name: String,
    pub(super) address: HostAddress,
    /// This node's RDMA port to try first.
    pub(super) port: Option<PortName>,
}

impl PeerSpec {
    pub(super) fn from_proto(peer: &v1::Peer) -> Result<Self, ApiError> {
        let port = Some(peer.port.trim()).filter(|port| !port.is_empty());
        Ok(Self {
            name: peer.name.clone(),
            address: HostAddress::from_field("peer.address", &peer.address)?,
            port: port.map(str::parse).transpose().map_err(|error| invalid("peer.port", error))?,
        })
    }

    pub(crate) fn to_proto(&self) -> v1::Peer {
        v1::Peer {
            name: self.name.clone(),
            address: self.address.to_string(),
            port: text(self.port.as_ref()),
            ..Default::default()
        }
    }
}

impl Declaration for PeerSpec {
    /// `messaging.max_peers` is the limit.
    const TABLE: Table = Table { name: "peers", max_items: usize::MAX, needs: None };
    type Draft = (Option<HostAddress>, Option<PortName>);

    fn split(rest: &str) -> Result<(&str, &str), String> {
        match rest.rsplit_once('.') {
            Some(split @ (_, "address" | "port")) => Ok(split),
            Some((_, key)) if nearest(key, ["address"]).is_some() => {
                Err(unknown_key(key, &["address", "port"]))
            }
            _ => Ok((rest, "address")),
        }
    }

    fn set(
        (address, port): &mut Self::Draft,
        name: &str,
        key: &str,
        input: &Input,
    ) -> Result<(), String> {
        if parse::name(&name.into())? != name {
            return Err("a name cannot have spaces".into());
        }
        if key == "port" {
            *port = Some(parse::port(input.text()?)?);
            return Ok(());
        }
        let address = address.insert(HostAddress::from_setting(input)?);
        match address.port() == 0
            || matches!(address, HostAddress::Ip(it) if it.ip().is_unspecified())
        {
            true => Err(input.expected("one host, and a port other than 0")),
            false => Ok(()),
        }
    }

    fn complete((address, port): Self::Draft, name: &str) -> Result<Self, String> {
        Ok(Self { name: name.into(), address: address.ok_or("it needs an address")?, port })
    }
}
