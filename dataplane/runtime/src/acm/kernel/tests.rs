//! No lab has IPoIB, so these tests use Ethernet, and derive GIDs from its addresses.

use std::{
    env,
    process::{Command, Stdio},
};

use nix::libc;

use super::*;
use crate::{
    acm::{AddressFile, HostsFile, Names},
    sa::{Config, Sa},
};

const INSIDE: &str = "WEFT_TEST_IN_NAMESPACE";

/// The neighbour has a namespace of its own.
const NETWORK: &str = "
    mount -t tmpfs tmpfs /run
    ip netns add peer
    ip link add name near address 02:00:00:00:00:01 type veth peer name far netns peer
    ip link set lo up && ip link set near up
    ip address add 192.0.2.1/24 dev near && ip address add fd00::1/64 dev near nodad
    ip route add 198.51.100.0/24 via 192.0.2.2
    ip -n peer link set far address 02:00:00:00:00:02 up
    ip -n peer address add 192.0.2.2/24 dev far && ip -n peer address add fd00::2/64 dev far nodad
    printf '192.0.2.2 peer\n192.0.2.77 listed\n' >/run/hosts && mount --bind /run/hosts /etc/hosts";

const ETHERNET: LinkLayer = LinkLayer {
    hardware_type: libc::ARPHRD_ETHER,
    gid: |address| Some(gid(*<&[u8; 6]>::try_from(address).ok()?.last()?)),
    pkey: |_| Some(PKey::DEFAULT),
};

fn gid(last: u8) -> Gid {
    Gid((0xfe80 << 112 | u128::from(last)).to_be_bytes())
}

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// Runs this test again in new namespaces. True once it is inside them.
fn enter_namespaces() -> bool {
    if env::var_os(INSIDE).is_some() {
        shell(NETWORK);
        return true;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--net", "--mount"]).arg(env::current_exe().unwrap());
    unshare.args(["--ignored", "--exact", &test]).env(INSIDE, "1").stderr(Stdio::inherit());
    let output = String::from_utf8(unshare.output().unwrap().stdout).unwrap();
    assert!(output.contains("1 passed"), "{output}");
    false
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn in_a_namespace_a_neighbour_is_solicited_kept_and_followed_when_it_moves() {
    if !enter_namespaces() {
        return;
    }
    let kernel = Kernel::new(ETHERNET);
    let ip = |text: &str| text.parse::<IpAddr>().unwrap();
    for (own, peer) in [(ip("192.0.2.1"), ip("192.0.2.2")), (ip("fd00::1"), ip("fd00::2"))] {
        assert_eq!(kernel.route(peer, None).await.unwrap().source, own);
        assert_eq!(kernel.gid(own, None).await, Ok(gid(1)));
        assert_eq!(kernel.gid(peer, Some(own)).await, Ok(gid(2)));
    }
    // A late notification about the new link may clear the cache, but not repeatedly.
    let peer = ip("192.0.2.2");
    let mut kept = None;
    for _ in 0..100 {
        kept = kept.or(futures_util::FutureExt::now_or_never(kernel.gid(peer, None)));
        kernel.gid(peer, None).await.unwrap();
    }
    assert_eq!(kept, Some(Ok(gid(2))));

    shell("ip neighbour replace 192.0.2.2 dev near lladdr 02:00:00:00:00:07 nud reachable");
    assert_eq!(kernel.gid(peer, None).await, Ok(gid(7)));
    shell("ip -n peer link set far address 02:00:00:00:00:08 && ip neighbour flush dev near");
    assert_eq!(kernel.gid(peer, None).await, Ok(gid(8)));
    shell("ip link set near address 02:00:00:00:00:09");
    assert_eq!(kernel.gid(ip("192.0.2.1"), None).await, Ok(gid(9)));
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn in_a_namespace_names_go_through_the_resolver_and_failures_say_what_was_tried() {
    if !enter_namespaces() {
        return;
    }
    let sa = Sa::start(Config { simulated_hosts: Some(1), ..Config::default() }).unwrap();
    let without_ipoib = Names::default().gid(&sa, "peer").await.unwrap_err();
    assert_eq!(
        without_ipoib.to_string(),
        "no hosts file gives the GID of peer, and this node has no IPoIB interface"
    );

    let names = Names::through(Kernel::new(ETHERNET));
    names.replace(HostsFile::read(&b"192.0.2.77 fe80::4d"[..]).unwrap(), AddressFile::default());
    assert_eq!(names.gid(&sa, "PEER").await, Ok(gid(2)));
    assert_eq!(names.gid(&sa, "listed").await, Ok(gid(77)));
    for (address, cause) in [
        ("198.51.100.1", "it is behind a router"),
        ("203.0.113.1", "unreachable"),
        ("192.0.2.255", "it is not the address of another host"),
        ("192.0.2.3", "192.0.2.3 does not answer"),
        ("nobody.invalid", "the system's resolver"),
    ] {
        let error = names.gid(&sa, address).await.unwrap_err().to_string();
        assert!(error.contains("is not in the hosts file") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_neighbour_with_a_20_byte_address_gives_its_gid() {
    let wanted: Gid = "fe80::2:c903:1:5e2b".parse().unwrap();
    let message = |state: u16| {
        let ndmsg =
            [&[2, 0, 0, 0][..], &7u32.to_ne_bytes(), &state.to_ne_bytes(), &[0, 1]].concat();
        let header = |length: u16, kind: u16| [length.to_ne_bytes(), kind.to_ne_bytes()].concat();
        let destination = [header(8, libc::NDA_DST), vec![10, 0, 0, 2]].concat();
        let address = [header(24, libc::NDA_LLADDR), vec![0x80, 0, 2, 8], wanted.0.into()].concat();
        [ndmsg, destination, address].concat()
    };
    for (state, needs_traffic) in [(libc::NUD_REACHABLE, false), (libc::NUD_STALE, true)] {
        let neighbour = route::Neighbour::parse(&message(state)).unwrap();
        assert_eq!((Kernel::default().layer.gid)(&neighbour.hardware_address), Some(wanted));
        assert_eq!(neighbour.needs_traffic, needs_traffic);
    }
}
