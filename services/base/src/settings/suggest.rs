//! What a misspelt name most likely means.

use std::ffi::OsStr;

use strsim::damerau_levenshtein;

use super::{Table, variable_for};

/// The nearest of `known`, if it is only a typo or two away.
pub fn nearest<T: AsRef<str>>(word: &str, known: impl IntoIterator<Item = T>) -> Option<T> {
    const MAX_TYPOS: usize = 2;
    let word = word.to_ascii_lowercase();
    let distance = |known: &T| damerau_levenshtein(&known.as_ref().to_ascii_lowercase(), &word);
    let near = known.into_iter().filter(|it| it.as_ref().len().abs_diff(word.len()) <= MAX_TYPOS);
    near.min_by_key(distance).filter(|known| distance(known) <= MAX_TYPOS)
}

/// The key that `unknown` likely means: a few typos away, or missing its table or part of its name.
pub(super) fn closest_key(unknown: &str, keys: &[&'static str]) -> Option<&'static str> {
    const MAX_TYPOS: usize = 3;
    let unknown = unknown.to_ascii_lowercase();
    let (table, name) = unknown.rsplit_once('.').unwrap_or(("", &unknown));
    let distance = |key: &str| damerau_levenshtein(key, &unknown);
    let is_longer = |key: &str| {
        key.rsplit_once('.').is_some_and(|(its, longer)| its == table && longer.contains(name))
    };
    let guesses: [&dyn Fn(&str) -> bool; 4] = [
        &|key| distance(key) <= 1,
        &is_longer,
        &|key| distance(key) <= MAX_TYPOS.min(key.len() / 2),
        &|key| key.split('.').any(|part| part == name),
    ];
    guesses.into_iter().find_map(|fits| {
        keys.iter().copied().filter(|key| fits(key)).min_by_key(|key| distance(key))
    })
}

/// A notice for a variable whose name is close to a setting's.
pub(super) fn misspelt_variable(name: &OsStr, keys: &[&str]) -> Option<String> {
    let name = name.to_str().filter(|name| name.starts_with("WEFT_"))?;
    let meant = nearest(name, keys.iter().map(|key| variable_for(key)))?;
    (meant != name)
        .then(|| format!("{name:?} names no setting, and is ignored; did you mean {meant}?"))
}

/// `key` with its table spelt right, if that is only a typo or two away.
pub(super) fn with_nearest_table(key: &str, tables: &[Table]) -> Option<String> {
    key.match_indices('.').find_map(|(dot, _)| {
        let (table, rest) = key.split_at(dot);
        Some(format!("{}{rest}", nearest(table, tables.iter().map(|table| table.name))?))
    })
}

/// The error for a key that is not among those `known` in its table.
pub fn unknown_key(key: &str, known: &[&'static str]) -> String {
    // The API's names are longer: `allowed_networks` for `allow`.
    let within = || known.iter().copied().find(|known| key.contains(known));
    match nearest(key, known.iter().copied()).or_else(within) {
        Some(known) => format!("there is no such setting; did you mean {known}?"),
        None => format!("there is no such setting; this table takes {}", known.join(", ")),
    }
}
