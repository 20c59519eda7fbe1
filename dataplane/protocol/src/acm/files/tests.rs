use std::{fmt::Debug, io::BufReader, time::Duration};

use super::*;
use crate::sa::{Gid, Lid, PKey};

const OPTIONS: &str = "timeout 100\nserver_mode loop\nsa_depth 4\ntimeout 500\nroute_timeout -1\n";
const ADDRESSES: &str = "gpu1 mlx5_0 1 default\n10.0.0.1 mlx5_1 2 0x8001\ngpu1-b mlx5_1 2 7fff\n";
const HOSTS: &str = "gpu2 fe80::9\n10.0.0.2 fe80::a2\nfd00::2 fe80::a3\ngpu2 fe80::a1\n";
const ROUTES: &str = "Switch 0x00000000000000f1, base LID 1, LMC 0, port 0\n\
    0x0002 : 0 : 4 : 3\n\
    Channel Adapter 0x00000000000000a1, base LID 2, LMC 0, port 1\n\
    0x0001 : 1 : 4 : 3\n0x0002 : 0 : 5 : 16\n0x0003 : UNREACHABLE\n0x0009 : 0 : 4 : 3\n\
    Router 0x00000000000000b1, base LID 3, LMC 0, port 1\n";

fn gid(text: &str) -> Gid {
    text.parse().unwrap()
}

/// Reads one byte at a time, so that every line ending is split across reads.
fn slowly(bytes: &[u8]) -> BufReader<&[u8]> {
    BufReader::with_capacity(1, bytes)
}

fn routes(bytes: &[u8]) -> Result<RouteFile, FileError> {
    RouteFile::read(slowly(bytes), &[gid("fe80::a1")])
}

fn assert_reads_alike<T: PartialEq + Debug>(
    clean: &str,
    read: impl Fn(&[u8]) -> Result<T, FileError>,
) {
    let latin_1 = clean.lines().flat_map(|line| [line.as_bytes(), b" # caf\xe9\n"].concat());
    for odd in [
        clean.replace('\n', "\r\n").into_bytes(),
        clean.replace(' ', "\t").into(),
        clean.replace(' ', " \u{a0} ").replace('\n', "  \n\t").into(),
        clean.replace('\n', "# why\n").into(),
        clean.replace('\n', " ; why\n").into(),
        clean.to_uppercase().into(),
        clean.trim_end().into(),
        format!("\u{feff}{clean}\n   # indented\n;other\n\n").into(),
        latin_1.collect(),
    ] {
        assert_eq!(read(&odd), Ok(read(clean.as_bytes()).unwrap()), "{}", odd.escape_ascii());
    }
    let utf_16: Vec<_> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read(&utf_16).unwrap_err().line, 1);
}

#[test]
fn each_file_reads_the_same_from_any_editor() {
    assert_reads_alike(OPTIONS, |bytes| OptionsFile::read(slowly(bytes)));
    assert_reads_alike(ADDRESSES, |bytes| AddressFile::read(slowly(bytes)));
    assert_reads_alike(HOSTS, |bytes| HostsFile::read(slowly(bytes)));
    assert_reads_alike(ROUTES, routes);
}

#[test]
fn the_last_line_for_an_option_or_a_host_wins() {
    let options = OptionsFile::read(OPTIONS.as_bytes()).unwrap();
    assert_eq!(options.timeout, Some(Given { line: 4, value: Duration::from_millis(500) }));
    assert_eq!(options.tcp_port, Some(Given { line: 2, value: 6125 }));
    assert_eq!(options.route_timeout, Some(Given { line: 5, value: None }));

    let hosts = HostsFile::read(HOSTS.as_bytes()).unwrap();
    for (address, found) in
        [("GPU2", "fe80::a1"), ("10.0.0.2", "fe80::a2"), ("fd00::2", "fe80::a3")]
    {
        assert_eq!(hosts.gid(&address.parse().unwrap()), Some(gid(found)));
    }
}

#[test]
fn an_option_without_meaning_gets_one_notice() {
    let text = "min_mtu 2048\ncolour blue\nMIN_MTU 4096\naddr_data_file /a\nserver_mode open";
    let notices = OptionsFile::read(text.as_bytes()).unwrap().notices;
    let starts = [(2, "\"colour\" is not"), (3, "min_mtu has no"), (4, "addr_data"), (5, "server")];
    assert_eq!(notices.len(), starts.len(), "{notices:?}");
    for (notice, (line, start)) in notices.iter().zip(starts) {
        assert!(notice.line == line && notice.value.starts_with(start), "{notice:?}");
    }
}

#[test]
fn a_misspelt_option_suggests_the_right_one() {
    for (line, end) in [
        ("sa_detph 8", "did you mean sa_depth?"),
        ("route-preload none", "did you mean route_preload?"),
        ("loglevel 1", "did you mean log_level?"),
        ("colour blue", "is ignored"),
    ] {
        let notices = OptionsFile::read(line.as_bytes()).unwrap().notices;
        assert!(notices[0].value.ends_with(end), "{notices:?}");
    }
}

#[test]
fn a_local_address_has_a_port_and_a_hexadecimal_pkey() {
    let mut file = AddressFile::read(ADDRESSES.as_bytes()).unwrap();
    let port = "MLX5_1:2".parse().unwrap();
    let read: Vec<_> = file.entries().iter().map(|own| (own.is_on(&port), own.pkey)).collect();
    assert_eq!(read, [(false, None), (true, Some(PKey(0x8001))), (true, Some(PKey(0x7fff)))]);
    assert_eq!((file.remove_ip_addresses(), file.entries().len()), (1, 2));
}

#[test]
fn routes_come_from_the_ports_own_section_and_gids_from_the_headers() {
    let (file, own) = (routes(ROUTES.as_bytes()).unwrap(), gid("fec0::a1"));
    let paths = file.paths(own, Lid(2), PKey::DEFAULT).unwrap();
    let rows = paths.iter().map(|path| {
        (path.destination_gid, path.destination_lid.0, path.service_level, path.mtu_code)
    });
    assert_eq!(rows.collect::<Vec<_>>(), [(gid("fec0::f1"), 1, 1, 4), (own, 2, 0, 5)]);
    assert_eq!(file.paths(own, Lid(3), PKey::DEFAULT), None);
    assert_eq!(file.paths(gid("fe80::f1"), Lid(1), PKey::DEFAULT), None);
}

#[test]
fn a_nodes_description_in_a_route_file_may_be_in_any_encoding() {
    let (header, rest) = ROUTES.split_once('\n').unwrap();
    let described = [header.as_bytes(), b" \"caf\xe9\"\n", rest.as_bytes()].concat();
    assert_eq!(routes(&described), Ok(routes(ROUTES.as_bytes()).unwrap()));
}

#[test]
fn a_bad_line_gets_its_number_and_its_cause() {
    type Read = fn(&[u8]) -> Option<FileError>;
    let options: Read = |bytes| OptionsFile::read(bytes).err();
    let addresses: Read = |bytes| AddressFile::read(bytes).err();
    let hosts: Read = |bytes| HostsFile::read(bytes).err();
    let routes: Read = |bytes| routes(bytes).err();
    let long = "x".repeat(70_000);
    for (read, line, cause) in [
        (options, "timeout 2s", "timeout: expected milliseconds"),
        (options, "timeout=2000", "expected `NAME VALUE`"),
        (options, "sa_depth", "sa_depth: expected a number, from 1"),
        (options, "server_port 70000", "a port from 1 to 65535"),
        (options, "server_mode tcp", "one of unix, loop, open"),
        (options, "route_timeout -2", "minutes, or -1"),
        (options, "t\0i\0", "expected `NAME VALUE`"),
        (addresses, "gpu1 mlx5_0 1", "expected `ADDRESS DEVICE PORT PKEY`"),
        (addresses, "gpu1 mlx5_0 0 default", "a port from 1 to 255"),
        (addresses, "gpu1 mlx5_0 1 0x18001", "a P_Key in hexadecimal"),
        (hosts, "gpu1 0x0002c903", "a GID is written like"),
        (hosts, "10.0.0.256 fe80::1", "not a valid IP address"),
        (hosts, "gpu1;fe80::1", "expected `ADDRESS GID`"),
        (hosts, &long, "longer than 64 KiB"),
        (routes, "0x0001 : 0 : 4 : 3", "before the first section"),
        (routes, "Channel Adapter 0xa1, LID 2", "expected `Channel Adapter 0xGUID"),
    ] {
        let error = read(format!("# first\r\n\r\n{line}\r\n").as_bytes()).unwrap();
        assert!(error.line == 3 && error.cause.contains(cause), "{cause}: {error}");
    }
    assert_eq!(hosts(b"\ncaf\xe9 fe80::1").unwrap().to_string(), "line 2: the text is not UTF-8");
    for (line, cause) in [
        ("0x0001 : 0 : 2048 : 3", "an MTU code from 1 to 5"),
        ("0x0001 : 0 : 4", "expected `LID : SL : MTU : RATE`"),
        ("Switch 0xf2, base LID 1", "gives LID 1 to another port"),
    ] {
        let error = routes(format!("{ROUTES}{line}").as_bytes()).unwrap();
        assert!(error.line == 9 && error.cause.contains(cause), "{cause}: {error}");
    }
}
