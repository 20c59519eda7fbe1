//! Splits a file into lines, without their comments.

use std::io::{BufRead, Read};

/// Far above any real line. It also ends the read of a wrong file, such as /dev/zero.
///
/// Limit (Files): Length of a line in ibacm's files.
/// Past it: The file is refused.
const MAX_LINE_BYTES: u64 = 64 << 10;

/// Why one of ibacm's files cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
#[non_exhaustive]
pub struct FileError {
    /// The line, from 1.
    pub line: usize,
    /// What is wrong there.
    pub cause: String,
}

/// Gives `record` the number and the text of each line that has more than a comment. It holds one
/// line at a time, since a route file can have hundreds of megabytes.
pub(super) fn for_each(
    source: impl BufRead,
    mut record: impl FnMut(usize, &str) -> Result<(), String>,
) -> Result<(), FileError> {
    for_each_lossy(source, |line, text| match text.contains(char::REPLACEMENT_CHARACTER) {
        true => Err("the text is not UTF-8".into()),
        false => record(line, text),
    })
}

/// Like [`for_each`], but undecodable bytes become U+FFFD. A route file quotes each node's
/// description, which may be any bytes and is not used.
pub(super) fn for_each_lossy(
    mut source: impl BufRead,
    mut record: impl FnMut(usize, &str) -> Result<(), String>,
) -> Result<(), FileError> {
    let mut bytes = Vec::new();
    for line in 1.. {
        let fail = |cause| FileError { line, cause };
        bytes.clear();
        match source.by_ref().take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut bytes) {
            Ok(0) => break,
            Ok(length) if length as u64 <= MAX_LINE_BYTES => {}
            Ok(_) => return Err(fail("the line is longer than 64 KiB".into())),
            Err(error) => return Err(fail(error.to_string())),
        }
        let (text, _) = encoding_rs::UTF_8.decode_with_bom_removal(&bytes);
        // A comment would otherwise swallow the lines that follow it.
        if text.trim().contains('\r') {
            return Err(fail("it has a carriage return: end lines with LF or CRLF".into()));
        }
        let text = without_comment(&text).trim();
        if !text.is_empty() {
            record(line, text).map_err(fail)?;
        }
    }
    Ok(())
}

/// ibacm skips whatever it does not expect, so `;` before a word has worked as a comment too.
fn without_comment(line: &str) -> &str {
    let starts_word =
        |at: usize| line[..at].bytes().last().is_none_or(|it| it.is_ascii_whitespace());
    let comment = line.char_indices().find(|&(at, c)| c == '#' || c == ';' && starts_word(at));
    comment.map_or(line, |(at, _)| &line[..at])
}

/// The words of a line, which must be as many as those of `form`.
pub(super) fn words<'a, const N: usize>(text: &'a str, form: &str) -> Result<[&'a str; N], String> {
    let words: Vec<_> = text.split_whitespace().collect();
    words.try_into().map_err(|_| format!("expected `{form}`, not {text:?}"))
}
