use super::{remote::put, *};
use crate::endpoint::memory::Rights;

const OLD: &str = "1 0123456789abcdef0123456789abcdef\n";
const NEW: &str = "2 fedcba9876543210fedcba9876543210\n";
const FORGED: &str = "1 ffffffffffffffffffffffffffffffff\n";

fn keyed(keys: &str, nonce: u8) -> Config {
    let credentials = keys.parse().ok().map(|keys| Credentials {
        keys,
        nonce: [nonce; 16],
        allow_keyless: false,
    });
    Config { credentials, ..large_budget().into() }
}

fn answered(client: Config, server: Config) -> Pair {
    Pair::configured(Transport::Sockets, client, server)
}

#[test]
fn two_ends_prove_the_newest_key_that_they_share() {
    let both = &[OLD, NEW].concat();
    for (client, server, id) in [(OLD, OLD, 1), (both, OLD, 1), (NEW, both, 2), (both, both, 2)] {
        let mut pair = answered(keyed(client, 1), keyed(server, 2));
        pair.server.endpoint.send(5, "early".into()).unwrap();
        pair.run();
        for endpoint in [&pair.client.endpoint, &pair.server.endpoint] {
            let last_step = endpoint.setup().steps.last().unwrap().kind;
            assert_eq!((endpoint.setup().key_id, last_step), (Some(id), StepKind::Authenticate));
        }
        assert_eq!(pair.client.take(5.into()).unwrap().payload, "early");
    }
}

#[test]
fn with_a_wrong_key_nothing_flows_and_both_ends_know_why() {
    for (client, why) in [(FORGED, "another secret"), (NEW, "keys")] {
        let mut pair = answered(keyed(client, 1), keyed(OLD, 2));
        let region = pair.grant(1, Rights::ALL);
        pair.post(put(0, "x"));
        pair.server.endpoint.send(0, "secret".into()).unwrap();
        pair.run();
        for endpoint in [&pair.client.endpoint, &pair.server.endpoint] {
            let end = endpoint.end().unwrap();
            assert!(end.cause() == EndCause::WrongKey && end.to_string().contains(why), "{end}");
            assert_eq!(endpoint.counters().messages_sent, 0);
        }
        assert_eq!(region.read(0, 1).unwrap()[0], 0);
    }
}

#[test]
fn a_listener_without_a_key_will_do_only_if_that_is_allowed() {
    assert_eq!(answered(keyed(OLD, 1), keyed("", 2)).causes().0, Some(EndCause::WrongKey));
    let mut lenient = keyed(OLD, 1);
    lenient.credentials.as_mut().unwrap().allow_keyless = true;
    let client = answered(lenient, keyed("", 2)).client.endpoint;
    assert_eq!((client.state(), client.setup().key_id), (State::Established, None));
}

#[test]
fn a_proof_holds_for_one_challenge_and_one_role() {
    let mut first = answered(keyed(OLD, 1), keyed(OLD, 2));
    let proof = next_bytes(&mut first.client.endpoint, first.now);
    first.client.endpoint.handle_bytes(first.now, &proof);
    assert_eq!(cause(&first.client.endpoint), Some(EndCause::WrongKey), "a reflection");

    let Pair { server: Side { endpoint: mut server, .. }, now, .. } =
        answered(keyed(OLD, 1), keyed(OLD, 3));
    server.handle_bytes(now, &proof);
    assert_eq!(next_bytes(&mut server, now), [0; 49][..], "a replay learns nothing");
    server.handle_bytes(now, &proof);
    assert!(server.state() == State::Connecting && server.poll_frame(now).is_none());
    server.handle_timeout(server.poll_timeout().unwrap());
    assert_eq!(cause(&server), Some(EndCause::WrongKey));
}
