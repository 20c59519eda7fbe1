use std::net::Ipv4Addr;

use super::*;
use crate::verbs::{
    AddressAttributes, AddressHandle, Datagram, DatagramPort, DatagramQueuePair, GlobalRoute,
    LinkLayer, PKeyEntry, ports,
};

#[test]
#[ignore = "needs the Soft-RoCE lab"]
fn datagrams_cross_a_port_that_is_read_from_the_device() {
    // More than one call posts.
    const COUNT: usize = 40;
    let Host { domain, .. } = Host::new();
    let port = ports(|name, _| name == "rxe0").unwrap().remove(0);
    assert_eq!((port.link_layer, port.active, port.mtu), (Some(LinkLayer::Ethernet), true, 1024));
    let pkey = domain.device.first_pkey(&port).unwrap();
    assert_eq!(pkey, Some(PKeyEntry { key: 0xffff, index: 0 }));
    assert!(BufferPool::new(&domain, 0, 1).is_err(), "the device registered nothing");

    let destination = Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped().octets();
    let source =
        domain.device.gids(1).unwrap().into_iter().find(|it| it.gid == destination).unwrap();
    let route = GlobalRoute { source, destination, flow_label: 0, hop_limit: 64, traffic_class: 0 };
    let attributes = AddressAttributes { port: 1, global: Some(route), ..Default::default() };
    let handle = Rc::new(AddressHandle::new(&domain, &attributes).unwrap());

    let port = DatagramPort { number: 1, pkey_index: 0, qkey: 7 };
    let pair = DatagramQueuePair::new(&domain, port, (COUNT, COUNT)).unwrap();
    let datagram = |len: usize| {
        let mut buffer = pair.send_buffer().unwrap();
        buffer.fill(len as u8);
        Datagram { buffer, len, destination: handle.clone(), qp_number: pair.number(), qkey: 7 }
    };
    pair.send((0..COUNT).map(datagram)).unwrap();
    let done = completions(pair.completions(), 2 * COUNT);
    let received: Vec<_> = done.iter().filter_map(Completion::datagram).collect();
    assert_eq!(received, (0..COUNT).map(|len| vec![len as u8; len]).collect::<Vec<_>>());
    assert_eq!(Rc::strong_count(&handle), 1);
}
