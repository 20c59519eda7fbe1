use std::{fmt, net::Ipv6Addr, str::FromStr};

/// A local identifier: a port's address within its subnet. Printed in decimal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lid(pub u16);

/// A global identifier: a subnet prefix and a port's GUID. Written like an IPv6 address.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid(pub [u8; 16]);

/// A partition key, whose top bit marks full membership. Printed in hexadecimal.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PKey(pub u16);

/// The destination of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Destination {
    /// A port of this subnet.
    Lid(Lid),
    /// Any port.
    Gid(Gid),
}

/// The text or number is not the address that was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidAddress {
    /// Not a unicast LID.
    #[error("a LID is a number from 1 to 49151 (0xbfff)")]
    Lid,
    /// Not a GID.
    #[error("a GID is written like an IPv6 address, prefix and GUID, such as fe80::2:c903:1:5e2b")]
    Gid,
    /// Not a P_Key.
    #[error("a P_Key is a number from 0x0001 to 0xffff, other than 0x8000")]
    PKey,
    /// Neither a LID nor a GID.
    #[error("a destination is a LID, such as 12 or 0xc, or a GID, such as fe80::2:c903:1:5e2b")]
    Destination,
}

impl Lid {
    /// The highest LID that names one port. Those above it name multicast groups.
    pub const MAX_UNICAST: Self = Self(0xbfff);
}

impl PKey {
    /// Full membership of the default partition.
    pub const DEFAULT: Self = Self(0xffff);

    /// The key without its membership bit: keys of one partition agree in this.
    pub fn partition(self) -> u16 {
        self.0 & 0x7fff
    }

    /// Whether its holder reaches every member of the partition. A limited member reaches only the
    /// full ones.
    pub fn is_full_member(self) -> bool {
        self.0 & 0x8000 != 0
    }
}

impl TryFrom<u32> for PKey {
    type Error = InvalidAddress;

    fn try_from(number: u32) -> Result<Self, Self::Error> {
        let key = u16::try_from(number).ok().map(Self);
        key.filter(|key| key.partition() != 0).ok_or(InvalidAddress::PKey)
    }
}

fn after_0x(text: &str) -> Option<&str> {
    let text = text.trim();
    text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"))
}

/// Decimal, or hexadecimal after `0x`.
fn number(text: &str) -> Option<u32> {
    let (digits, radix) = after_0x(text).map_or((text.trim(), 10), |digits| (digits, 16));
    u32::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))
}

/// `0x` and exactly this many digits.
fn wide_number(text: &str, width: usize) -> Option<u128> {
    let digits = after_0x(text).filter(|digits| digits.len() == width)?;
    u128::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))
}

/// A GID as one number, or as `0xPREFIX : 0xGUID`, which is how OpenSM logs it.
fn gid_in_numbers(text: &str) -> Option<u128> {
    match text.split_once(':') {
        Some((prefix, guid)) => Some(wide_number(prefix, 16)? << 64 | wide_number(guid, 16)?),
        None => wide_number(text, 32),
    }
}

impl FromStr for Lid {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let lid = number(text).and_then(|number| number.try_into().ok()).map(Self);
        lid.filter(|lid| (Self(1)..=Self::MAX_UNICAST).contains(lid)).ok_or(InvalidAddress::Lid)
    }
}

impl FromStr for Gid {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bits = text.trim().parse().ok().map(Ipv6Addr::to_bits).or_else(|| gid_in_numbers(text));
        let bits = bits.filter(|&bits| bits != 0).ok_or(InvalidAddress::Gid)?;
        Ok(Self(bits.to_be_bytes()))
    }
}

impl FromStr for PKey {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        number(text).ok_or(InvalidAddress::PKey)?.try_into()
    }
}

impl FromStr for Destination {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if number(text).is_some() {
            text.parse().map(Self::Lid)
        } else if text.contains(':') || wide_number(text, 32).or(wide_number(text, 16)).is_some() {
            // A bare GUID also comes here, so that its error explains the form of a GID.
            text.parse().map(Self::Gid)
        } else {
            Err(InvalidAddress::Destination)
        }
    }
}

impl fmt::Display for Lid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}

impl fmt::Display for PKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#06x}", self.0)
    }
}

impl fmt::Debug for PKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PKey({self})")
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lid(lid) => lid.fmt(f),
            Self::Gid(gid) => gid.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_usual_spellings_and_prints_one() {
        for (text, printed) in [
            ("12", "12"),
            ("012", "12"),
            (" 0x000C ", "12"),
            ("0XBFFF", "49151"),
            ("FE80:0000:0000:0000:0002:c903:0001:5e2b", "fe80::2:c903:1:5e2b"),
            ("0xfe800000000000000002c90300015e2b", "fe80::2:c903:1:5e2b"),
            ("0xfe80000000000000:0x0002c90300015e2b", "fe80::2:c903:1:5e2b"),
            ("0xFE80000000000000 : 0x0002C90300015E2B\r", "fe80::2:c903:1:5e2b"),
            ("0000:0000:0000:0000:0000:ffff:0a00:0001", "::ffff:10.0.0.1"),
        ] {
            assert_eq!(text.parse::<Destination>().unwrap().to_string(), printed);
        }
        assert_eq!("291".parse::<PKey>().unwrap().to_string(), "0x0123");
    }

    #[test]
    fn says_which_kind_of_address_is_wrong() {
        for (texts, error) in [
            (&["0", "49152", "0x10000"][..], InvalidAddress::Lid),
            (&["::", "fe80:::1", "fe80::1%ib0"], InvalidAddress::Gid),
            (&["0x0002c90300015e2b", "0002:c903:0001:5e2b", "0xfe80:0x1"], InvalidAddress::Gid),
            (&["", "0x", "+1", "0x+1", "-1", "gpu001", "10.0.0.1"], InvalidAddress::Destination),
        ] {
            for text in texts {
                assert_eq!(text.parse::<Destination>(), Err(error), "{text}");
            }
        }
        for text in ["0", "0x8000", "0x10001", "ffff"] {
            assert_eq!(text.parse::<PKey>(), Err(InvalidAddress::PKey), "{text}");
        }
    }
}
