use std::{fs, time::Duration};

use weft::sa::Depth;
use weft_base::settings::{Applies, Entry, Group, print};

use super::*;

fn set(key: &str, value: &str) -> Entry {
    Entry::flag("--set", key, value.into())
}

/// Loads `sources` with `text` as the file, which errors call FILE.
fn load(text: impl AsRef<[u8]>, sources: Sources) -> Result<Settings, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    let loaded = super::load(&Sources { file: Some(file.path().into()), ..sources })
        .map(|(loaded, _)| loaded);
    loaded.map_err(|error| error.to_string().replace(file.path().to_str().unwrap(), "FILE"))
}

pub(super) fn load_file(text: impl AsRef<[u8]>) -> Result<Settings, String> {
    load(text, Sources::default())
}

#[test]
fn each_layer_overrides_the_one_before_and_is_named_as_the_source() {
    let variables = [
        ("WEFT_SA_RETRIES", "5"),
        ("WEFT_SA_TIMEOUT", "5s"),
        ("WEFT_SA_DEPTH", ""),
        ("WEFT_SERVER", "not a setting"),
    ];
    let sources = Sources {
        file: None,
        variables: variables.map(|(name, value)| (name.into(), value.into())).into(),
        flags: vec![set("sa.timeout", "6s")],
    };
    let settings = load("[sa]\ndepth = 4\nretries = 4\ntimeout = '4s'", sources).unwrap();
    let paths::Settings { sa_queue_limit, sa_depth, sa_retries, sa_timeout, .. } = &*settings.paths;
    assert_eq!((sa_queue_limit.value, sa_queue_limit.source), (65536, Source::Default));
    assert_eq!((sa_depth.value, sa_depth.source), (Depth::Fixed(4), Source::File));
    assert_eq!((sa_retries.value, sa_retries.source), (5, Source::Environment));
    assert_eq!((sa_timeout.value, sa_timeout.source), (Duration::from_secs(6), Source::Flag));
}

#[test]
fn a_file_from_another_editor_reads_the_same() {
    let clean = load_file("name = 'a'\nsa.depth = 16\nsa.queue_limit = 1000").unwrap();
    let odd = "\u{feff}name = \"a\"  \r\n\r\n [sa] # SA\r\n\tdepth=0x10\r\nqueue_limit = 1_000";
    assert_eq!(load_file(odd).unwrap(), clean);
}

#[test]
fn an_error_gives_the_file_the_line_and_the_cause() {
    let cases: [(&[u8], &str); 6] = [
        (
            b"\r\n[sa]\r\ndepth = 0",
            "FILE:3: sa.depth: expected auto, or a whole number from 1 to 1024, not 0",
        ),
        (b"name = ['a']", "FILE:1: name: expected one value, not a list"),
        (b"\ngrpc.listen = [[]]", "FILE:2: grpc.listen: lists cannot nest"),
        (b"\n\nname = '\xff'", "FILE: line 3 is not UTF-8"),
        (b"name = 'a'\nname = 'b'", "FILE:2: duplicate key"),
        (b"[sa]\ntimeout = 2s", "FILE:2: "),
    ];
    for (text, expected) in cases {
        let error = load_file(text).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
    assert_eq!(
        load_file(vec![b'#'; 17 << 20]).unwrap_err(),
        "FILE: the file is larger than 16 MiB"
    );
}

#[test]
fn a_misspelt_key_suggests_the_right_one() {
    assert_eq!(
        load_file("[sa]\ndepht = 1").unwrap_err(),
        "FILE:2: there is no setting sa.depht; did you mean sa.depth?"
    );
}

#[test]
fn grpc_beyond_loopback_needs_consent() {
    let listen = |address: &str| format!("grpc.listen = ['unix:/a', '{address}']\n");
    for address in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1"] {
        assert!(load_file(listen(address)).unwrap_err().contains("grpc.allow_insecure_remote"));
        load_file(listen(address) + "grpc.allow_insecure_remote = true").unwrap();
    }
    for address in ["127.0.0.2:1", "[::1]:1", "[::ffff:127.0.0.1]:1"] {
        load_file(listen(address)).unwrap();
    }
}

#[test]
fn a_reload_takes_only_what_can_change_live() {
    let mut running = load_file("name = 'a'\nsa.retries = 9").unwrap();
    let changed = running.adopt(load_file("name = 'b'\nsa.timeout = '2000ms'").unwrap());
    assert_eq!(changed, [("name", Applies::OnRestart), ("sa.retries", Applies::OnReload)]);
    assert_eq!((running.name.value.as_str(), running.paths.sa_retries.value), ("a", 2));
    assert_eq!(running.paths.sa_timeout.source, Source::File);
}

#[test]
fn printed_settings_are_a_file_that_gives_the_same_values() {
    let flags = vec![set("state_dir", "/a \"b\"\\"), set("name", "007")];
    let (mut settings, _) = super::load(&Sources { flags, ..Sources::default() }).unwrap();
    let again = load_file(print(&settings)).unwrap();
    assert_eq!(settings.adopt(again), []);
}

#[test]
fn messaging_beyond_loopback_needs_a_key_or_consent() {
    let keys = tempfile::NamedTempFile::new().unwrap();
    fs::write(&keys, format!("3 {}", "s".repeat(32))).unwrap();
    let listen = |address: &str| format!("[messaging]\nlisten = '{address}'\n");
    for address in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1"] {
        assert!(load_file(listen(address)).unwrap_err().contains("allow_unauthenticated"));
        load_file(listen(address) + "allow_unauthenticated = true").unwrap();
        let keyed = load_file(listen(address) + &format!("key_file = {:?}", keys.path())).unwrap();
        assert_eq!(keyed.dataplane.cluster_keys().ids().collect::<Vec<_>>(), [3]);
        assert!(!format!("{} {keyed:?}", print(&keyed)).contains("ssss"));
    }
    for address in ["127.0.0.2:1", "[::1]:1", "[::ffff:127.0.0.1]:1"] {
        load_file(listen(address)).unwrap();
    }
}

#[test]
fn messaging_takes_every_port_none_or_those_named() {
    let count = |value: &str| {
        let settings = load_file(format!("messaging.ports = {value}"));
        settings.map(|settings| {
            settings.messaging.messaging_ports.value.as_ref().map(|ports| ports.len())
        })
    };
    assert_eq!(count("'auto'"), Ok(None));
    assert_eq!((count("'none'"), count("[]")), (Ok(Some(0)), Ok(Some(0))));
    assert_eq!((count("'a:1, b:2'"), count("['a:1']")), (Ok(Some(2)), Ok(Some(1))));
    assert!(count("'mlx5_0'").unwrap_err().contains("such as mlx5_0:1"));
}
