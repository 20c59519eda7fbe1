use std::{collections::HashMap, io::BufRead};

use super::{FileError, lines};
use crate::{acm::Address, sa::Gid};

/// Twenty addresses for each port that a subnet can have.
///
/// Limit (Files): Addresses in ibacm's hosts file.
/// Past it: The file is refused.
const MAX_ADDRESSES: usize = 1_000_000;

/// `ibacm_hosts.data`: the GID of each name and IP address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostsFile(HashMap<Address, Gid>);

impl HostsFile {
    /// Reads lines of the form `ADDRESS GID`. The last one for an address wins.
    pub fn read(source: impl BufRead) -> Result<Self, FileError> {
        let mut hosts = HashMap::new();
        lines::for_each(source, |_, text| {
            let [address, gid] = lines::words(text, "ADDRESS GID")?;
            let gid = gid.parse().map_err(|error| format!("{error}, not {gid:?}"))?;
            hosts.insert(address.parse()?, gid);
            if hosts.len() > MAX_ADDRESSES {
                return Err(format!("the file has more than {MAX_ADDRESSES} addresses"));
            }
            Ok(())
        })?;
        Ok(Self(hosts))
    }

    /// How many names and IP addresses it has.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    #[doc(hidden)]
    pub fn gid(&self, address: &Address) -> Option<Gid> {
        self.0.get(address).copied()
    }
}
