use std::{fmt, net::IpAddr, str::FromStr};

use crate::sa::{Gid, PKey};

/// The size of an address on the wire. A name ends with a zero byte within it.
pub(super) const ADDRESS_BYTES: usize = 64;

/// A host name or an IP address that identifies a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    /// Stored in lower case, because names are case-insensitive.
    Name(String),
    Ip(IpAddr),
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Ok(ip) = text.parse() {
            return Ok(Self::Ip(ip));
        }
        let dotted = text.split('.').count() == 4
            && text.bytes().all(|byte| byte.is_ascii_digit() || b"./".contains(&byte));
        if dotted || text.matches(':').count() > 1 {
            return Err(format!("{text:?} is not a valid IP address"));
        }
        // These characters mean that the text was quoted, or that its columns are not separated by
        // spaces.
        let plain = text.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"',;=".contains(&byte));
        if plain && (1..ADDRESS_BYTES).contains(&text.len()) {
            Ok(Self::Name(text.to_ascii_lowercase()))
        } else {
            Err(format!(
                "expected an IP address, or a name of 1 to 63 ASCII characters without quotes or \
                 separators, not {text:?}"
            ))
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Ip(ip) => ip.fmt(f),
        }
    }
}

/// The GID in an IPoIB hardware address, after its flags and queue-pair number (RFC 4391, 9.1.1).
pub fn ipoib_gid(hardware_address: &[u8]) -> Option<Gid> {
    hardware_address.get(4..)?.try_into().ok().map(Gid)
}

/// The partition of an IPoIB interface, which is part of its broadcast GID (RFC 4391, 4).
pub fn ipoib_pkey(broadcast_address: &[u8]) -> Option<PKey> {
    let Gid([0xff, _, _, _, high, low, ..]) = ipoib_gid(broadcast_address)? else { return None };
    PKey::try_from(u32::from(u16::from_be_bytes([high, low]))).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(text: &str) -> Vec<u8> {
        text.split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect()
    }

    #[test]
    fn an_ipoib_address_holds_a_gid_and_its_broadcast_address_a_pkey() {
        let own = bytes("80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:01:5e:2b");
        let broadcast = bytes("00:ff:ff:ff:ff:12:40:1b:81:23:00:00:00:00:00:00:ff:ff:ff:ff");
        assert_eq!(ipoib_gid(&own), "fe80::2:c903:1:5e2b".parse().ok());
        assert_eq!(ipoib_pkey(&broadcast), Some(PKey(0x8123)));
        assert_eq!(ipoib_pkey(&own), None);
        for other in [&[][..], &bytes("52:54:00:00:00:01"), &[1; 21]] {
            assert_eq!((ipoib_gid(other), ipoib_pkey(other)), (None, None));
        }
    }

    #[test]
    fn a_mistyped_ip_address_is_not_taken_for_a_name() {
        assert_eq!("GPU-01.ib".parse(), Ok(Address::Name("gpu-01.ib".into())));
        for text in ["10.0.0.256", "10.0.0.1/24", "010.0.0.1", "fe80:::1", "", "\"a\"", "a,b"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
        assert_eq!([63, 64].map(|n| "x".repeat(n).parse::<Address>().is_ok()), [true, false]);
    }
}
