//! The partition that each InfiniBand port uses.

use std::collections::BTreeMap;

use weft_rdma::Error;

use crate::{
    PortName,
    sa::{PKey, choose_pkey},
};

/// Remembers each port's choice, because reading a P_Key can be a firmware command.
pub(super) struct Partitions {
    wanted: Option<PKey>,
    chosen: BTreeMap<PortName, Option<(u16, PKey)>>,
}

impl Partitions {
    pub(super) fn new(wanted: Option<PKey>) -> Self {
        Self { wanted, chosen: BTreeMap::new() }
    }

    /// A port has raised an event, so the tables are read again.
    pub(super) fn forget(&mut self) {
        self.chosen.clear();
    }

    /// The index and the key for this port, or why it has none.
    pub(super) fn choose(
        &mut self,
        port: &PortName,
        table: impl Iterator<Item = Result<u16, Error>>,
    ) -> Result<(u16, PKey), String> {
        if !self.chosen.contains_key(port) {
            let mut failure = None;
            let keys = table.map_while(|key| key.map_err(|error| failure = Some(error)).ok());
            let choice = choose_pkey(keys.map(PKey), self.wanted);
            if let Some(error) = failure {
                return Err(format!("the port's P_Keys cannot be read: {error}"));
            }
            self.chosen.insert(port.clone(), choice);
        }
        self.chosen[port].ok_or_else(|| match self.wanted {
            Some(wanted) => format!("the port is not in the chosen partition, {wanted}"),
            None => "the port is in no partition".into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_read_once_until_an_event() {
        let port = "mlx5_0:1".parse().unwrap();
        let table = |keys: [u16; 2]| keys.into_iter().map(Ok);
        let mut partitions = Partitions::new(Some(PKey(0x20)));
        let absent = Err("the port is not in the chosen partition, 0x0020".into());
        assert_eq!(partitions.choose(&port, table([0x7fff, 0x8010])), absent);
        assert_eq!(partitions.choose(&port, table([0x7fff, 0x8020])), absent);
        partitions.forget();
        assert_eq!(partitions.choose(&port, table([0x7fff, 0x8020])), Ok((1, PKey(0x8020))));
    }
}
