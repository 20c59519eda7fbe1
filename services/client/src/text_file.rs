//! Reads the small files that people write for weftd and weftctl, whichever editor saved them.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

/// Room to declare a peer for each of 65,536 nodes, and stops at once on the wrong one.
const MAX_BYTES: u64 = 16 << 20;

/// The file's bytes as they are, for a format that has its own rules for lines.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other("the file is larger than 16 MiB"));
    }
    match bytes[..] {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, ..] | [_, 0, ..] => {
            Err(io::Error::other("this is UTF-16 or not text: save the file as UTF-8"))
        }
        _ => Ok(bytes),
    }
}

/// Whether a file has only white space and byte-order marks.
pub fn is_blank(bytes: &[u8]) -> bool {
    String::from_utf8_lossy(bytes).chars().all(is_stray)
}

fn is_stray(c: char) -> bool {
    c.is_whitespace() || c == '\u{feff}'
}

/// The file's lines, each trimmed and ended with LF. It suits ASCII formats whose comments may be in
/// any encoding. Files that were joined have a byte-order mark in the middle, which goes too.
pub fn read_tidy(path: &Path) -> io::Result<String> {
    let bytes = read(path)?;
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.lines().flat_map(|line| line.split('\r'));
    Ok(lines.flat_map(|line| [line.trim_matches(is_stray), "\n"]).collect())
}
