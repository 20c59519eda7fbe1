use std::io::BufRead;

use super::{FileError, hexadecimal, lines};
use crate::{PortName, acm::Address, sa::PKey};

/// The file describes one node, and every request searches it linearly.
///
/// Limit (Files): Addresses in ibacm's address file.
/// Past it: The file is refused.
const MAX_ADDRESSES: usize = 4096;

/// `ibacm_addr.cfg`: the names and IP addresses of this node's ports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressFile(Vec<LocalAddress>);

/// One line of the address file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalAddress {
    pub address: Address,
    port: PortName,
    /// `None` means the first P_Key in the port's table.
    pub pkey: Option<PKey>,
}

impl LocalAddress {
    /// Device names are case-insensitive.
    pub fn is_on(&self, port: &PortName) -> bool {
        self.port.number == port.number && self.port.device.eq_ignore_ascii_case(&port.device)
    }
}

impl AddressFile {
    /// Reads lines of the form `ADDRESS DEVICE PORT PKEY`, where the P_Key is hexadecimal or
    /// `default`.
    pub fn read(source: impl BufRead) -> Result<Self, FileError> {
        let mut addresses = Vec::new();
        lines::for_each(source, |_, text| {
            let [address, device, number, pkey] = lines::words(text, "ADDRESS DEVICE PORT PKEY")?;
            let port =
                format!("{}:{number}", device.to_ascii_lowercase()).parse().map_err(|_| {
                    format!(
                        "expected a device and a port from 1 to 255, not {device:?} and {number:?}"
                    )
                })?;
            if addresses.len() == MAX_ADDRESSES {
                return Err(format!("the file has more than {MAX_ADDRESSES} addresses"));
            }
            addresses.push(LocalAddress { address: address.parse()?, port, pkey: key(pkey)? });
            Ok(())
        })?;
        Ok(Self(addresses))
    }

    /// Drops the IP addresses, as ibacm does by default, and returns how many there were.
    pub fn remove_ip_addresses(&mut self) -> usize {
        self.0.extract_if(.., |local| matches!(local.address, Address::Ip(_))).count()
    }

    #[doc(hidden)]
    pub fn entries(&self) -> &[LocalAddress] {
        &self.0
    }
}

fn key(word: &str) -> Result<Option<PKey>, String> {
    if word.eq_ignore_ascii_case("default") {
        return Ok(None);
    }
    let pkey = hexadecimal(word).and_then(|key| PKey::try_from(u32::try_from(key).ok()?).ok());
    pkey.map(Some).ok_or_else(|| {
        format!("expected `default`, or a P_Key in hexadecimal such as 0x8001, not {word:?}")
    })
}
