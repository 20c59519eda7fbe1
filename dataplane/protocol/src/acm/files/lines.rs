//! Splits a file into lines, whichever editor saved it.

use std::{
    borrow::Cow,
    io::{BufRead, ErrorKind},
};

/// Far above any real line, and stops at once on the wrong file.
const MAX_LINE_BYTES: usize = 64 << 10;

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
    record: impl FnMut(usize, &str) -> Result<(), String>,
) -> Result<(), FileError> {
    for_each_decoded(source, |bytes| str::from_utf8(bytes).ok().map(Cow::from), record)
}

/// The same, for a file that has descriptions in any encoding, which are not used.
pub(super) fn for_each_lossy(
    source: impl BufRead,
    record: impl FnMut(usize, &str) -> Result<(), String>,
) -> Result<(), FileError> {
    for_each_decoded(source, |bytes| Some(String::from_utf8_lossy(bytes)), record)
}

fn for_each_decoded(
    mut source: impl BufRead,
    decode: impl Fn(&[u8]) -> Option<Cow<'_, str>>,
    mut record: impl FnMut(usize, &str) -> Result<(), String>,
) -> Result<(), FileError> {
    let (mut bytes, mut after_return) = (Vec::new(), false);
    for line in 1.. {
        let fail = |cause| FileError { line, cause };
        let more = read_line(&mut source, &mut bytes, &mut after_return).map_err(fail)?;
        // Files that were joined have a byte-order mark in the middle. Comments may be in any
        // encoding.
        let text = without_comment(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes));
        if bytes.contains(&0) || text.starts_with(b"\xff\xfe") || text.starts_with(b"\xfe\xff") {
            return Err(fail("this is UTF-16 or not text: save the file as UTF-8".into()));
        }
        let text = decode(text).ok_or_else(|| fail("the text is not UTF-8".into()))?;
        // DOS ends a file with 0x1a.
        let text = text.trim_matches(|c: char| c.is_whitespace() || "\u{feff}\x1a".contains(c));
        if !text.is_empty() {
            record(line, text).map_err(fail)?;
        }
        if !more {
            break;
        }
    }
    Ok(())
}

/// ibacm skips whatever it does not expect, so `;` before a word has worked as a comment too.
fn without_comment(line: &[u8]) -> &[u8] {
    let starts_word = |at: usize| line[..at].last().is_none_or(u8::is_ascii_whitespace);
    let comment =
        (0..line.len()).find(|&at| line[at] == b'#' || line[at] == b';' && starts_word(at));
    &line[..comment.unwrap_or(line.len())]
}

/// Reads up to LF, CRLF or CR. False at the end of the file.
fn read_line(
    source: &mut impl BufRead,
    line: &mut Vec<u8>,
    after_return: &mut bool,
) -> Result<bool, String> {
    line.clear();
    loop {
        let bytes = match source.fill_buf() {
            Ok([]) => return Ok(false),
            Ok(bytes) => bytes,
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) => return Err(error.to_string()),
        };
        if std::mem::take(after_return) && bytes[0] == b'\n' {
            source.consume(1);
            continue;
        }
        let end = bytes.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
        let length = end.unwrap_or(bytes.len());
        if line.len() + length > MAX_LINE_BYTES {
            return Err("the line is longer than 64 KiB".into());
        }
        line.extend_from_slice(&bytes[..length]);
        *after_return = bytes.get(length) == Some(&b'\r');
        source.consume(length + usize::from(end.is_some()));
        if end.is_some() {
            return Ok(true);
        }
    }
}

/// The words of a line, which must be as many as those of `form`.
pub(super) fn words<'a, const N: usize>(text: &'a str, form: &str) -> Result<[&'a str; N], String> {
    let words: Vec<_> = text.split_whitespace().collect();
    words.try_into().map_err(|_| format!("expected `{form}`, not {text:?}"))
}
