//! Which of weftd's modules may import which.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

/// Each feature, with those that it may use. A feature can name only those above it, so there is no cycle.
const FEATURES: &[(&str, &[&str])] = &[
    ("messaging", &[]),
    ("diagnose", &["messaging"]),
    ("connections", &["diagnose"]),
    ("jobs", &["diagnose"]),
    ("paths", &[]),
    ("ports", &[]),
    ("listeners", &["connections"]),
    ("transfers", &["connections"]),
    ("bench", &["connections", "diagnose", "messaging"]),
    ("mesh", &["diagnose", "messaging"]),
    ("ibacm", &["paths"]),
    ("doctor", &["paths"]),
    ("node", &["doctor", "messaging", "ports"]),
];
/// From the bottom up.
const LAYERS: [&str; 4] = ["schema", "dataplane", "features", "app"];

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

/// Each of weftd's files, as its path from `src` and its code without comments or white space.
fn sources() -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../services/weftd/src");
    let read = |file: PathBuf| {
        let text = fs::read_to_string(&file).unwrap();
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        let name = file.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
        (name, code.flat_map(str::split_whitespace).collect())
    };
    files_in(&root).into_iter().map(read).collect()
}

/// The first name of every path that follows `prefix`, as in `prefix::a` and `prefix::{a::{b}, c}`.
fn names_after<'a>(code: &'a str, prefix: &str) -> BTreeSet<&'a str> {
    let name = |text: &'a str| text.split(|c: char| !c.is_alphanumeric() && c != '_').next();
    let mut names = BTreeSet::new();
    for (start, _) in code.match_indices(prefix) {
        let (tree, mut depth) = (&code[start + prefix.len()..], 0);
        names.extend(name(tree));
        for (at, c) in tree.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (..=0, _) => break,
                (1, '{' | ',') => names.extend(name(&tree[at + 1..])),
                _ => {}
            }
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

#[test]
fn imports_run_only_downwards() {
    let rank = |name: &str| LAYERS.iter().position(|layer| *layer == name);
    for (file, code) in sources().iter().filter(|(file, _)| file != "main.rs") {
        let own = rank(file.split(['/', '.']).next().unwrap()).expect(file);
        for used in names_after(code, "crate::") {
            assert!(rank(used).is_some_and(|used| used <= own), "{file} imports {used}");
        }
    }
}

#[test]
fn features_use_each_other_along_exactly_the_stated_arrows() {
    let mut stated = BTreeSet::new();
    for (at, &(feature, uses)) in FEATURES.iter().enumerate() {
        for &used in uses {
            assert!(FEATURES[..at].iter().any(|it| it.0 == used), "{feature} -> {used}");
            stated.insert((feature, used));
        }
    }
    let (sources, mut found) = (sources(), BTreeSet::new());
    for (file, code) in &sources {
        let Some((own, rest)) = file.strip_prefix("features/").and_then(|it| it.split_once('/'))
        else {
            continue;
        };
        // Either would reach another feature without naming `features`.
        assert!(!code.contains("super::super"), "{file}");
        assert!(rest != "mod.rs" || !code.replace("usesuper::*", "").contains("super::"), "{file}");
        let others = names_after(code, "features::").into_iter().filter(|&used| used != own);
        found.extend(others.map(|used| (own, used)));
    }
    assert_eq!(found, stated);
}

#[test]
fn only_base_makes_a_grpc_status() {
    for (file, code) in sources() {
        assert!(!names_after(&code, "tonic::").contains("Status"), "{file}");
    }
}

#[test]
fn diagnosis_has_no_io_and_no_clock() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../services/diagnosis/src");
    for file in files_in(&root) {
        let code: String = fs::read_to_string(&file).unwrap().split_whitespace().collect();
        let of_std = names_after(&code, "std::");
        let is_pure = ["env", "fs", "os", "process", "thread"]
            .iter()
            .all(|it| !of_std.contains(it))
            && names_after(&code, "weft_client::").is_subset(&["hostlist", "text", "time"].into())
            && !["::now(", ".elapsed()", "stdin(", "TcpStream", "UdpSocket"]
                .iter()
                .any(|it| code.contains(it));
        assert!(is_pure, "{}", file.display());
    }
}
