//! Reads files only once nobody is writing them.

use std::{collections::BTreeMap, path::PathBuf, thread, time::Duration};

use weft_client::text_file;

use super::*;

/// `cp` and editors write in place, so a file must be unchanged this long before it is used.
const SETTLE_TIME: Duration = Duration::from_millis(100);

const MAX_READINGS: usize = 50;

/// Repeats `load` until its files do not change around it. The watched files start as `filled`, none of which
/// may be empty, and `load` replaces them with those it read.
pub fn once_settled<T>(
    filled: &[PathBuf],
    mut load: impl FnMut(&mut Vec<PathBuf>) -> T,
) -> Result<T, ConfigError> {
    let read = |paths: &[PathBuf]| {
        let state = |path: &PathBuf| {
            let modified = path.metadata().and_then(|file| file.modified()).ok();
            (path.clone(), (modified, text_file::read(path).ok()))
        };
        paths.iter().map(state).collect::<BTreeMap<_, _>>()
    };
    let (mut paths, mut changing) = (filled.to_vec(), PathBuf::new());
    let mut before = read(&paths);
    for _ in 0..MAX_READINGS {
        if !before.is_empty() {
            thread::sleep(SETTLE_TIME);
        }
        let loaded = load(&mut paths);
        let after = read(&paths);
        let is_empty = |path: &&PathBuf| {
            after
                .get(*path)
                .and_then(|(_, text)| text.as_deref())
                .is_some_and(|text| text.trim().is_empty())
        };
        if let Some(path) = after.keys().find(|&path| before.get(path) != after.get(path)) {
            changing.clone_from(path);
        } else if let Some(path) = filled.iter().find(is_empty) {
            return Err(ConfigError::new(
                path.display(),
                "the file is empty, as it is while it is being written; to return to the \
                 defaults, leave a comment in it",
            ));
        } else {
            return Ok(loaded);
        }
        before = after;
    }
    Err(ConfigError::new(changing.display(), "the file keeps changing"))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_file_that_is_written_during_a_reload_is_read_again() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut versions = ["half", "half and whole"].into_iter();
        let load = |paths: &mut Vec<PathBuf>| {
            *paths = vec![file.path().into()];
            let seen = fs::read_to_string(&file).unwrap();
            versions.next().inspect(|next| fs::write(&file, next).unwrap());
            seen
        };
        assert_eq!(once_settled(&[], load).unwrap(), "half and whole");
    }
}
