use std::{
    fmt, io,
    net::{IpAddr, SocketAddr, SocketAddrV6},
    str::FromStr,
};

use nix::{
    errno::Errno,
    net::if_::{if_indextoname, if_nametoindex},
};

/// The kernel's `IFNAMSIZ`, less the terminator.
pub(crate) const MAX_INTERFACE_NAME: usize = 15;

/// An IP address and a port: `192.0.2.1:7000`, `[fd00::1]:7000` or `[fe80::1%ib0]:7000`.
///
/// A link-local address keeps its interface's name, because the index changes when the interface is
/// made again.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    ip: IpAddr,
    port: u16,
    interface: Option<String>,
}

/// Why text is not an [`Address`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidAddress {
    /// It has some other form.
    #[error("an address is written HOST:PORT, such as 192.0.2.1:7000 or [fd00::1]:7000")]
    Malformed,
    /// The port is missing or out of range.
    #[error("it needs a port from 0 to 65535 after a colon")]
    Port,
    /// A link-local address names no interface.
    #[error("a link-local address needs its interface as a scope, such as [fe80::1%ib0]:7000")]
    MissingScope,
    /// Any other address names one.
    #[error("only a link-local IPv6 address takes a scope")]
    NeedlessScope,
    /// It is a multicast or broadcast address.
    #[error("it must be the address of one host, not of a group")]
    NotUnicast,
}

impl Address {
    /// The IP address.
    pub fn ip(&self) -> IpAddr {
        self.ip
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The same address with another port.
    #[must_use]
    pub fn with_port(&self, port: u16) -> Self {
        Self { port, ..self.clone() }
    }

    /// Applies the checks of parsing, which an address converted from a `SocketAddr` has not
    /// passed.
    pub(crate) fn validate(&self) -> Result<(), InvalidAddress> {
        self.to_string().parse::<Self>().map(drop)
    }

    /// The socket address, with the interface's current index. Only `NotFound` means that the
    /// interface has gone.
    pub(crate) fn resolve(&self) -> io::Result<SocketAddr> {
        match (self.ip, self.interface.as_deref()) {
            (IpAddr::V6(ip), Some(name)) => {
                let index = match if_nametoindex(name) {
                    Err(Errno::ENODEV) => name.parse().map_err(|_| {
                        let why = format!("this node has no interface named {name}");
                        io::Error::new(io::ErrorKind::NotFound, why)
                    })?,
                    index => index?,
                };
                Ok(SocketAddrV6::new(ip, self.port, 0, index).into())
            }
            (ip, _) => Ok(SocketAddr::new(ip, self.port)),
        }
    }
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let interface = match address {
            SocketAddr::V6(v6) if is_link_local(address.ip()) && v6.scope_id() != 0 => {
                let name =
                    if_indextoname(v6.scope_id()).ok().and_then(|name| name.into_string().ok());
                Some(
                    name.filter(|name| !name.is_empty())
                        .unwrap_or_else(|| v6.scope_id().to_string()),
                )
            }
            _ => None,
        };
        Self { ip: address.ip().to_canonical(), port: address.port(), interface }
    }
}

impl FromStr for Address {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let (ip, interface, port) = match text.strip_prefix('[') {
            Some(rest) => {
                let (host, port) = rest.split_once(']').ok_or(InvalidAddress::Malformed)?;
                let (ip, interface) =
                    host.split_once('%').map_or((host, None), |(ip, name)| (ip, Some(name)));
                (ip.parse().map(IpAddr::V6), interface, port.strip_prefix(':'))
            }
            None => {
                let (ip, port) =
                    text.split_once(':').map_or((text, None), |(ip, port)| (ip, Some(port)));
                (ip.parse().map(IpAddr::V4), None, port)
            }
        };
        let ip = ip.map_err(|_| InvalidAddress::Malformed)?.to_canonical();
        let port = port.and_then(|port| port.parse().ok()).ok_or(InvalidAddress::Port)?;
        match interface {
            _ if ip.is_multicast() || ip == IpAddr::from([255; 4]) => {
                Err(InvalidAddress::NotUnicast)
            }
            None | Some("") if is_link_local(ip) => Err(InvalidAddress::MissingScope),
            Some(_) if !is_link_local(ip) => Err(InvalidAddress::NeedlessScope),
            Some(name)
                if name.len() > MAX_INTERFACE_NAME
                    || !name.bytes().all(|byte| byte.is_ascii_graphic()) =>
            {
                Err(InvalidAddress::Malformed)
            }
            _ => Ok(Self { ip, port, interface: interface.map(str::to_owned) }),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.interface {
            Some(name) => write!(f, "[{}%{name}]:{}", self.ip, self.port),
            None => SocketAddr::new(self.ip, self.port).fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_it_prints() {
        for text in
            ["192.0.2.1:7000", "0.0.0.0:0", "[::]:1", "[fd00::1]:65535", "[fe80::1%ib0.8001]:7"]
        {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        assert_eq!(" [::ffff:192.0.2.1]:7 ".parse::<Address>().unwrap().to_string(), "192.0.2.1:7");
    }

    #[test]
    fn each_mistake_has_its_own_error() {
        use InvalidAddress::*;
        for (text, error) in [
            ("", Malformed),
            ("fd00::1:7000", Malformed),
            ("[fd00::1:7000", Malformed),
            ("[fe80::1%a\nb]:7", Malformed),
            ("192.0.2.1", Port),
            ("192.0.2.1:65536", Port),
            ("[::1]7", Port),
            ("[fe80::1]:7", MissingScope),
            ("[fd00::1%lo]:7", NeedlessScope),
            ("224.0.0.1:7", NotUnicast),
        ] {
            assert_eq!(text.parse::<Address>(), Err(error), "{text}");
        }
    }

    #[test]
    fn a_scope_survives_the_kernels_form() {
        let address: Address = "[fe80::1%lo]:7".parse().unwrap();
        assert_eq!(Address::from(address.resolve().unwrap()), address);
        let missing: Address = "[fe80::1%nowhere0]:7".parse().unwrap();
        assert_eq!(
            missing.resolve().unwrap_err().to_string(),
            "this node has no interface named nowhere0"
        );
    }
}
