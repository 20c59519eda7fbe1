//! Reads docs/limits.md. There a value is followed by its setting, as in ``8 (`mesh.fan_out`)``, or by
//! a comment with part of its file's path and its constant, as in `128<!--http/ MAX_CLIENTS-->`.

use std::{
    fs,
    path::{Path, PathBuf},
};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// In bytes or in milliseconds.
const UNITS: [(&str, u64); 8] = [
    ("KiB", 1 << 10),
    ("MiB", 1 << 20),
    ("GiB", 1 << 30),
    ("ms", 1),
    ("s", 1000),
    ("min", 60_000),
    ("h", 3_600_000),
    ("days", 86_400_000),
];

fn page(name: &str) -> String {
    fs::read_to_string(format!("{ROOT}/docs/{name}.md")).unwrap()
}

/// The value that `text` ends with.
fn last_value(text: &str) -> u64 {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let scale = match &text[digits.len()..] {
        "" => 1,
        unit => UNITS.iter().find(|(name, _)| *name == unit).expect(unit).1,
    };
    let digits = digits.trim_end().rsplit(|c: char| !c.is_ascii_digit() && c != ',').next();
    digits.unwrap().replace(',', "").parse::<u64>().expect(text) * scale
}

/// What stands between each `open` and `close`, with the value before it.
fn marked(open: &str, close: &str) -> Vec<(String, u64)> {
    let page = page("limits");
    let mark = |(at, _): (usize, &str)| {
        let name = page[at + open.len()..].split_once(close).unwrap().0;
        (name.to_owned(), last_value(page[..at].rsplit('\n').next().unwrap()))
    };
    page.match_indices(open).map(mark).collect()
}

/// The manual's value for a constant, such as `http/ MAX_CLIENTS`.
pub(crate) fn limit(constant: &str) -> usize {
    let found = marked("<!--", "-->").into_iter().find(|(name, _)| name == constant);
    found.expect(constant).1 as usize
}

struct Sources(Vec<(PathBuf, String)>);

impl Sources {
    fn add(&mut self, folder: &Path) {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                self.add(&path);
            } else if path.extension().is_some_and(|it| it == "rs") {
                let text = fs::read_to_string(&path).unwrap();
                self.0.push((path.strip_prefix(ROOT).unwrap().into(), text));
            }
        }
    }

    /// `None` unless the files whose paths have `place` give it exactly one value.
    fn constant(&self, place: &str, name: &str) -> Option<u64> {
        let start = format!("const {name}:");
        let files = self.0.iter().filter(|(path, _)| path.to_str().unwrap().contains(place));
        let definitions = files.filter_map(|(_, text)| text.split_once(&start)?.1.split_once('='));
        let mut values = definitions.map(|(_, rest)| self.evaluate(rest.split(';').next()?));
        values.next()?.filter(|&first| values.all(|other| other == Some(first)))
    }

    fn evaluate(&self, expression: &str) -> Option<u64> {
        let expression = expression.trim();
        if let Some(call) = expression.strip_prefix("Duration::from_") {
            let (unit, count) = call.strip_suffix(')')?.split_once('(')?;
            let scales = [("millis", 1), ("secs", 1000), ("mins", 60_000), ("hours", 3_600_000)];
            return Some(self.evaluate(count)? * scales.iter().find(|it| it.0 == unit)?.1);
        }
        if let Some((left, right)) = expression.split_once("<<") {
            return Some(self.evaluate(left)? << self.evaluate(right)?);
        }
        if let Some((left, right)) = expression.split_once('*') {
            return Some(self.evaluate(left)? * self.evaluate(right)?);
        }
        let term = expression.split(" as ").next()?.rsplit("::").next()?;
        term.replace('_', "").parse().ok().or_else(|| self.constant("", term))
    }
}

#[test]
fn every_value_is_that_of_its_constant_or_the_default_of_its_setting() {
    let mut sources = Sources(Vec::new());
    for folder in ["dataplane", "services", "proto/src"] {
        sources.add(&Path::new(ROOT).join(folder));
    }
    let constants = marked("<!--", "-->").into_iter().map(|(mark, stated)| {
        let actual = mark.split_once(' ').and_then(|(place, name)| sources.constant(place, name));
        (mark, stated, actual)
    });
    // Another test holds that page to the code.
    let configuration = page("configuration");
    let settings = marked(" (`", "`)").into_iter().map(|(key, stated)| {
        let row = configuration.split_once(&format!("| `{key}` | `"));
        let actual = row.and_then(|(_, rest)| rest.split('`').next());
        (key, stated, actual.map(|default| last_value(default.trim_matches('"'))))
    });
    let all: Vec<_> = constants.chain(settings).collect();
    let wrong: Vec<_> = all.iter().filter(|(_, stated, actual)| Some(*stated) != *actual).collect();
    assert!(
        all.len() > 100 && wrong.is_empty(),
        "(name, in docs/limits.md, in the code): {wrong:?}"
    );
}
