//! Files and values as people and their editors write them.

use std::{fmt::Debug, fs, path::Path};

use super::{tests::load_file, *};

const TOML: &str = "# café\nname = 'a'\n[sa]\ndepth = 16\n[listeners.a]\naddress = '127.0.0.1:7'\n";
const KEYS: &str =
    "# café\n1 0123456789abcdef0123456789abcdef\n2 fedcba9876543210fedcba9876543210\n";
const PEERS: &str = "# café\ngpu[1-2]\nlogin:9000 # spare\n";

/// What any format must bear.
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
    let latin_1: Vec<_> = clean.chars().map(|c| c as u8).collect();
    assert!(read(&latin_1).unwrap_err().contains("line 1 is not UTF-8"));
}

#[test]
fn files_of_keys_and_of_peers_read_the_same_from_any_editor() {
    assert_reads_alike(KEYS, |path| Ok(keys::read(&path.to_str().unwrap().into())?.keys));
    assert_reads_alike(PEERS, |path| mesh::file_reader(7461).read(path));
}

#[test]
fn the_toml_file_reads_the_same_from_any_editor_or_the_error_says_why_not() {
    let clean = Ok(load_file(TOML).unwrap());
    for text in resaved(TOML) {
        assert_eq!(load_file(&text), clean, "{text:?}");
    }
    for (text, line, cause) in [
        (TOML.replace('\n', "\r"), 1, "carriage return"),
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
    let mut settings = Settings::defaults().unwrap();
    for key in Settings::KEYS {
        // Near its end, where keys of one table differ.
        let (start, end) = key.split_at(key.len() - 2);
        let (first, last) = end.split_at(1);
        for end in [last.to_owned(), format!("{end}{last}"), format!("{last}{first}")] {
            let slip = format!("{start}{end}");
            if slip != *key {
                let error = settings.apply("", &slip, "1".into(), SettingSource::File).unwrap_err();
                assert!(error.problem.ends_with(&format!("did you mean {key}?")), "{error}");
            }
        }
    }
}
