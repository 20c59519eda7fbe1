//! Which ports the alerts apply to. They are those that the doctor requires.

use std::collections::BTreeSet;

use weft::PortName;
use weft_base::{metrics, telemetry::Metrics};
use weft_host::filter;

use super::{Setup, expect::Expected};

metrics! {
    /// 1 for a port that has worked, or for each of `expect.ports` if that is a list.
    /// Other ports have no series, and raise no alert.
    PORT_EXPECTED: gauge "weft_port_expected" [device, port];
    /// 1 for a port that has worked, and whose adapter is gone. Another may have taken its name.
    PORT_MISSING: gauge "weft_port_missing" [device, port, pci_address];
}

impl Setup {
    /// The names of the expected ports whose adapters have gone. It can block.
    pub(crate) fn missing_ports(&self) -> Vec<String> {
        let (worked, settings) = (self.history.worked_until_now(), self.expected.get());
        let (expected, ignored) = (Expected::new(&settings), filter::ignored());
        let missing = worked.missing.iter();
        let missing = missing.filter(|(port, _)| expected.covers(port) && !ignored.has_port(port));
        // Another adapter may have taken its name.
        let name = |(port, address): &(PortName, String)| match worked.names.contains(port) {
            true => format!("port at {address}"),
            false => port.to_string(),
        };
        missing.map(name).collect()
    }

    pub(crate) fn add_metrics(&self, metrics: &Metrics) {
        let (history, settings) = (self.history.clone(), self.expected.clone());
        metrics.add_reading(move |snapshot| {
            let (worked, settings, ignored) = (history.worked(), settings.get(), filter::ignored());
            let expected = Expected::new(&settings);
            let counts = |port: &PortName| expected.covers(port) && !ignored.has_port(port);
            let listed = settings.expect_ports.value.iter().flatten();
            let ports: BTreeSet<_> = worked.present.iter().chain(listed).collect();
            for port in ports.into_iter().filter(|port| counts(port)) {
                snapshot.add(PORT_EXPECTED, [&port.device, &port.number.to_string()], true);
            }
            for (port, address) in worked.missing.iter().filter(|(port, _)| counts(port)) {
                snapshot.add(PORT_MISSING, [&port.device, &port.number.to_string(), address], true);
            }
        });
    }
}
