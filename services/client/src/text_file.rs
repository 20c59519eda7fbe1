//! Reads the small text files that people write for weftd and weftctl.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

/// Enough to declare 65,536 peers. It also ends the read of a wrong file, such as /dev/zero.
///
/// Limit (Files): Size of the configuration file, a key file, a certificate file or a host file.
/// Past it: The file is refused.
const MAX_BYTES: u64 = 16 << 20;

/// The file's text. It is UTF-8, unless a byte-order mark says otherwise.
pub fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other("the file is larger than 16 MiB"));
    }
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        let line = 1 + text.lines().take_while(|line| !line.contains('\u{fffd}')).count();
        let problem = format!("line {line} is not {}: save the file as UTF-8", encoding.name());
        return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
    }
    // A comment would otherwise swallow the lines that follow it.
    if let Some(index) = text.lines().position(|line| line.trim().contains('\r')) {
        let problem =
            format!("line {} has a carriage return: end lines with LF or CRLF", index + 1);
        return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
    }
    Ok(text.into_owned())
}

/// Whether a PEM file was given in place of its path: as it is, or in base64 as a Kubernetes Secret has it.
pub fn looks_like_pem(path: &str) -> bool {
    path.contains("-----BEGIN") || path.contains("LS0tLS1CRUdJT")
}

/// A PEM file's text without indentation, which one copied from YAML has and PEM parsers refuse.
pub fn read_pem(path: &Path) -> io::Result<String> {
    Ok(read(path)?.lines().flat_map(|line| [line.trim(), "\n"]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_bytes(bytes: &[u8]) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read(file.path()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_byte_order_mark_is_honoured_and_removed() {
        for bytes in [&b"n1"[..], b"\xef\xbb\xbfn1", b"\xff\xfen\x001\0", b"\xfe\xff\0n\x001"] {
            assert_eq!(read_bytes(bytes).unwrap(), "n1");
        }
    }

    #[test]
    fn a_carriage_return_alone_is_refused_and_hides_no_line() {
        assert!(
            read_bytes(b"n1\r\nn2 # a\rn3\r")
                .unwrap_err()
                .starts_with("line 2 has a carriage return")
        );
    }

    #[test]
    fn undecodable_bytes_are_refused_with_their_line() {
        let error = read_bytes(b"n1\r\n# caf\xe9\r\n").unwrap_err();
        assert_eq!(error, "line 2 is not UTF-8: save the file as UTF-8");
    }
}
