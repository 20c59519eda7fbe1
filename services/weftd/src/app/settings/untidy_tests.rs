//! Files and values as people and their editors write them.

use std::{fmt::Debug, fs, path::Path};

use weft_base::settings::Group;

use super::{tests::load_file, *};

const TOML: &str = "# café\nname = 'a'\n[sa]\ndepth = 16\n[listeners.a]\naddress = '127.0.0.1:7'\n";
const KEYS: &str =
    "# café\n1 0123456789abcdef0123456789abcdef\n2 fedcba9876543210fedcba9876543210\n";
const PEERS: &str = "# café\ngpu[1-2]\nlogin:9000 # spare\n";

/// The variants of a file that every format must accept.
fn resaved(clean: &str) -> Vec<String> {
    vec![
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replacen('\n', "\r\n", 2),
        clean.replace('\n', " \t\n \n  "),
        clean.replace(' ', "\t"),
        clean.replace('\n', " # why\n"),
        clean.trim_end().into(),
    ]
}

fn assert_reads_alike<T: PartialEq + Debug>(clean: &str, read: fn(&Path) -> Result<T, String>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |bytes: &[u8]| {
        fs::write(&file, bytes).unwrap();
        read(file.path())
    };
    let expected = Ok(read(clean.as_bytes()).unwrap());
    for text in resaved(clean) {
        assert_eq!(read(text.as_bytes()), expected, "{text:?}");
    }
    let mac = clean.replace('\n', "\r");
    assert!(read(mac.as_bytes()).unwrap_err().contains("carriage return"));
    let latin_1: Vec<_> = clean.chars().map(|c| c as u8).collect();
    assert!(read(&latin_1).unwrap_err().contains("line 1 is not UTF-8"));
}

#[test]
fn files_of_keys_and_of_peers_read_the_same_from_any_editor() {
    assert_reads_alike(KEYS, |path| {
        let sources = Sources::of_flags(&[("messaging.key_file", path.to_str().unwrap())]);
        Ok(sources.load::<dataplane::Settings>().map_err(|error| error.to_string())?.cluster_keys())
    });
    assert_reads_alike(PEERS, |path| mesh::settings::file_reader(7461).read(path));
}

#[test]
fn the_toml_file_reads_the_same_from_any_editor_or_the_error_says_why_not() {
    let clean = Ok(load_file(TOML).unwrap());
    for text in resaved(TOML) {
        assert_eq!(load_file(&text), clean, "{text:?}");
    }
    for (text, line, cause) in [
        (TOML.replace("'a'", "a"), 2, "quoted"),
        (TOML.replace("depth = 16", "timeout = 2s"), 4, "quoted"),
    ] {
        let error = load_file(text).unwrap_err();
        assert!(error.starts_with(&format!("FILE:{line}: ")) && error.contains(cause), "{error}");
    }
}

#[test]
fn a_value_is_the_same_in_each_usual_spelling() {
    for (key, plain, spellings) in [
        ("sa.timeout", "1500ms", &["1.5s", " 1s 500ms ", "1.500000000s"][..]),
        ("mesh.window", "1h", &["1h0m0s", "60min", "1 Hour"]),
        ("messaging.inbox", "67108864", &["64MiB", "64Mi", "64M", "0x4000000", "6.7108864e+07"]),
        ("messaging.traffic_class", "106", &["0x6a", "0X6A"]),
        ("expect.rate", "200", &["200Gb/s", "200 Gb/sec (4X HDR)", "200G", "200 Gbps"]),
        ("sa.depth", "auto", &["AUTO", "Auto "]),
        ("mesh.peers", "a1,a2,b", &["a[1-2], b", "a[1, 2] ,b"]),
    ] {
        let load =
            |value| load_file(format!("messaging.listen = '127.0.0.1:7'\n{key} = '{value}'"));
        for spelling in spellings {
            assert_eq!(load(plain).unwrap().adopt(load(spelling).unwrap()), [], "{spelling}");
        }
    }
}

#[test]
fn a_value_with_two_meanings_is_refused_with_its_line() {
    for (line, cause) in [
        ("messaging.inbox = '64MB'", "write KiB, MiB or GiB"),
        ("mesh.window = '5M'", "minutes or months"),
        ("mesh.window = 300", "with its unit"),
        ("expect.rate = '25GB/s'", "such as 200Gb/s"),
    ] {
        let error = load_file(format!("\r\n{line}\r\n")).unwrap_err();
        assert!(error.starts_with("FILE:2: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn every_key_is_suggested_for_a_dropped_a_doubled_or_a_swapped_letter() {
    for key in Settings::keys() {
        // Misspell the end, where the keys of one table differ.
        let (start, end) = key.split_at(key.len() - 2);
        let (first, last) = end.split_at(1);
        for end in [last.to_owned(), format!("{end}{last}"), format!("{last}{first}")] {
            let slip = format!("{start}{end}");
            if slip != *key {
                let error = Sources::of_flags(&[(&slip, "1")]).load::<Settings>().unwrap_err();
                assert!(error.to_string().ends_with(&format!("did you mean {key}?")), "{error}");
            }
        }
    }
}

#[test]
fn a_key_is_found_from_a_part_of_it() {
    for (unknown, meant) in [
        ("SA_DEPTH", Some("sa.depth")),
        ("state-dir", Some("state_dir")),
        ("retries", Some("sa.retries")),
        ("http", Some("http.listen")),
        ("sa.state_dir", Some("state_dir")),
        ("grpc.tls.ca_file", Some("grpc.tls.client_ca_file")),
        ("grpc.tls.cert", Some("grpc.tls.cert_file")),
        ("colour", None),
    ] {
        let error =
            Sources::of_flags(&[(unknown, "1")]).load::<Settings>().unwrap_err().to_string();
        let suggested = error.split_once("did you mean ").map(|(_, key)| key.trim_end_matches('?'));
        assert_eq!(suggested, meant, "{unknown}");
    }
}

#[test]
fn only_a_variable_that_is_nearly_a_settings_gets_a_notice() {
    let notice = |name: &str| {
        let sources =
            Sources { variables: [(name.into(), "1".into())].into(), ..Sources::default() };
        sources.misspelt_variables::<Settings>().pop()
    };
    assert!(notice("WEFT_SA_DEPHT").unwrap().ends_with("did you mean WEFT_SA_DEPTH?"));
    for name in ["WEFT_SA_DEPTH", "WEFT_SERVER", "WEFT_PORT", "LEFT_NAME"] {
        assert_eq!(notice(name), None);
    }
}
