//! A path storm that lasts for as long as a test needs it.

use std::cell::Cell;

use futures_util::future::join_all;
use weft_proto::v1::SaPort;

use super::client::{Port, depth, outcome};

const CALLERS: usize = 4;

/// Takes the depth from 1 to 32 and back while callers ask for `destinations` again and again.
/// The number in flight must obey, and every query must get its path.
pub(crate) async fn change_the_depth_during_a_storm(port: Port<'_>, destinations: &[String]) {
    let (over, asked) = (Cell::new(false), Cell::new(0));
    let caller = async || {
        while !over.get() {
            let results = port.ask_sa(destinations).await;
            assert_eq!(results.iter().find(|result| outcome(result).is_err()), None);
            asked.set(asked.get() + results.len() as u64);
        }
    };
    port.set(depth(1)).await;
    let operator = async {
        for limit in [1, 32, 1] {
            port.set(depth(limit)).await;
            let answered = |port: &SaPort| port.counters.unwrap().answered;
            let enough = answered(&port.status().await) + 300;
            let at_the_limit = |port: &SaPort| {
                assert_eq!(port.depth, limit);
                assert!(port.peak_in_flight <= limit, "{port:?}");
                // Before the first send at a lower depth, older flights may still be landing.
                assert!(port.peak_in_flight == 0 || port.in_flight <= limit, "{port:?}");
                port.peak_in_flight == limit && port.queue_length > 0 && answered(port) > enough
            };
            port.until("the storm to use every credit", at_the_limit).await;
        }
        over.set(true);
    };
    tokio::join!(join_all((0..CALLERS).map(|_| caller())), operator);

    let counters = port.settled().await;
    assert_eq!((counters.queries, counters.answered), (asked.get(), asked.get()));
    assert_eq!(port.status().await.peak_in_flight, 1);
}
