//! The addresses that the daemon serves on.

use std::{
    fmt::{self, Display},
    net::SocketAddr,
    path::PathBuf,
};

use crate::settings::{
    Input,
    parse::{self, Parsed},
};

/// Limit (Files): Addresses that gRPC listens on.
/// Past it: The setting is refused.
const MAX_GRPC_ADDRESSES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GrpcAddress {
    Unix(PathBuf),
    Tcp(SocketAddr),
}

impl Display for GrpcAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

pub(super) fn grpc_addresses(input: &Input) -> Parsed<Vec<GrpcAddress>> {
    let (items, mut addresses) = (input.list(), Vec::new());
    if items.len() > MAX_GRPC_ADDRESSES {
        return Err(format!("expected at most {MAX_GRPC_ADDRESSES} addresses"));
    }
    for item in items {
        let address = match item.strip_prefix("unix:") {
            // gRPC's own spelling of an absolute path is `unix:///path`.
            Some(rest) => {
                GrpcAddress::Unix(parse::path(&rest.strip_prefix("//").unwrap_or(rest).into())?)
            }
            None if item.starts_with(['/', '.']) => return Err(format!("write unix:{item}")),
            None => GrpcAddress::Tcp(parse::address(&item.into())?),
        };
        let any_port = matches!(address, GrpcAddress::Tcp(address) if address.port() == 0);
        if addresses.contains(&address) && !any_port {
            return Err(format!("{address} is given twice"));
        }
        addresses.push(address);
    }
    if addresses.is_empty() { Err("expected at least one address".into()) } else { Ok(addresses) }
}

/// Names without ports, as in a Host header.
pub(super) fn host_names(input: &Input) -> Parsed<Vec<String>> {
    input.list().into_iter().map(|item| parse::name(&item.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grpc_addresses_come_in_their_usual_spellings() {
        let parsed = grpc_addresses(&"unix:/a, unix:///b,localhost:1,[::1]:2".into()).unwrap();
        let shown: Vec<String> = parsed.iter().map(ToString::to_string).collect();
        assert_eq!(shown, ["unix:/a", "unix:/b", "127.0.0.1:1", "[::1]:2"]);
        for bad in
            ["", "unix:", "/a", "7460", ":7460", "::1:2", "127.0.0.1:65536", "unix:/a,unix:/a"]
        {
            assert!(grpc_addresses(&bad.into()).is_err(), "{bad}");
        }
        assert!(grpc_addresses(&Input::List(Vec::new())).is_err());
    }
}
