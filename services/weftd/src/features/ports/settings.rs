//! Which devices weftd leaves alone.

use weft::PortName;
use weft_base::settings::{Input, parse};
use weft_client::hostlist;
use weft_host::{
    filter::{self, Ignored},
    sysfs::Sysfs,
};

/// More functions than a node can have.
const MAX_NAMES: usize = 4096;

weft_base::settings! {
    pub(crate) struct Settings {
        /// The devices and ports to [leave alone](../ports.md#ignoring-ports), as host lists such as
        /// `["mlx5_[0-3]", "mlx4_0:2"]`, or `"all"`.
        "ports.ignore" => ports_ignore: Ignored = "none", ignored, OnReload;
    }
}

impl Settings {
    /// Tells every part of the process. It must come before any device is opened.
    pub(crate) fn apply(&self, sysfs: Sysfs) {
        filter::configure(sysfs, self.ports_ignore.value.clone());
    }
}

fn ignored(input: &Input) -> Result<Ignored, String> {
    let mut ignored = Ignored::default();
    for list in parse::words(input, "none") {
        if list.eq_ignore_ascii_case("all") {
            ignored.all = true;
            continue;
        }
        let room = MAX_NAMES - ignored.devices.len() - ignored.ports.len();
        for name in hostlist::expand(list, room).map_err(|why| format!("{list:?}: {why}"))? {
            let is_port = name.contains(':');
            let port = if is_port { name.parse() } else { format!("{name}:1").parse::<PortName>() };
            // A wildcard would be taken for a name, and match nothing.
            match port.ok().filter(|_| !name.contains(['*', '?'])) {
                Some(port) if is_port => ignored.ports.insert(port),
                Some(_) => ignored.devices.insert(name),
                None => {
                    return Err(input.expected("devices or ports, such as mlx5_[0-3] or mlx4_0:2"));
                }
            };
        }
    }
    Ok(ignored)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_name_devices_and_ports_and_nothing_else() {
        let read = ignored(&"mlx5_[0-1,12], mlx4_[0-1]:2".into()).unwrap();
        assert_eq!(Vec::from_iter(&read.devices), ["mlx5_0", "mlx5_1", "mlx5_12"]);
        let has = |port: &str| read.has_port(&port.parse().unwrap());
        assert!(has("mlx5_1:1") && has("mlx4_1:2") && !has("mlx4_1:1") && !has("mlx5_10:1"));
        assert!(ignored(&"none".into()).unwrap().is_empty());
        assert!(ignored(&"all".into()).unwrap().has_port(&"rxe0:1".parse().unwrap()));
        for bad in ["mlx5_*", "mlx5_[3-1]", "mlx5_0:0", "mlx5_0/1", "mlx5_[0-9999]"] {
            assert!(ignored(&bad.into()).is_err(), "{bad}");
        }
    }
}
