//! The commented file that the package ships.

use std::os::unix::fs::PermissionsExt;

use crate::harness::{Finished, binary, command, run};

use super::*;

const EXAMPLE: &str = include_str!("../../../deploy/weftd.toml");

/// `weftd --check`, with `folder` in place of /etc/weft.
async fn check(folder: &std::path::Path, text: &str) -> Finished {
    let file = folder.join("weftd.toml");
    fs::write(&file, text.replace("/etc/weft", folder.to_str().unwrap())).unwrap();
    let mut weftd = command(binary("weftd"));
    run(weftd.arg("--check").arg("--config").arg(file).arg("--state-dir").arg(folder)).await
}

#[tokio::test]
async fn as_shipped_it_changes_no_setting() {
    let folder = tempfile::tempdir().unwrap();
    let printed = check(folder.path(), EXAMPLE).await.stdout;
    assert!(printed.contains("# default") && !printed.contains("# file"), "{printed}");
}

#[tokio::test]
async fn every_one_of_its_examples_is_taken() {
    let folder = tempfile::tempdir().unwrap();
    let key = folder.path().join("cluster.key");
    fs::write(&key, format!("1 {}", "k".repeat(32))).unwrap();
    fs::set_permissions(key, fs::Permissions::from_mode(0o600)).unwrap();
    let authority = crate::harness::Authority::new();
    let tls = authority.issue("gpu001");
    for file in [tls.cert, tls.key, tls.ca] {
        fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
    }
    let is_example = |rest: &&str| !rest.is_empty() && !rest.starts_with(' ');
    let uncomment = |line: &'static str| line.strip_prefix('#').filter(is_example).unwrap_or(line);
    let lines: Vec<_> = EXAMPLE.lines().map(uncomment).collect();

    // The doctor's verdict on this machine is another matter: it lacks the example's ports.
    let checked = check(folder.path(), &lines.join("\n")).await;
    let values = lines.iter().filter(|line| !line.starts_with('#') && line.contains(" = "));
    let given: usize = values.map(|line| if line.contains('{') { 2 } else { 1 }).sum();
    let taken = checked.stdout.lines().filter(|line| line.ends_with("# file")).count();
    assert!(given > 30 && taken == given, "{taken} of {given} in {checked:#?}");
}
