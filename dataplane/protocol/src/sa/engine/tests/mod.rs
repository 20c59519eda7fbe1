mod adapting;
mod fairness;
mod kernel;
mod launch;
mod random;

use std::{collections::BTreeSet, iter, time::Duration};

use super::*;
use crate::sa::{Destination, Lid, MAD_SIZE, PathError, PathQuery, SaModel, SimulatedSubnet};

const TIMEOUT: Duration = Duration::from_secs(2);

type Bytes = [u8; MAD_SIZE];

/// An engine and a clock. A query's context is the LID that it asks for.
struct Bench {
    engine: Engine<u16>,
    now: Instant,
}

impl Bench {
    fn new(depth: u32, queue_limit: usize) -> Self {
        let settings = Settings::default().with_depth(Depth::Fixed(depth)).unwrap();
        Self { engine: Engine::new(settings, queue_limit), now: Instant::now() }
    }

    fn change(
        &mut self,
        edit: impl FnOnce(Settings) -> Result<Settings, crate::sa::InvalidSetting>,
    ) {
        self.engine.set_settings(edit(self.engine.settings()).unwrap());
    }

    fn submit(&mut self, lids: impl IntoIterator<Item = u16>) -> Vec<QueryId> {
        self.submit_for(Requester::Local, lids)
    }

    fn submit_for(&mut self, who: Requester, lids: impl IntoIterator<Item = u16>) -> Vec<QueryId> {
        lids.into_iter().map(|lid| self.engine.submit(self.now, request(lid), who, lid)).collect()
    }

    fn send(&mut self) -> Vec<Bytes> {
        let send = || {
            let transmit = self.engine.poll_transmit(self.now)?;
            self.engine.handle_sent(self.now, transmit.query, Ok(()));
            Some(transmit.mad)
        };
        iter::from_fn(send).collect()
    }

    fn answer(&mut self, request: &Bytes) {
        self.engine.handle_reply(self.now, &reply_to(request));
    }

    fn wait(&mut self, duration: Duration) {
        self.now += duration;
        self.engine.handle_timeout(self.now);
    }

    fn ended(&mut self) -> Vec<(u16, Outcome)> {
        iter::from_fn(|| self.engine.poll_completion())
            .map(|end| (end.context, end.outcome))
            .collect()
    }
}

fn process(uid: u32, pid: u32) -> Requester {
    Requester::Process { uid, pid }
}

fn request(lid: u16) -> Request {
    Request::path(SimulatedSubnet::gid(Lid(1)), &PathQuery::new(Destination::Lid(Lid(lid))))
}

fn busy(request: &Bytes) -> Bytes {
    Mad::parse(request).unwrap().respond(Err(1))
}

/// The reply, with the upper half of its transaction id overwritten as the kernel does.
fn reply_to(request: &Bytes) -> Bytes {
    let mut subnet = SimulatedSubnet::new(Lid::MAX_UNICAST.0, SaModel::default());
    subnet.handle_request(Instant::now(), request);
    let mut reply = subnet.poll_reply(subnet.poll_timeout().unwrap()).unwrap();
    reply[8..12].fill(0xa5);
    reply
}

fn lids(requests: &[Bytes]) -> Vec<u16> {
    requests.iter().map(|mad| u16::from_be_bytes([mad[96], mad[97]])).collect()
}

#[test]
fn waiters_go_in_order_as_credits_return() {
    let mut bench = Bench::new(2, 10);
    bench.submit(1..=4);
    let first = bench.send();
    assert_eq!(lids(&first), [1, 2]);

    bench.wait(Duration::from_millis(3));
    bench.answer(&first[1]);
    bench.submit([5]);
    let second = bench.send();
    assert_eq!(lids(&second), [3], "a newcomer does not take the free credit");

    bench.wait(Duration::from_millis(4));
    bench.answer(&second[0]);
    let end = iter::from_fn(|| bench.engine.poll_completion()).last().unwrap();
    assert_eq!((end.queued.as_millis(), end.flight.as_millis(), end.attempts), (3, 4, 1));
}

#[test]
fn a_higher_depth_releases_waiters_and_a_lower_one_lets_queries_finish() {
    let mut bench = Bench::new(1, 10);
    bench.submit(1..=6);
    let mut flights = bench.send();
    bench.change(|settings| settings.with_depth(Depth::Fixed(4)));
    flights.extend(bench.send());
    assert_eq!((lids(&flights), bench.engine.peak_in_flight()), (vec![1, 2, 3, 4], 4));

    bench.change(|settings| settings.with_depth(Depth::Fixed(1)));
    for request in &flights {
        assert!(bench.send().is_empty());
        bench.answer(request);
    }
    assert_eq!((lids(&bench.send()), bench.engine.peak_in_flight()), (vec![5], 1));
    assert_eq!(bench.engine.counters().answered, 4);
}

#[test]
fn silence_is_retried_and_then_returns_the_credit() {
    let mut bench = Bench::new(1, 10);
    bench.submit([1, 2]);
    let mut transactions = BTreeSet::new();
    for attempts_left in [3, 2, 1] {
        let transmit = bench.engine.poll_transmit(bench.now).unwrap();
        assert_eq!((lids(&[transmit.mad])[0], transmit.reply_window), (1, TIMEOUT * attempts_left));
        assert!(transactions.insert(transmit.mad[8..16].to_vec()));
        bench.wait(TIMEOUT - Duration::from_nanos(1));
        assert!(bench.send().is_empty());
        bench.wait(Duration::from_nanos(1));
    }
    assert_eq!(lids(&bench.send()), [2]);
    assert_eq!(bench.ended(), [(1, Outcome::TimedOut)]);
}

#[test]
fn a_new_timeout_and_retry_count_apply_to_flights() {
    let mut bench = Bench::new(1, 10);
    bench.submit([1]);
    bench.send();
    bench.change(|settings| settings.with_timeout(TIMEOUT / 4)?.with_retries(0));
    bench.wait(TIMEOUT / 4);
    assert!(bench.send().is_empty());
    assert_eq!(bench.ended(), [(1, Outcome::TimedOut)]);
}

#[test]
fn a_slow_reply_to_an_earlier_attempt_answers_the_query() {
    let mut bench = Bench::new(1, 10);
    bench.submit([1]);
    let first = bench.send()[0];
    bench.wait(TIMEOUT);
    let second = bench.send()[0];
    bench.answer(&first);
    assert!(matches!(bench.ended()[..], [(1, Outcome::Answered(_))]));

    bench.answer(&second);
    let counters = bench.engine.counters();
    assert_eq!((counters.mads_sent, counters.retries, counters.stray_replies), (2, 1, 1));
}

#[test]
fn a_returned_header_is_a_lost_attempt_and_never_a_reply() {
    let mut bench = Bench::new(1, 10);
    bench.submit([1]);
    let first = bench.send()[0];
    bench.engine.handle_unanswered(bench.now, &first[..24]);
    assert_eq!(lids(&bench.send()), [1]);
    bench.engine.handle_unanswered(bench.now, &first[..24]);
    assert!(bench.send().is_empty(), "the second attempt is still awaited");
    assert_eq!((bench.ended(), bench.engine.counters().stray_replies), (vec![], 0));
}

#[test]
fn strays_are_counted_and_a_short_reply_is_not_one() {
    let mut bench = Bench::new(1, 10);
    bench.submit([7]);
    let request = bench.send()[0];
    let reply = reply_to(&request);
    let (mut unknown, mut other_attribute) = (reply, reply);
    unknown[12] ^= 1;
    other_attribute[17] = 0x11;
    for stray in [&unknown[..], &other_attribute, &request, &reply[..23], &[]] {
        bench.engine.handle_reply(bench.now, stray);
    }
    assert_eq!((bench.ended(), bench.engine.counters().stray_replies), (vec![], 5));

    bench.engine.handle_reply(bench.now, &reply[..120]);
    assert_eq!(bench.ended().remove(0).1.into_path().unwrap().destination_lid, Lid(7));
}

#[test]
fn a_failed_send_strands_nobody() {
    let mut bench = Bench::new(1, 10);
    bench.submit([1, 2]);
    let transmit = bench.engine.poll_transmit(bench.now).unwrap();
    bench.engine.handle_sent(bench.now, transmit.query, Err("no link".into()));
    assert_eq!(bench.ended(), [(1, Outcome::SendFailed("no link".into()))]);
    assert_eq!((lids(&bench.send()), bench.engine.counters().mads_sent), (vec![2], 1));
}

#[test]
fn each_attempt_counts_once_even_if_its_query_moves_on_before_the_send_returns() {
    let mut bench = Bench::new(2, 10);
    bench.submit([1, 2]);
    let [answered, resent] = [(); 2].map(|()| bench.engine.poll_transmit(bench.now).unwrap());
    bench.answer(&answered.mad);
    bench.engine.resend_all(bench.now);
    assert_eq!(lids(&bench.send()), [2]);
    for transmit in [answered, resent] {
        bench.engine.handle_sent(bench.now, transmit.query, Ok(()));
    }
    let counters = bench.engine.counters();
    assert_eq!((counters.mads_sent, counters.retries, counters.answered), (3, 1, 1));
}

#[test]
fn the_queue_is_bounded_and_cancelling_makes_room() {
    let mut bench = Bench::new(1, 2);
    let ids = bench.submit(1..=3);
    bench.engine.cancel(bench.now, ids[0]);
    bench.submit([4]);
    assert_eq!(bench.ended(), [(3, Outcome::QueueFull), (1, Outcome::Cancelled)]);
    assert_eq!((lids(&bench.send()), bench.engine.queue_length()), (vec![2], 1));
}

#[test]
fn an_abandoned_flight_keeps_its_credit_and_is_not_retried() {
    let mut bench = Bench::new(1, 10);
    let ids = bench.submit([1, 2]);
    bench.send();
    bench.engine.cancel(bench.now, ids[0]);
    assert!(bench.send().is_empty());
    bench.wait(TIMEOUT);
    assert_eq!((lids(&bench.send()), bench.ended()), (vec![2], vec![(1, Outcome::Cancelled)]));
}

#[test]
fn depth_shortens_a_storm_until_the_sa_is_saturated() {
    let storm = |depth| {
        let mut bench = Bench::new(depth, 1000);
        let mut subnet = SimulatedSubnet::new(1000, SaModel::default());
        let start = bench.now;
        bench.submit(1..=1000);
        loop {
            for request in bench.send() {
                subnet.handle_request(bench.now, &request);
            }
            let Some(arrival) = subnet.poll_timeout() else { break };
            bench.now = arrival;
            bench.engine.handle_reply(arrival, &subnet.poll_reply(arrival).unwrap());
        }
        assert_eq!(bench.engine.counters().answered, 1000);
        (bench.now - start).as_millis()
    };
    assert_eq!([1, 16, 64, 1024].map(storm), [920, 58, 20, 20]);
}

#[test]
fn a_request_for_another_record_than_a_path_gets_its_reply() {
    const NODE_RECORD: u16 = 0x0011;
    let mut bench = Bench::new(1, 8);
    let request = Request::new(0x01, NODE_RECORD, 0, 1, 12_u16.to_be_bytes());
    bench.engine.submit(bench.now, request, Requester::Local, 12);
    let sent = Mad::parse(&bench.send()[0]).unwrap();
    assert_eq!((sent.attribute.get(), &sent.data[..2]), (NODE_RECORD, &[0, 12][..]));
    bench.engine.handle_reply(bench.now, &sent.respond(Ok([7; 64])));
    let ended = bench.ended();
    let [(12, Outcome::Answered(reply))] = &ended[..] else { panic!("{ended:?}") };
    assert_eq!((reply.status, &reply.data[..64]), (0, &[7; 64][..]));
}
