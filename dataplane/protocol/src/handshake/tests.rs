use super::*;

const ID: Id = Id { run: 2, sequence: 0x0107 };

#[test]
fn features_and_the_challenge_have_their_documented_bytes() {
    let request = Request { keyed: true, one_way: true, ..Request::default() };
    assert_eq!(request.encode()[5], 22);
    assert_eq!(Request::decode(&request.encode()), Ok(request));

    let challenge = Some(Challenge { nonce: [9; 16], key_ids: [3, 0] });
    let reply = Reply { id: ID, rejection: None, challenge, decision_time: None };
    let bytes = reply.encode();
    assert_eq!(
        (&bytes[5..8], &bytes[20..36], &bytes[36..38]),
        (&[6, 0, 0][..], &[9; 16][..], &[3, 0][..])
    );
    assert_eq!(Reply::decode(&bytes), Ok(reply));
}

#[test]
fn a_request_has_its_documented_bytes() {
    let trace = TraceContext { trace_id: [0xaa; 16], span_id: [0xbb; 8], sampled: true };
    let request = Request {
        client_id: 0x0102,
        trace: Some(trace),
        private_data: b"job\0".to_vec(),
        ..Request::default()
    };
    let expected = [
        b"WFTQ\x01\x03\x04\x00".as_slice(),
        &[0, 0, 0, 0, 0, 0, 1, 2],
        &[0xaa; 16],
        &[0xbb; 8],
        b"job",
        &[0; 13],
    ];
    assert_eq!(request.encode().as_slice(), expected.concat());
    assert_eq!(Request::decode(&request.encode()), Ok(request));
    assert_eq!(Request::decode(&Request::default().encode()), Ok(Request::default()));
}

#[test]
fn a_reply_has_its_documented_bytes() {
    let reply = Reply::rejecting(ID, Rejection::new(RejectCause::Policy, "no"));
    let expected = [
        b"WFTR\x01\x00\x02\x02".as_slice(),
        &[0, 0, 0, 2],
        &[0, 0, 0, 0, 0, 0, 1, 7],
        b"no",
        &[0; 126],
    ];
    assert_eq!(reply.encode().as_slice(), expected.concat());
}

#[test]
fn a_reason_is_read_back_exactly_however_it_is_padded() {
    for reason in ["", "ends in zeros\0\0", " spaces ", &"é".repeat(MAX_REASON / 2)] {
        let reply = Reply::rejecting(ID, Rejection::new(RejectCause::Operator, reason));
        let mut bytes = reply.encode().to_vec();
        bytes.resize(196, 0);
        assert_eq!(Reply::decode(&bytes), Ok(reply));
    }
}

#[test]
fn the_decisions_time_is_at_the_end_unless_the_reason_needs_the_room() {
    let time = Some(Duration::from_micros(0x0102_0304));
    let reply = |length| {
        let rejection = Rejection::new(RejectCause::Operator, "x".repeat(length));
        Reply { decision_time: time, ..Reply::rejecting(ID, rejection) }
    };
    let bytes = reply(124).encode();
    assert_eq!((bytes[5], &bytes[143..]), (8, &b"x\x01\x02\x03\x04"[..]));
    assert_eq!(Reply::decode(&bytes), Ok(reply(124)));
    assert_eq!(
        Reply::decode(&reply(125).encode()),
        Ok(Reply { decision_time: None, ..reply(125) })
    );
}

#[test]
fn an_unknown_cause_is_still_a_reject() {
    let mut bytes =
        Reply { id: ID, rejection: None, challenge: None, decision_time: None }.encode();
    bytes[6] = 99;
    assert_eq!(Reply::decode(&bytes).unwrap().rejection, Some(RejectCause::Unknown.into()));
}

#[test]
fn foreign_and_damaged_bytes_are_told_apart() {
    let request = Request::default().encode();
    assert_eq!(Request::decode(&[0; REQUEST_LEN]), Err(HandshakeError::Foreign));
    assert_eq!(Reply::decode(&request), Err(HandshakeError::Foreign));
    assert_eq!(Request::decode(b"WFTQ\x02"), Err(HandshakeError::Version(2)));
    assert_eq!(Request::decode(&request[..55]), Err(HandshakeError::Malformed));
    let mut overlong = request;
    overlong[6] = 17;
    assert_eq!(Request::decode(&overlong), Err(HandshakeError::Malformed));
}

#[test]
fn a_foreign_stream_is_recognised_at_its_first_wrong_byte() {
    assert!(Request::is_incomplete(b"") && Request::is_incomplete(b"WFTQ\x01"));
    assert!(!Request::is_incomplete(b"G") && !Reply::is_incomplete(b"WFTQ"));
}
