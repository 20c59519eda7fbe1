use std::{sync::mpsc, time::Duration};

use weft_protocol::sa::Transmit;

use super::{
    attach::ScanResult,
    driver::MadSink,
    link::{Arrival, Attachment, Link, simulated},
    *,
};

const TEST_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn to(lid: u16) -> PathQuery {
    PathQuery::new(Destination::Lid(Lid(lid)))
}

fn depth(depth: u32) -> Settings {
    Settings::default().with_depth(Depth::Fixed(depth)).unwrap().with_timeout(TEST_TIMEOUT).unwrap()
}

/// A link to an SA that never answers. The test sees what is sent.
struct Silent(mpsc::Sender<Vec<u8>>);

impl Link for Silent {
    fn send(&self, _: &Attachment, transmit: &Transmit) -> io::Result<()> {
        self.0.send(transmit.mad.to_vec()).map_err(io::Error::other)
    }

    fn is_broken(&self) -> bool {
        false
    }
}

fn silent_port(sa: &Sa) -> (Port, mpsc::Receiver<Vec<u8>>, MadSink) {
    let port = sa.registry.port_or_add("silent:1".parse().unwrap(), true);
    let (sender, sent) = mpsc::channel();
    let mut sink = None;
    port.attach(ScanResult::new(simulated::attachment()), |channel| {
        sink = Some(channel);
        Ok(Box::new(Silent(sender)))
    });
    (port, sent, sink.unwrap())
}

#[tokio::test]
async fn every_query_of_a_storm_is_answered_and_counted() {
    let config = Config { simulated_hosts: Some(500), settings: depth(16), ..Config::default() };
    let sa = Sa::start(config).unwrap();
    let port = sa.port(&"sim0:1".parse().unwrap()).unwrap();
    let queries: Vec<_> = (1..=501).map(|lid| (lid, port.resolve(to(lid)))).collect();
    for (lid, query) in queries {
        let expected = if lid <= 500 { Ok(Lid(lid)) } else { Err(PathError::NoPath) };
        assert_eq!(query.await.result.map(|path| path.destination_lid), expected);
    }
    let status = port.status();
    assert_eq!((status.counters.answered, status.flight_time.count()), (501, 501));
    assert_eq!((status.in_flight, status.queue_length), (0, 0));
    assert!(status.peak_in_flight <= 16);
}

#[tokio::test]
async fn a_higher_depth_releases_waiters_except_those_that_were_dropped() {
    let sa = Sa::start(Config { settings: depth(1), queue_limit: 2, ..Config::default() }).unwrap();
    let (port, sent, _arrivals) = silent_port(&sa);
    let next_lid = || sent.recv_timeout(TEST_TIMEOUT).unwrap()[97];
    let _first = port.resolve(to(1));
    assert_eq!(next_lid(), 1);
    let (second, _third) = (port.resolve(to(2)), port.resolve(to(3)));
    assert_eq!(port.resolve(to(4)).await.result, Err(PathError::QueueFull));

    drop(second);
    sa.configure(depth(1), BTreeMap::from([(port.name().clone(), depth(8))]));
    assert_eq!(next_lid(), 3);
    let status = port.status();
    assert_eq!((status.depth, status.in_flight, status.counters.cancelled), (8, 2, 1));
}

#[tokio::test]
async fn silence_and_returned_requests_end_in_a_timeout() {
    let sa = Sa::start(Config { settings: depth(1), ..Config::default() }).unwrap();
    let (port, sent, sink) = silent_port(&sa);
    let query = port.resolve(to(2));
    let header = sent.recv_timeout(TEST_TIMEOUT).unwrap()[..24].to_vec();
    sink.deliver(Arrival { mad: header, unanswered: true });
    sent.recv_timeout(TEST_TIMEOUT / 2).unwrap();

    sa.configure(depth(1).with_timeout(Duration::from_millis(5)).unwrap(), BTreeMap::new());
    let resolution = query.await;
    assert_eq!((resolution.result, resolution.attempts), (Err(PathError::TimedOut), 3));
    assert_eq!(port.status().in_flight, 0);
}

#[tokio::test]
async fn stopping_ends_every_query_and_any_later_one() {
    let sa = Sa::start(Config { settings: depth(1), ..Config::default() }).unwrap();
    let (port, sent, _arrivals) = silent_port(&sa);
    let (in_flight, waiting) = (port.resolve(to(1)), port.resolve(to(2)));
    sent.recv_timeout(TEST_TIMEOUT).unwrap();
    assert!(sa.responds().await);
    sa.stop();
    assert!(!sa.responds().await);
    for query in [in_flight, waiting, port.resolve(to(3))] {
        assert_eq!(query.await.result, Err(PathError::Stopped));
    }
}

#[test]
fn a_subnet_must_fit_the_unicast_lids() {
    for hosts in [0, 0xc000] {
        let error = Sa::start(Config { simulated_hosts: Some(hosts), ..Config::default() }).err();
        assert_eq!(error.unwrap().kind(), io::ErrorKind::InvalidInput);
    }
}
