//! A program's own code runs between the worker's turns, never inside a transport's event handling.

use weft::*;

use crate::harness::in_time;

/// Each decision changes what a transport would be in the middle of, had it run the code itself.
#[tokio::test]
async fn code_that_a_request_wakes_may_decide_it_or_close_its_listener() {
    let worker = Worker::start(WorkerConfig::default()).unwrap();
    let job = worker.run(async |node| {
        let mut options = ListenerOptions::new("manual", "127.0.0.1:0".parse().unwrap());
        (options.transports, options.rules.policy) = (vec![Transport::Sockets], Policy::Manual);
        let mut target = ConnectOptions::new(node.listen(options).unwrap().address);
        target.transports = vec![Transport::Sockets];

        let mut events = node.events();
        let mut next_request = async || loop {
            if let Event::RequestPending(request) = events.next().await.unwrap().unwrap() {
                return request.id;
            }
        };
        let clients = [(); 3].map(|()| node.connect(target.clone()).unwrap());
        let _accepted = node.accept(next_request().await).unwrap();
        node.reject(next_request().await, "no").unwrap();
        next_request().await;
        let counters = node.close_listener("manual").unwrap().counters;
        assert_eq!((counters.accepted, counters.rejected, counters.pending), (1, 2, 0));

        let mut causes = Vec::new();
        for client in clients {
            if client.established().await.is_err() {
                causes.push(client.ended().await.rejection().unwrap().cause);
            }
        }
        causes.sort();
        assert_eq!(causes, [RejectCause::Operator, RejectCause::ListenerClosed]);
    });
    in_time("the decisions", job).await.unwrap();
}
