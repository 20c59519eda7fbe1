//! ibacm's options, as settings.

use std::fs;

use weft_base::settings::Group;

use super::*;

/// The settings that differ from the defaults, and the notices. The file is called FILE.
fn load(options: &str, flags: &[(&str, &str)]) -> Result<Vec<String>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, options).unwrap();
    let path = file.path().to_str().unwrap();
    let flags = [&[("acm.options", path), ("acm.socket", "/s")], flags].concat();
    let (settings, files) =
        super::load(&Sources::of_flags(&flags)).map_err(|e| e.to_string().replace(path, "FILE"))?;
    let rows = settings.rows().into_iter().filter(|s| matches!(s.source, Source::Imported(_)));
    let values = rows.map(|row| format!("{} = {}", row.key, row.input));
    Ok(values.chain(files.notices.iter().map(|notice| notice.replace(path, "FILE"))).collect())
}

#[test]
fn each_option_becomes_its_setting() {
    let options = "timeout 1500\nretries 4\nsa_depth 8\nroute_timeout 90\nserver_mode loop\n\
            server_port 7000\nacme_plus_kernel_only yes\nsupport_ips_in_addr_cfg 1\n\
            addr_preload acm_hosts\naddr_data_file /dev/null\nroute_preload opensm_full_v1";
    assert_eq!(
        load(options, &[]).unwrap(),
        [
            "sa.depth = 8",
            "sa.timeout = \"1s 500ms\"",
            "sa.retries = 4",
            "path_cache.max_age = \"1h 30m\"",
            "acm.tcp_port = 7000",
            "acm.links = false",
            "acm.addresses_include_ips = true",
            "acm.hosts = \"/dev/null\"",
            "acm.routes = \"/etc/rdma/ibacm_route.data\"",
        ]
    );
}

#[test]
fn any_other_source_overrides_an_option_and_silences_its_notice() {
    let flags = [("sa.depth", "auto"), ("sa.retries", "2"), ("path_cache.max_age", "1h")];
    assert_eq!(load("sa_depth 1\nretries 99\nroute_timeout -1", &flags), Ok(Vec::new()));
}

#[test]
fn the_stock_route_timeout_and_the_refresh_rate_choose_nothing_and_say_so() {
    let found = load("route_timeout -1", &[("path_cache.refresh_rate", "5")]).unwrap();
    assert_eq!(found.len(), 2);
    assert!(found.iter().all(|line| line.contains("has no effect")), "{found:?}");
}

#[test]
fn a_value_that_only_ibacm_allows_is_lowered_with_a_notice() {
    assert_eq!(
        load("timeout 90000\nroute_timeout 525600", &[]).unwrap(),
        [
            "sa.timeout = \"1m\"",
            "path_cache.max_age = \"30days\"",
            "FILE:1: 1m 30s is lowered to 1m, the most for sa.timeout",
            "FILE:2: 11months 30days 3h 50m 24s is lowered to 30days, the most for \
                 path_cache.max_age",
        ]
    );
}

#[test]
fn nothing_is_served_without_a_socket() {
    let off = ("acm.socket", "off");
    assert_eq!(
        load("server_mode loop", &[off]).unwrap(),
        ["FILE: ibacm's clients are not served without --acm-socket"]
    );
    let error = load("", &[off, ("acm.tcp_port", "6125")]).unwrap_err();
    assert!(error.starts_with("acm.tcp_port: it needs acm.socket"), "{error}");
}

#[test]
fn an_error_names_the_file_that_has_it() {
    assert_eq!(
        load("\r\nretries many\r\n", &[]).unwrap_err(),
        "FILE:2: retries: expected a number, from 0, not \"many\""
    );
    let error = load("addr_preload acm_hosts\naddr_data_file /no/such", &[]).unwrap_err();
    assert!(error.starts_with("/no/such: cannot read ibacm's hosts file: No such"), "{error}");
}
