use weft_base::settings::{Applies, Group, print};
use weft_proto::v1;

use super::{tests::load_file, *};

const FULL: &str = r#"
messaging.listen = "127.0.0.1:7461"
[listeners."a.b"]
address = "localhost:7471"
transport = "sockets"
protocol = "raw"
policy = "reject"
reason = "007"
backlog = 8
allow = ["192.0.2.9/24", "fd00::1"]
decision_timeout = "5s"
[listeners.pod]
interface = "net1"
port = 7472
ipv6 = true
echo = true
[peers]
gpu1 = "[fd00::1]:7461"
"gpu2.example" = { address = "gpu2.example:7461", port = "mlx5_0:1" }
[sa.ports."mlx5_0:1"]
depth = 4
"#;

#[test]
fn declarations_are_printed_as_a_file_that_declares_the_same() {
    let mut settings = load_file(FULL).unwrap();
    assert_eq!(settings.adopt(load_file(print(&settings)).unwrap()), []);
    let changed = settings.adopt(load_file("messaging.listen = '127.0.0.1:7461'").unwrap());
    assert_eq!(
        Vec::from_iter(changed.iter().map(|(table, _)| *table)),
        ["peers", "sa.ports", "listeners"]
    );
}

#[test]
fn every_key_reaches_its_field() {
    let settings = load_file(FULL).unwrap();
    let (listeners, peers) = (&settings.listeners.items, &settings.messaging.peers.items);
    let expected = v1::Listener {
        name: "a.b".into(),
        address: "localhost:7471".into(),
        transports: vec![v1::Transport::Sockets.into()],
        protocol: v1::Protocol::Raw.into(),
        policy: v1::Policy::Reject.into(),
        reject_reason: "007".into(),
        backlog: 8,
        allowed_networks: vec!["192.0.2.0/24".into(), "fd00::1/128".into()],
        decision_timeout: Some(Duration::from_secs(5).into()),
        ..Default::default()
    };
    assert_eq!(listeners["a.b"].value.to_proto(), expected);
    let interface = v1::ListenerInterface { name: "net1".into(), port: 7472, ipv6: true };
    let pod = listeners["pod"].value.to_proto();
    assert_eq!((pod.interface, pod.echo), (Some(interface), true));
    assert_eq!(peers["gpu1"].value.to_proto().address, "[fd00::1]:7461");
    assert_eq!(peers["gpu2.example"].value.to_proto().port, "mlx5_0:1");
    let of_ports = settings.paths.of_ports().map(|(port, value)| format!("{port} {value}"));
    assert_eq!(Vec::from_iter(of_ports), ["mlx5_0:1 4"]);
}

#[test]
fn spelling_out_a_default_or_moving_a_line_is_no_change() {
    let mut running = load_file("listeners.a.address = '[::0]:1'").unwrap();
    let same = "\n[listeners.a]\ntransport = ['sockets', 'verbs']\naddress = ' [::]:1'\n\
                policy = 'Accept'\nallow = 'any'\nbacklog = 1024";
    assert_eq!(running.adopt(load_file(same).unwrap()), []);
    assert_eq!(running.adopt(load_file("").unwrap()), [("listeners", Applies::OnReload)]);
}

#[test]
fn a_mistake_in_a_listener_gives_its_line_and_its_cause() {
    let too_long = format!("reason = '{}'", "x".repeat(129));
    for (line, cause) in [
        ("polcy = 'reject'", "listeners.a.polcy: there is no such setting; did you mean policy?"),
        ("allowed_networks = 'any'", "did you mean allow?"),
        ("transports = 'verbs'", "did you mean transport?"),
        ("colour = 1", "this table takes address, interface"),
        ("policy = 'deny'", "expected one of accept, manual, reject"),
        ("backlog = 0", "from 1 to 65536"),
        ("allow = ['10.0.0.0/33']", "is not a network"),
        ("allow = []", "at least one network"),
        ("transport = ['verbs', 'verbs']", "listeners.a.transport: "),
        ("decision_timeout = '60s'", "to 59s 999ms"),
        ("interface = 'a/b'", "not the name of a network interface"),
        (&too_long, "is 129 bytes long"),
    ] {
        let error = load_file(format!("[listeners.a]\naddress = '[::]:1'\n{line}")).unwrap_err();
        assert!(error.starts_with("FILE:3: ") && error.contains(cause), "{line}: {error}");
    }
}

#[test]
fn a_declaration_that_is_misplaced_or_incomplete_is_refused() {
    for (text, cause) in [
        ("[listeners.a]", "the table is empty"),
        ("listeners.a.echo = true", "either address"),
        ("listeners.a.interface = 'net1'", "interface and port"),
        ("listeners.a = { address = '[::]:1', port = 1 }", "either address"),
        ("listeners.a.address = '10.0.0.256:1'", "is not valid"),
        ("listeners.'a b'.address = '[::]:1'", "name"),
        ("listeners.address = '[::]:1'", "[listeners.NAME]"),
        ("listener.a.address = '[::]:1'", "did you mean listeners.a.address?"),
        ("peer.a = 'a:1'", "did you mean peers.a?"),
        ("peers.a = 'a'", "needs a port"),
        ("peers.a = '0.0.0.0:1'", "one host"),
        ("peers.a.port = 'mlx5_0:1'", "needs an address"),
        ("peers.a = { adress = 'a:1' }", "did you mean address?"),
        ("peers.a = { address = 'a', port = 7461 }", "needs a port"),
        ("peers.a = 'a:1'", "peers need messaging.listen"),
        ("sa.ports.mlx5_0.depth = 1", "such as mlx5_0:1"),
        ("sa.ports.'a:1'.dept = 1", "did you mean depth?"),
        ("sa.port.'a:1'.depth = 1", "did you mean sa.ports.a:1.depth?"),
    ] {
        let error = load_file(format!("\n{text}")).unwrap_err();
        assert!(error.starts_with("FILE:2: ") && error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn two_listeners_cannot_have_one_address() {
    let (net1, verbs) = ("interface = 'net1', port = 1", "address = 'a:1', transport = 'verbs'");
    for (a, b, is_refused) in [
        ("address = '[::1]:1'", "address = '[0::1]:1'", true),
        ("address = '10.0.0.1:1'", "address = '0.0.0.0:1'", true),
        ("address = 'a:1'", verbs, true),
        (net1, net1, true),
        (net1, "interface = 'net2', port = 1", false),
        ("address = '10.0.0.1:1'", "address = '10.0.0.2:1'", false),
        ("address = '0.0.0.0:1'", "address = '0.0.0.0:2'", false),
        ("address = '0.0.0.0:0'", "address = '0.0.0.0:0'", false),
        ("address = 'a:1', transport = 'sockets'", verbs, false),
    ] {
        let error = load_file(format!("listeners.a = {{ {a} }}\nlisteners.b = {{ {b} }}")).err();
        let names_both = error.map(|it| it.starts_with("FILE:2: ") && it.contains("listeners.a ("));
        assert_eq!(names_both, is_refused.then_some(true), "{a} and {b}");
    }
}
