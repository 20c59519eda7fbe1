//! Tests with an SA that is busy, slow, lossy or has moved.

use super::*;

const MS: Duration = Duration::from_millis(1);

impl Bench {
    fn automatic() -> Self {
        Self { engine: Engine::new(Settings::default(), 10_000), now: Instant::now() }
    }

    /// Sends what it may, and after `delay` gives each request the reply that `sa` makes.
    fn round(&mut self, delay: Duration, mut sa: impl FnMut(&Bytes) -> Option<Bytes>) -> usize {
        let requests = self.send();
        self.wait(delay);
        for reply in requests.iter().filter_map(&mut sa) {
            self.engine.handle_reply(self.now, &reply);
        }
        requests.len()
    }

    fn answered_round(&mut self, delay: Duration) -> usize {
        self.round(delay, |request| Some(reply_to(request)))
    }

    fn at_the_ceiling() -> Self {
        let mut bench = Self::automatic();
        bench.submit(1..=1000);
        assert_eq!([MS; 7].map(|delay| bench.answered_round(delay)), [1, 1, 2, 4, 8, 16, 16]);
        bench
    }

    /// Runs until every query has ended, and returns how long that took.
    fn finish(&mut self, mut sa: impl FnMut(&Bytes) -> Option<Bytes>) -> Duration {
        let start = self.now;
        while self.engine.in_flight() + self.engine.queue_length() > 0 {
            if self.round(MS, &mut sa) == 0 {
                self.wait(self.engine.poll_timeout().map_or(Duration::ZERO, |due| due - self.now));
            }
        }
        self.now - start
    }
}

/// The pauses that follow each of so many BUSY replies.
fn pauses(bench: &mut Bench, count: usize) -> Vec<Duration> {
    let pause = |_| {
        assert_eq!(bench.round(Duration::ZERO, |request| Some(busy(request))), 1);
        assert!(bench.send().is_empty(), "the credit stays taken");
        let pause = bench.engine.poll_timeout().unwrap() - bench.now;
        bench.wait(pause);
        pause
    };
    (0..count).map(pause).collect()
}

#[test]
fn busy_is_retried_after_growing_pauses_that_differ_by_seed_and_spend_no_retries() {
    let [first, again, other] = [1, 1, 2].map(|seed| {
        let mut bench = Bench::new(1, 10);
        bench.engine.seed(seed);
        bench.submit([1, 2]);
        let pauses = pauses(&mut bench, 8);
        assert_eq!(bench.engine.poll_transmit(bench.now).unwrap().reply_window, TIMEOUT * 3);
        assert_eq!((bench.ended(), bench.engine.counters().busy_replies), (vec![], 8));
        pauses
    });
    for (pause, most) in first.iter().zip([20, 40, 80, 160, 320, 640, 1000, 1000]) {
        assert!((MS * most / 2..=MS * most).contains(pause), "{first:?}");
    }
    assert!(first == again && first != other);
}

#[test]
fn a_late_or_repeated_busy_does_not_disturb_the_next_attempt() {
    let mut bench = Bench::new(1, 10);
    bench.submit([1]);
    let first = bench.send()[0];
    bench.wait(TIMEOUT);
    let second = bench.send()[0];
    (0..2).for_each(|_| bench.engine.handle_reply(bench.now, &busy(&first)));
    bench.wait(TIMEOUT / 2);
    assert!(bench.send().is_empty());
    bench.answer(&second);
    let Counters { answered, busy_replies, stray_replies, .. } = bench.engine.counters();
    assert_eq!((answered, busy_replies, stray_replies), (1, 1, 1));
}

#[test]
fn ten_seconds_of_busy_or_silence_give_typed_errors_and_every_credit_returns() {
    for error in [PathError::Busy, PathError::TimedOut] {
        let mut bench = Bench::new(4, 100);
        bench.submit(1..=20);
        for _ in 0..1000 {
            bench.round(MS * 10, |request| (error == PathError::Busy).then(|| busy(request)));
        }
        let failed: Vec<_> = bench.ended().into_iter().map(|(_, end)| end.into_path()).collect();
        assert_eq!(failed, vec![Err(error); 4]);
        assert!(bench.engine.counters().mads_sent < 120);

        bench.finish(|request| Some(reply_to(request)));
        assert_eq!(bench.ended().into_iter().flat_map(|(_, end)| end.into_path()).count(), 16);
        bench.submit(1..=5);
        assert_eq!(bench.send().len(), 4);
    }
}

#[test]
fn auto_holds_at_a_moderate_delay_and_halves_once_a_round_trip_at_a_long_one() {
    let mut bench = Bench::at_the_ceiling();
    let delays = [3, 3, 20, 20, 20, 20, 80, 1, 1, 1];
    let sent = delays.map(|delay| bench.answered_round(MS * delay));
    assert_eq!(sent, [16, 16, 16, 8, 4, 2, 2, 1, 1, 2]);
}

#[test]
fn auto_halves_on_busy_and_on_silence_and_obeys_a_new_ceiling() {
    let mut bench = Bench::at_the_ceiling();
    bench.round(MS, |request| Some(busy(request)));
    assert_eq!(bench.engine.depth(), 8);
    bench.wait(MS * 20);
    bench.round(TIMEOUT, |_| None);
    assert_eq!(bench.engine.depth(), 4);
    bench.wait(TIMEOUT / 4);
    bench.change(|settings| settings.with_max_depth(3));
    assert_eq!([MS; 3].map(|delay| bench.answered_round(delay)), [16, 3, 3]);
}

#[test]
fn auto_staggers_its_retries_and_gives_up_no_later_for_that() {
    let first_retries = [1, 2, 3].map(|seed| {
        let mut bench = Bench::automatic();
        bench.engine.seed(seed);
        bench.submit([1]);
        let (start, mut sent) = (bench.now, Vec::new());
        loop {
            sent.extend(bench.send().iter().map(|_| bench.now - start));
            let Some(deadline) = bench.engine.poll_timeout() else { break };
            bench.wait(deadline.saturating_duration_since(bench.now));
        }
        assert_eq!((bench.now - start, sent.len()), (TIMEOUT * 3, 3));
        for (due, sent) in [TIMEOUT, TIMEOUT * 2].into_iter().zip(&sent[1..]) {
            assert!((due..=due + TIMEOUT / 4).contains(sent), "{sent:?}");
        }
        sent[1]
    });
    assert_eq!(BTreeSet::from(first_retries).len(), 3);
}

#[test]
fn auto_meets_every_burst_at_depth_1() {
    let mut bench = Bench::at_the_ceiling();
    bench.finish(|request| Some(reply_to(request)));
    for lid in 1..100 {
        bench.submit([lid]);
        bench.answered_round(MS);
    }
    bench.submit(1..100);
    assert_eq!(bench.send().len(), 1);
}

#[test]
fn auto_keeps_its_depth_over_a_short_gap_and_no_longer() {
    let after = |pause| {
        let mut bench = Bench::at_the_ceiling();
        bench.finish(|request| Some(reply_to(request)));
        bench.wait(pause);
        bench.submit(1..100);
        bench.send().len()
    };
    assert_eq!([MS / 2, MS].map(after), [16, 1]);
}

#[test]
fn random_loss_leaves_no_caller_unanswered_and_does_not_pin_auto_at_1() {
    let [auto, one, sixteen] = [Depth::Auto, Depth::Fixed(1), Depth::Fixed(16)].map(|depth| {
        let (mut bench, mut rng) = (Bench::automatic(), fastrand::Rng::with_seed(3));
        bench.change(|settings| settings.with_depth(depth));
        bench.submit(1..=2048);
        let took = bench.finish(|request| (rng.u8(..100) >= 30).then(|| reply_to(request)));
        let Counters { answered, timed_out, .. } = bench.engine.counters();
        // All three attempts are lost for 2.7% of queries.
        assert!(answered + timed_out == 2048 && timed_out < 82, "{timed_out} timed out");
        took
    });
    assert!(auto < sixteen * 3 / 2 && auto < one / 10, "{auto:?}, {one:?}, {sixteen:?}");
}

#[test]
fn the_subnet_manager_is_checked_every_500_ms_of_waiting_and_at_a_loss() {
    let mut bench = Bench::new(1, 10);
    bench.submit([1]);
    let request = bench.send()[0];
    for _ in 0..2 {
        assert_eq!(bench.engine.poll_timeout(), Some(bench.now + MS * 500));
        bench.wait(MS * 499);
        assert!(!bench.engine.poll_sm_check());
        bench.wait(MS);
        assert!(bench.engine.poll_sm_check());
    }
    bench.engine.handle_unanswered(bench.now, &request);
    assert!(bench.engine.poll_sm_check());
}

#[test]
fn a_new_subnet_manager_is_asked_at_once_and_gets_every_retry() {
    let mut bench = Bench::new(2, 10);
    bench.submit([1, 2]);
    (0..2).for_each(|_| assert_eq!(bench.round(TIMEOUT, |_| None), 2));
    bench.round(MS, |_| None);
    bench.engine.handle_sm_change(bench.now);
    (0..3).for_each(|_| assert_eq!(bench.round(TIMEOUT, |_| None), 2));
    assert!(bench.send().is_empty());
    assert_eq!((bench.ended().len(), bench.engine.counters().sm_changes), (2, 1));
}

#[test]
fn an_sa_that_is_starting_gets_one_request_every_500_ms_and_the_rest_once_it_answers() {
    let mut bench = Bench::new(4, 10);
    bench.submit(1..=4);
    bench.send();
    bench.engine.handle_sm_change(bench.now);
    assert_eq!([MS * 500; 3].map(|delay| bench.round(delay, |_| None)), [4, 1, 1]);
    assert_eq!([MS; 3].map(|delay| bench.answered_round(delay)), [1, 3, 0]);
    assert_eq!(bench.engine.counters().answered, 4);

    bench.submit([5]);
    assert_eq!([MS * 500; 3].map(|delay| bench.round(delay, |_| None)), [1, 0, 0]);
}

#[test]
fn an_sa_that_never_finishes_starting_holds_a_query_no_longer() {
    let mut bench = Bench::new(1, 10);
    bench.engine.handle_sm_restart();
    bench.submit([1]);
    assert_eq!([MS * 500; 13].map(|delay| bench.round(delay, |_| None))[11..], [1, 0]);
    assert_eq!(bench.ended(), [(1, Outcome::TimedOut)]);
}

#[test]
fn a_host_whose_subnet_manager_has_died_is_asked_again_until_another_takes_over() {
    let no_sa = |request: &Bytes| Some(Mad::parse(request).unwrap().respond(Err(0x000c)));
    let mut bench = Bench::new(1, 10);
    bench.submit([1]);
    assert!(bench.finish(no_sa) > TIMEOUT * 2);
    assert_eq!(bench.ended().remove(0).1.into_path(), Err(PathError::Refused(0x000c)));

    bench.engine.poll_sm_check();
    bench.submit([2]);
    bench.round(MS, no_sa);
    assert!(bench.engine.poll_sm_check() && bench.send().is_empty());
    bench.engine.handle_sm_change(bench.now);
    assert_eq!(bench.answered_round(MS), 1);
    assert!(bench.ended().remove(0).1.into_path().is_ok());
    assert_eq!(bench.engine.counters().busy_replies, 0);
}

#[test]
fn endless_handovers_do_not_keep_a_query_alive() {
    let mut bench = Bench::new(1, 10);
    bench.submit([1]);
    for _ in 0..12 {
        bench.round(TIMEOUT / 2, |_| None);
        bench.engine.handle_sm_change(bench.now);
    }
    assert_eq!(bench.ended(), [(1, Outcome::TimedOut)]);
}
