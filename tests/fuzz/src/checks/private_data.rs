//! A connection's request and reply: rdma_cm's private data, and the greeting on TCP.

use std::time::{Duration, Instant};

use weft_protocol::{
    Id, Protocol, TraceContext, Transport,
    endpoint::{Config, Endpoint, ReceiveBudget, Signal},
    handshake::{MAX_PRIVATE_DATA, REPLY_LEN, REQUEST_LEN, RejectCause, Rejection, Reply, Request},
};

use super::credentials;

/// What rdma_cm pads an accept's private data to.
const ACCEPT_LEN: usize = 196;

pub(super) fn check(input: &[u8]) {
    let (request, reply) = (Request::decode(input), Reply::decode(input));
    assert!(request.is_err() || !Request::is_incomplete(input));
    assert!(reply.is_err() || !Reply::is_incomplete(input));
    let mut padded = input.to_vec();
    padded.resize(ACCEPT_LEN, 0);

    if let Ok(request) = &request {
        assert!(request.private_data.len() <= MAX_PRIVATE_DATA);
        assert!((0..REQUEST_LEN).all(|length| Request::is_incomplete(&input[..length])));
        assert_eq!(Request::decode(&padded).as_ref(), Ok(request));
        assert_eq!(Request::decode(&request.encode()).as_ref(), Ok(request));
    }
    if let Ok(reply) = &reply {
        assert!((0..REPLY_LEN).all(|length| Reply::is_incomplete(&input[..length])));
        assert_eq!(Reply::decode(&padded).as_ref(), Ok(reply));
        // Mending a reason that is not UTF-8 can make it too long, so it may change once.
        let again = Reply::decode(&reply.encode()).unwrap();
        let verdict = |reply: &Reply| (reply.id, reply.rejection.as_ref().map(|it| it.cause));
        assert_eq!(verdict(&again), verdict(reply));
        assert_eq!(Reply::decode(&again.encode()), Ok(again));
    }

    for has_key in [false, true] {
        let accepts =
            |reply: &Reply| reply.rejection.is_none() && reply.challenge.is_some() == has_key;
        assert_eq!(goes_on(Signal::Answered(input), has_key), reply.as_ref().is_ok_and(accepts));
        assert!(!goes_on(Signal::Refused(input), has_key));
    }
}

/// Whether a client goes on to establish its connection after this answer.
fn goes_on(answer: Signal<'_>, has_key: bool) -> bool {
    let (now, timeout) = (Instant::now(), Duration::from_secs(1));
    let config =
        Config { credentials: has_key.then(credentials), ..ReceiveBudget::new(0, 0).into() };
    let mut client =
        Endpoint::connect(now, Protocol::Weft, (Transport::Verbs, &[]), timeout, config);
    for signal in [Signal::AddressResolved, Signal::Reached, answer] {
        client.handle_signal(now, signal);
    }
    client.end().is_none()
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let trace = Some(TraceContext { trace_id: [1; 16], span_id: [2; 8], sampled: true });
    let full = Request { trace, private_data: b"job-7".into(), keyed: true, ..Request::default() };
    let rejection = Rejection::new(RejectCause::Operator, "arrêt for repair");
    let reject = Reply::rejecting(Id { run: 1, sequence: 2 }, rejection);
    let decision_time = Some(Duration::from_millis(3));
    let accept = Reply { rejection: None, decision_time, ..reject.clone() };
    let keyed = Reply { challenge: Some(credentials().challenge()), ..accept.clone() };
    let requests = [Request::default(), full].map(|request| request.encode().to_vec());
    let replies = [reject, accept, keyed].map(|reply| reply.encode().to_vec());
    requests.into_iter().chain(replies).collect()
}
