//! Seeded runs of every input, in any order.

use super::*;

#[test]
fn whatever_happens_each_query_ends_once_and_the_depth_holds() {
    let mut outcomes = [0; 5];
    for seed in 0..200 {
        let counters = random_run(seed);
        let Counters { answered, timed_out, send_failed, queue_full, cancelled, .. } = counters;
        let counts = [answered, timed_out, send_failed, queue_full, cancelled];
        assert_eq!(counts.iter().sum::<u64>(), counters.queries, "seed {seed}");
        outcomes = std::array::from_fn(|kind| outcomes[kind] + counts[kind]);
    }
    assert!(outcomes.iter().all(|&count| count > 100), "{outcomes:?}");
}

fn random_run(seed: u64) -> Counters {
    const QUEUE_LIMIT: usize = 12;
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut bench = Bench::new(rng.u32(1..6), QUEUE_LIMIT);
    bench.engine.flights.next_transaction = u32::MAX - 20;
    let (mut ids, mut sent) = (Vec::new(), Vec::<Bytes>::new());
    for _ in 0..400 {
        let recent = sent.len().checked_sub(rng.usize(1..6)).map(|index| sent[index]);
        match (rng.u8(..15), recent) {
            (0..4, _) => {
                let who = process(rng.u32(..3), rng.u32(..3));
                ids.extend(bench.submit_for(who, [ids.len() as u16 + 1]));
            }
            (4..7, Some(request)) => bench.answer(&request),
            (7, Some(request)) => bench.engine.handle_unanswered(bench.now, &request[..24]),
            (8, _) if !ids.is_empty() => {
                bench.engine.cancel(bench.now, ids[rng.usize(..ids.len())])
            }
            (9, _) => bench.change(|settings| {
                let timeout = Duration::from_millis(rng.u64(500..4000));
                let depth = if rng.bool() { Depth::Auto } else { Depth::Fixed(rng.u32(1..6)) };
                let settings = settings.with_max_depth(rng.u32(1..6))?;
                settings.with_depth(depth)?.with_timeout(timeout)?.with_retries(rng.u32(..3))
            }),
            (10, Some(request)) => bench.engine.handle_reply(bench.now, &busy(&request)),
            (11, _) if !ids.is_empty() => {
                let recent = ids[rng.usize(ids.len().saturating_sub(QUEUE_LIMIT)..ids.len())];
                bench.engine.share(recent, process(rng.u32(..3), rng.u32(..3)));
            }
            (12, _) if rng.u8(..8) == 0 => bench.engine.handle_sm_change(bench.now),
            _ => bench.wait(Duration::from_millis(rng.u64(..700))),
        }
        // A driver may take several inputs before it sends.
        if rng.u8(..4) == 0 {
            continue;
        }
        let landing = bench.engine.in_flight();
        while let Some(transmit) = bench.engine.poll_transmit(bench.now) {
            assert!(bench.engine.in_flight() <= bench.engine.depth().max(landing), "seed {seed}");
            let result = if rng.u8(..20) == 0 { Err(String::new()) } else { Ok(()) };
            sent.extend(result.is_ok().then_some(transmit.mad));
            bench.engine.handle_sent(bench.now, transmit.query, result);
        }
        let engine = &bench.engine;
        let ceiling = match engine.settings().depth() {
            Depth::Fixed(depth) => depth,
            Depth::Auto => engine.settings().max_depth(),
        };
        assert!((1..=ceiling as usize).contains(&engine.depth()), "seed {seed}");
        assert!(engine.peak_in_flight() <= ceiling as usize, "seed {seed}");
        assert!(engine.queue_length() <= QUEUE_LIMIT, "seed {seed}");
        assert!(engine.queue_length() == 0 || engine.in_flight() >= engine.depth(), "seed {seed}");
        assert!(engine.flights.is_settled(), "seed {seed}");
    }
    if rng.bool() {
        bench.engine.cancel_all(bench.now);
    }
    sent.extend(bench.send());
    while let Some(deadline) = bench.engine.poll_timeout() {
        bench.wait(deadline - bench.now);
        sent.extend(bench.send());
    }

    let mut ended = bench.ended();
    ended.sort_by_key(|&(lid, _)| lid);
    assert!(ended.iter().map(|&(lid, _)| lid).eq(1..=ids.len() as u16), "seed {seed}");
    for (lid, outcome) in ended {
        if matches!(outcome, Outcome::Answered(Reply { status: 0, .. })) {
            assert_eq!(outcome.into_path().unwrap().destination_lid, Lid(lid), "seed {seed}");
        }
    }
    assert!(bench.engine.flights.is_settled() && bench.engine.in_flight() == 0, "seed {seed}");
    let loads = bench.engine.requesters();
    assert!(loads.iter().all(|load| load.waiting == 0), "seed {seed}");
    assert_eq!(loads.iter().map(|load| load.mads_sent).sum::<u64>(), sent.len() as u64);
    assert_eq!(bench.engine.counters().mads_sent, sent.len() as u64, "seed {seed}");
    bench.engine.counters()
}
