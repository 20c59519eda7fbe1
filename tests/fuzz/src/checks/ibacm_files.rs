//! ibacm's four files.
//!
//! The result is the same from any editor and for any size of read. An error names a line that
//! exists, and neither it nor a notice can steer a terminal.

use std::{
    fmt::Debug,
    io::{BufRead, BufReader},
};

use weft_protocol::{
    acm::files::{AddressFile, FileError, HostsFile, OptionsFile, RouteFile},
    sa::{Gid, Lid, PKey, PathRecord},
};

const MARK: &[u8] = "\u{feff}".as_bytes();
const OWN: Gid = Gid((0xfe80_u128 << 112 | 0xa1).to_be_bytes());

pub(super) fn check(input: &[u8]) {
    read_alike(input, |source| HostsFile::read(source));
    read_alike(input, |source| AddressFile::read(source));
    if let Some(options) = read_alike(input, |source| OptionsFile::read(source)) {
        assert!(options.notices.iter().all(|notice| !notice.value.contains(char::is_control)));
    }
    let routes = read_alike(input, |source| RouteFile::read(source, &[OWN]));
    for path in
        routes.and_then(|routes| routes.paths(OWN, Lid(2), PKey::DEFAULT)).unwrap_or_default()
    {
        assert!(
            path.mtu().is_some() && (Lid(1)..=Lid::MAX_UNICAST).contains(&path.destination_lid)
        );
        assert_eq!(PathRecord::from_bytes(&path.to_bytes()), Some(path));
    }
}

fn read_alike<T: PartialEq + Debug>(
    input: &[u8],
    read: fn(&mut dyn BufRead) -> Result<T, FileError>,
) -> Option<T> {
    let result = read(&mut &*input);
    let mut saved = input.to_vec();
    if !input.contains(&b'\r') && !input.starts_with(MARK) {
        let lines: Vec<_> = input.split(|&byte| byte == b'\n').collect();
        saved = [MARK, &lines.join(&b"\r\n"[..])].concat();
    }
    assert_eq!(read(&mut BufReader::with_capacity(1 + input.len() % 7, &saved[..])), result);
    if let Err(error) = &result {
        let lines = input.split(|&byte| byte == b'\n').count();
        assert!(
            (1..=lines).contains(&error.line) && !error.cause.contains(char::is_control),
            "{error}"
        );
    }
    result.ok()
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let files = [
        "# options\ntimeout 2000\nretries 2\nsa_depth 8\nroute_timeout -1\nlog_level 0\n",
        "server_mode open\nserver_port 6125\nacme_plus_kernel_only yes\nsupport_ips_in_addr_cfg 1\n",
        "addr_preload acm_hosts\nroute_preload opensm_full_v1\nroute_data_file /a ; why\n",
        "gpu1 mlx5_0 1 default\n192.0.2.1 mlx5_1 2 0x8001\nfd00::1 mlx5_1 2 7fff\n",
        "gpu2 fe80::9\r\n192.0.2.2 0xfe8000000000000000000000000000a2\r\n",
        "Switch 0x00000000000000f1, base LID 1, LMC 0, port 0\n0x0002 : 0 : 4 : 3\n\
         Channel Adapter 0x00000000000000a1, base LID 2, LMC 0, port 1\n\
         0x0001 : 1 : 4 : 3\n0x0002 : 0 : 5 : 16\n0x0003 : UNREACHABLE\n",
    ];
    files.map(Vec::from).into()
}
