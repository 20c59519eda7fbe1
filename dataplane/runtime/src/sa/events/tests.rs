//! A real driver, engine and cache, on a port whose changes the test makes up.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use tokio::{runtime::Runtime, time::timeout};
use weft_protocol::sa::{Location, PortState, SaModel, SimulatedSubnet, Transmit, pkey_index};

use super::*;
use crate::sa::{
    Answer, Config, Gid, Lid, PKey, Resolution, Settings,
    attach::ScanResult,
    driver::MadSink,
    link::{Arrival, Attachment, Link, simulated},
    lock,
    tests::to,
};

const TEST_TIMEOUT: Duration = Duration::from_secs(30);

/// A link whose SA answers only requests that were sent with the port's true addresses.
struct FakeLink {
    truth: Arc<Mutex<Attachment>>,
    sink: MadSink,
}

impl Link for FakeLink {
    fn send(&self, believed: &Attachment, transmit: &Transmit) -> io::Result<()> {
        let truth = lock(&self.truth);
        let pkey = truth.pkeys[usize::from(pkey_index(&believed.pkeys))];
        if believed.location == truth.location && pkey.partition() == 0x7fff {
            let mut subnet = SimulatedSubnet::new(100, SaModel::default());
            subnet.handle_request(Instant::now(), &transmit.mad);
            let mad = subnet.poll_reply(subnet.poll_timeout().unwrap()).unwrap().to_vec();
            let sink = self.sink.clone();
            tokio::spawn(async move { sink.deliver(Arrival { mad, unanswered: false }) });
        }
        Ok(())
    }

    fn is_broken(&self) -> bool {
        false
    }
}

struct Fixture {
    port: Port,
    truth: Arc<Mutex<Attachment>>,
}

/// Nothing is retried in the time that a test has, so an answer shows that it was sent again.
fn start() -> (Arc<Registry>, Runtime) {
    let settings = Settings::default().with_timeout(TEST_TIMEOUT * 2).unwrap();
    Registry::start(&Config { settings, ..Config::default() }).unwrap()
}

fn with_fixture(test: impl AsyncFnOnce(&Fixture)) {
    let (registry, runtime) = start();
    let port = registry.port_or_add("madeup:1".parse().unwrap(), true);
    let fixture = Fixture { port, truth: Arc::new(Mutex::new(simulated::attachment())) };
    fixture.scan();
    runtime.block_on(async { timeout(TEST_TIMEOUT, test(&fixture)).await }).unwrap();
}

impl Fixture {
    fn scan(&self) {
        let (found, truth) = (lock(&self.truth).clone(), self.truth.clone());
        self.port.attach(ScanResult::new(found), |sink| Ok(Box::new(FakeLink { truth, sink })));
    }

    fn change(&self, change: impl FnOnce(&mut Attachment)) {
        change(&mut lock(&self.truth));
    }

    /// Raises an event, and scans only if the event calls for it.
    fn raise(&self, event: PortEvent) {
        self.port.handle_event(event);
        if self.port.update(|state| state.locator.poll_scan()) {
            self.scan();
        }
    }

    /// Resolves a path whose first request is lost, and calls `rescue` once that has been sent.
    async fn resolve_after_loss(&self, lid: u16, rescue: impl FnOnce()) -> Resolution {
        let sent = self.port.status().counters.mads_sent;
        let lookup = self.port.resolve(to(lid));
        while self.port.status().counters.mads_sent == sent {
            tokio::task::yield_now().await;
        }
        rescue();
        lookup.await
    }
}

/// Each event is raised once, and the subnet manager moves before any one of them.
#[test]
fn whatever_the_order_of_events_it_ends_up_asking_the_new_subnet_manager() {
    let events = [PortEvent::Error, PortEvent::Reregister, PortEvent::Active, PortEvent::SmChange];
    let orders = (0..256).map(|n: usize| [0, 2, 4, 6].map(|shift| events[n >> shift & 3]));
    let orders: Vec<_> = orders.filter(|order| events.iter().all(|e| order.contains(e))).collect();
    assert_eq!(orders.len(), 24);
    for (order, settled) in orders.iter().flat_map(|order| (0..4).map(move |at| (order, at))) {
        with_fixture(async |fixture| {
            fixture.port.resolve(to(2)).await.result.unwrap();
            let active = lock(&fixture.truth).location;
            let down = Location { state: PortState::Down, lid: Lid(0xffff), ..Location::default() };
            fixture.change(|port| port.location = down);
            let rescue = || {
                for (index, &event) in order.iter().enumerate() {
                    if index == settled {
                        fixture
                            .change(|port| port.location = Location { sm_lid: Lid(22), ..active });
                    }
                    fixture.raise(event);
                }
            };
            let answer = fixture.resolve_after_loss(3, rescue).await;
            assert_eq!((answer.result.is_ok(), answer.attempts), (true, 2), "{order:?}");
            let status = fixture.port.status();
            assert_eq!((status.sm_lid, status.counters.sm_changes), (Lid(22), 1), "{order:?}");
            let cache = status.cache;
            assert_eq!((cache.paths, cache.counters.invalidated), (2, 0), "{order:?}");
        });
    }
}

#[test]
fn a_subnet_manager_that_starts_again_in_place_has_every_path_checked() {
    with_fixture(async |fixture| {
        fixture.port.resolve(to(2)).await.result.unwrap();
        fixture.raise(PortEvent::PKeyChange);
        assert_eq!(fixture.port.status().cache.due, 0);
        fixture.raise(PortEvent::Reregister);
        assert_eq!(fixture.port.status().cache.due, 1);
        assert_ne!(fixture.port.resolve(to(2)).await.answer, Answer::Cache);
        assert_eq!(fixture.port.status().cache.counters.refreshes, 1);
    });
}

#[test]
fn a_new_lid_or_gid_drops_the_paths_and_a_flight_follows_the_port() {
    with_fixture(async |fixture| {
        fixture.port.resolve(to(2)).await.result.unwrap();
        fixture
            .change(|port| (port.location.lid, port.gid) = (Lid(9), SimulatedSubnet::gid(Lid(9))));
        let answer = fixture.resolve_after_loss(3, || fixture.raise(PortEvent::LidChange)).await;
        assert_eq!(answer.result.unwrap().source_lid, Lid(9));
        assert_eq!(fixture.port.resolve(to(2)).await.result.unwrap().source_lid, Lid(9));

        fixture.change(|port| port.gid = Gid([7; 16]));
        fixture.raise(PortEvent::GidChange);
        assert_eq!(fixture.port.status().cache.paths, 0);
    });
}

#[test]
fn a_limited_member_reaches_the_sa_and_keeps_its_paths_when_its_pkeys_are_reordered() {
    with_fixture(async |fixture| {
        let set_pkeys = |keys: [u16; 2]| fixture.change(|port| port.pkeys = keys.map(PKey).into());
        let with_pkey = |pkey| {
            let mut query = to(2);
            query.pkey = Some(PKey(pkey));
            query
        };
        set_pkeys([0x7fff, 0x0123]);
        fixture.raise(PortEvent::PKeyChange);
        fixture.port.resolve(with_pkey(0x7fff)).await.result.unwrap();

        set_pkeys([0x0123, 0x7fff]);
        let answer = fixture.resolve_after_loss(3, || fixture.raise(PortEvent::PKeyChange)).await;
        assert_eq!(answer.result.unwrap().pkey, PKey(0x7fff));
        assert_eq!(fixture.port.resolve(with_pkey(0xffff)).await.answer, Answer::Cache);
    });
}

#[test]
fn a_silent_sa_has_the_ports_scanned_without_any_event() {
    with_fixture(async |fixture| {
        // The real scanner waits for this signal too, but begins to wait later.
        let asked = fixture.port.0.rescan.notified();
        fixture.change(|port| port.location.sm_lid = Lid(22));
        let lookup = fixture.port.resolve(to(3));
        asked.await;
        fixture.scan();
        assert_eq!(lookup.await.attempts, 2);
    });
}

/// Soft-RoCE has no subnet manager, but its events are the kernel's own.
mod roce {
    use super::*;

    #[test]
    #[ignore = "needs the Soft-RoCE lab"]
    fn events_reach_the_cache_and_a_device_that_is_no_longer_wanted_is_let_go() {
        let shell = |script: &str| {
            let mut command = tokio::process::Command::new("sh");
            let status = command.args(["-ec", script]).status();
            async { assert!(timeout(TEST_TIMEOUT, status).await.unwrap().unwrap().success()) }
        };
        let (registry, runtime) = start();
        let port = registry.port_or_add("rxe_watch:1".parse().unwrap(), true);
        let fixture = Fixture { port, truth: Arc::new(Mutex::new(simulated::attachment())) };
        fixture.scan();
        runtime.block_on(async {
            shell("ip link add watch type dummy; rdma link add rxe_watch type rxe netdev watch")
                .await;
            let mut watchers = Watchers::default();
            watchers.watch_only(&registry, ["rxe_watch", "absent0"].into());
            assert!(watchers.is_watching("rxe_watch") && !watchers.is_watching("absent0"));
            fixture.port.resolve(to(2)).await.result.unwrap();

            shell("ip link set watch up").await;
            let checked = async {
                while fixture.port.status().cache.due == 0 {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
            };
            timeout(TEST_TIMEOUT, checked).await.unwrap();

            watchers.watch_only(&registry, BTreeSet::new());
            shell("rdma link del rxe_watch; ip link del watch").await;
        });
    }
}
