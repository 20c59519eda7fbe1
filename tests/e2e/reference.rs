//! The pages that `make reference` writes.

use std::{collections::BTreeMap, ffi::OsString, fs, path::Path};

use crate::harness::{binary, command, run};

fn pages(folder: &Path) -> BTreeMap<OsString, String> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries.map(|it| (it.file_name(), fs::read_to_string(it.path()).unwrap())).collect()
}

#[tokio::test]
async fn the_reference_is_what_the_code_would_write() {
    let folder = tempfile::tempdir().unwrap();
    run(command(binary("weftd")).arg("--reference").arg(folder.path())).await.succeeded();
    let written = pages(folder.path());
    let mut committed = pages(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/reference"));
    // Scripts write these pages.
    committed.retain(|name, _| name != "limits.md" && name != "scorecard.md");
    assert_eq!(Vec::from_iter(written.keys()), Vec::from_iter(committed.keys()));
    for (name, text) in written {
        assert!(
            text == committed[&name],
            "docs/reference has a stale {name:?}: run `make reference`"
        );
    }
}
