//! The README and the pages that it leads to.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

/// What GitHub makes of each heading.
fn anchors(page: &str) -> Vec<String> {
    let titles = page.lines().filter_map(|line| line.strip_prefix('#')?.split_once(' '));
    let is_kept = |c: &char| c.is_alphanumeric() || "-_".contains(*c);
    let anchor = |(_, title): (_, &str)| {
        title.to_lowercase().replace(' ', "-").chars().filter(is_kept).collect()
    };
    titles.map(anchor).collect()
}

#[test]
fn every_link_leads_somewhere_and_every_page_is_reached() {
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").canonicalize().unwrap();
    let mut waiting = vec![top.join("README.md")];
    let mut reached: BTreeSet<PathBuf> = waiting.iter().cloned().collect();
    while let Some(page) = waiting.pop() {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let target = target.canonicalize().unwrap_or_else(|_| panic!("{page:?}: {link}"));
            let target = if target.is_dir() { target.join("README.md") } else { target };
            let is_page = target.extension().is_some_and(|it| it == "md") && target.exists();
            if !anchor.is_empty() {
                let anchors = anchors(&fs::read_to_string(&target).unwrap());
                assert!(anchors.iter().any(|it| it == anchor), "{page:?}: {link}");
            }
            if reached.insert(target.clone()) && is_page {
                waiting.push(target);
            }
        }
    }
    for entry in fs::read_dir(top.join("docs")).unwrap() {
        let path = entry.unwrap().path();
        assert!(reached.iter().any(|it| it.starts_with(&path)), "nothing links to {path:?}");
    }
}
