use std::io;

use crate::PortName;

/// The kind of network behind a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkLayer {
    /// InfiniBand.
    InfiniBand,
    /// Ethernet (RoCE).
    Ethernet,
}

/// One port of an RDMA device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its device and number.
    pub name: PortName,
    /// What it is cabled to, if the device says.
    pub link_layer: Option<LinkLayer>,
    /// Whether it can carry traffic.
    pub active: bool,
    /// The active path MTU in bytes.
    pub mtu: u32,
}

/// The ports of the RDMA devices that this process can open. It leaves out NVSwitch bridges,
/// and the idle virtual functions of a device that it can open.
///
/// It opens each device, which can take milliseconds, so do not call it on a worker.
///
/// # Errors
/// If there are devices and none can be opened, or weft was built without the `rdma` feature.
pub fn ports() -> io::Result<Vec<Port>> {
    #[cfg(feature = "rdma")]
    {
        use weft_rdma::verbs;
        let describe = |port: verbs::PortAttributes| Port {
            name: PortName { device: port.device, number: port.number },
            link_layer: port.link_layer.map(|layer| match layer {
                verbs::LinkLayer::InfiniBand => LinkLayer::InfiniBand,
                verbs::LinkLayer::Ethernet => LinkLayer::Ethernet,
            }),
            active: port.active,
            mtu: port.mtu,
        };
        let filter = weft_host::filter::current();
        let is_wanted = |name: &str, offered: &[String]| {
            let has_parent = filter.parent(name).is_some_and(|it| offered.iter().any(|o| o == it));
            filter.allows(name) && !(has_parent && filter.is_idle(name))
        };
        let ports = verbs::ports(is_wanted).map_err(io::Error::other)?.into_iter().map(describe);
        Ok(ports.filter(|port| filter.allows_port(&port.name)).collect())
    }
    #[cfg(not(feature = "rdma"))]
    Err(io::Error::new(io::ErrorKind::Unsupported, crate::transport::NOT_BUILT))
}
