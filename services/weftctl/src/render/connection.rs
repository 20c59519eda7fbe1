//! Connections, and what is sent on them.

use std::time::Duration;

use weft_proto::v1;

use super::{
    flow::timings,
    layout::{Table, fields, line, sections},
    value::{age, bytes, count, duration, nonzero, private_data, span, time, to_duration, word},
};

pub(crate) fn list(response: &v1::ListConnectionsResponse) -> String {
    let rows = response.connections.iter().map(|connection| {
        [
            ("ID", connection.id.clone()),
            ("STATE", word::<v1::ConnectionState>(connection.state)),
            ("DIRECTION", word::<v1::Direction>(connection.direction)),
            ("PEER", connection.peer_address.clone()),
            ("LISTENER", connection.listener.clone()),
            ("TRANSPORT", word::<v1::Transport>(connection.transport)),
            ("PORT", connection.port.clone()),
            (">SENT", connection.counters.map(|it| bytes(it.bytes_sent)).unwrap_or_default()),
            (
                ">RECEIVED",
                connection.counters.map(|it| bytes(it.bytes_received)).unwrap_or_default(),
            ),
            (">AGE", age(connection.create_time)),
            ("END", connection.end.as_ref().map(cause).unwrap_or_default()),
        ]
    });
    Table::from_iter(rows).list("connections", &response.next_page_token)
}

pub(crate) fn details(connection: Option<&v1::Connection>) -> String {
    let Some(connection) = connection else { return String::new() };
    let counters = connection.counters.unwrap_or_default();
    // A crash leaves no counters.
    let known = |text| if connection.counters.is_some() { text } else { "-".to_owned() };
    let mut summary = vec![
        ("Connection", connection.id.clone()),
        ("State", word::<v1::ConnectionState>(connection.state)),
        ("Why", connection.end.as_ref().map(|end| end.message.clone()).unwrap_or_default()),
        ("Direction", word::<v1::Direction>(connection.direction)),
        ("Listener", connection.listener.clone()),
        ("Transport", word::<v1::Transport>(connection.transport)),
    ];
    summary.extend(connection.fallbacks.iter().map(|fallback| {
        let transport = word::<v1::Transport>(fallback.transport);
        ("Fell back", format!("from {transport}: {}", fallback.message))
    }));
    summary.extend([
        ("Protocol", word::<v1::Protocol>(connection.protocol)),
        ("Cluster key", nonzero(connection.key_id)),
        ("Local", endpoint(&connection.local_address, connection.local_qp_number)),
        ("Peer", endpoint(&connection.peer_address, connection.peer_qp_number)),
        ("Port", connection.port.clone()),
        ("MTU", mtu(connection)),
        ("Id at peer", connection.peer_connection_id.clone()),
        ("Client id", nonzero(connection.client_id)),
        ("Private data", private_data(&connection.private_data)),
        ("Sent", known(traffic(counters.messages_sent, counters.bytes_sent))),
        ("Received", known(traffic(counters.messages_received, counters.bytes_received))),
        ("Read by RDMA", nonzero(counters.messages_fetched)),
        ("Puts", accesses(counters.puts, counters.bytes_put)),
        ("Gets", accesses(counters.gets, counters.bytes_got)),
        ("Atomics", nonzero(counters.atomics)),
        ("Denied", nonzero(counters.accesses_denied)),
        ("Queued", nonzero(counters.messages_queued)),
        ("Unsent", nonzero(counters.messages_unsent)),
        ("Unread", nonzero(counters.messages_unread)),
        ("Credit stalls", nonzero(counters.credit_stalls)),
        ("Timing", if connection.timing { "on".to_owned() } else { String::new() }),
        ("Created", time(connection.create_time)),
        ("Established", time(connection.establish_time)),
        ("Ended", time(connection.end_time)),
    ]);
    sections([fields(summary), setup(&connection.setup_steps), timings(&connection.timings)])
}

pub(crate) fn closed(response: &v1::CloseConnectionResponse) -> String {
    let Some(connection) = &response.connection else { return String::new() };
    let v1::Connection { id, end, .. } = connection;
    match end {
        Some(end) if end.cause() != v1::EndCause::Closed => {
            line(format!("Connection {id} has ended: {}", end.message))
        }
        _ => line(format!("Closed connection {id}.")),
    }
}

pub(crate) fn discarded(response: &v1::DiscardUnreadMessagesResponse) -> String {
    let messages = count(response.messages, "unread message");
    line(format!("Discarded {messages} of {}.", count(response.connections, "connection")))
}

pub(crate) fn sent(length: u64) -> String {
    line(format!("Sent {}.", count(length, "byte")))
}

fn cause(end: &v1::ConnectionEnd) -> String {
    let cause = word::<v1::EndCause>(end.cause);
    match end.reject_cause {
        0 => cause,
        detail => format!("{cause} ({})", word::<v1::RejectCause>(detail)),
    }
}

fn endpoint(address: &str, qp_number: u32) -> String {
    match qp_number {
        0 => address.to_owned(),
        _ => format!("{address}, queue pair {qp_number:#08x}"),
    }
}

fn mtu(connection: &v1::Connection) -> String {
    match (connection.path_mtu, connection.local_mtu, connection.peer_mtu) {
        (path, local @ 1.., peer @ 1..) if local != peer => {
            format!("{path}; the two ends differ: {local} here, {peer} at the peer")
        }
        (path, ..) => nonzero(path),
    }
}

fn traffic(messages: u64, size: u64) -> String {
    format!("{}, {}", count(messages, "message"), bytes(size))
}

fn accesses(number: u64, size: u64) -> String {
    if number == 0 { String::new() } else { format!("{number}, {}", bytes(size)) }
}

fn setup(steps: &[v1::SetupStep]) -> String {
    let total = steps.iter().filter_map(|step| to_duration(step.duration?));
    let total = duration(total.fold(Duration::ZERO, Duration::saturating_add));
    let total = (steps.len() > 1).then(|| ["total".to_owned(), String::new(), total]);
    let rows = steps.iter().map(|step| {
        let kind = word::<v1::SetupStepKind>(step.kind);
        [kind, word::<v1::Transport>(step.transport), span(step.duration)]
    });
    Table::new(["SET-UP STEP", "TRANSPORT", ">TIME"], rows.chain(total)).text()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_that_are_not_known_are_not_shown_as_zero() {
        let crashed = v1::Connection { id: "3-17".into(), ..Default::default() };
        let text = details(Some(&crashed));
        assert!(text.contains("Sent        -\nReceived    -\n"), "{text}");
        let all = v1::ListConnectionsResponse { connections: vec![crashed], ..Default::default() };
        assert!(!list(&all).contains("0B"));
    }

    #[test]
    fn details_tell_the_whole_story() {
        let connection = serde_json::from_str(
            r#"{
                "id": "3-17", "state": "CONNECTION_STATE_FAILED", "transport": "TRANSPORT_VERBS",
                "fallbacks": [{"transport": "TRANSPORT_SOCKETS", "message": "nobody listens"}],
                "peerAddress": "192.0.2.2:7471", "port": "mlx5_0:1",
                "localAddress": "192.0.2.1:40000", "localQpNumber": 427,
                "pathMtu": 1024, "localMtu": 4096, "peerMtu": 1024,
                "counters": {"messagesSent": "1", "bytesSent": "2048"},
                "setupSteps": [
                    {"kind": "SETUP_STEP_KIND_TCP_CONNECT", "transport": "TRANSPORT_SOCKETS", "duration": "0.000250s"},
                    {"kind": "SETUP_STEP_KIND_REQUEST", "transport": "TRANSPORT_VERBS", "duration": "0.012s"}
                ],
                "end": {"cause": "END_CAUSE_REJECTED", "message": "rejected: go\u001b[2J"}
            }"#,
        );
        let expected = r"Connection  3-17
State       failed
Why         rejected: go\u{1b}[2J
Transport   verbs
Fell back   from sockets: nobody listens
Local       192.0.2.1:40000, queue pair 0x0001ab
Peer        192.0.2.2:7471
Port        mlx5_0:1
MTU         1024; the two ends differ: 4096 here, 1024 at the peer
Sent        1 message, 2KiB
Received    0 messages, 0B

SET-UP STEP  TRANSPORT    TIME
tcp connect  sockets     250µs
request      verbs        12ms
total        -          12.2ms
";
        assert_eq!(details(Some(&connection.unwrap())), expected);
    }
}
