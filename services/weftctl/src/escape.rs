//! Escapes text from users and peers, so that it cannot control the terminal.

use weft_client::text::{Escaped, is_hazard};

/// Text that stays on one line.
pub(crate) fn line(text: &str) -> String {
    Escaped(text).to_string()
}

/// Any bytes as whole lines of text, with their own line feeds and tabs.
pub(crate) fn payload(bytes: &[u8]) -> String {
    let mut out = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if is_hazard(c) && !matches!(c, '\n' | '\t') {
                out.extend(c.escape_default())
            } else {
                out.push(c)
            }
        }
        out.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    if !out.is_empty() && !out.ends_with('\n') {
        out.push('\n');
    }
    out
}

/// The same JSON value, with the hazards that JSON allows in strings written as escapes.
pub(crate) fn json(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if c != '\n' && is_hazard(c) {
            out += &format!("\\u{:04x}", u32::from(c));
        } else {
            out.push(c);
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b[2J\r\n\u{9b}\u{202e}é日";

    #[test]
    fn a_line_keeps_letters_and_loses_controls() {
        assert_eq!(line(HOSTILE), r"a\u{1b}[2J\r\n\u{9b}\u{202e}é日");
        assert_eq!(line(&line(HOSTILE)), line(HOSTILE));
    }

    #[test]
    fn a_payload_keeps_its_lines() {
        assert_eq!(payload(b"a\tb\n\x1b\xff"), "a\tb\n\\u{1b}\\xff\n");
        assert_eq!(payload(b""), "");
    }

    #[test]
    fn json_keeps_its_value() {
        let escaped = json(&serde_json::to_string_pretty(&[HOSTILE]).unwrap());
        assert!(!escaped.chars().any(|c| c != '\n' && is_hazard(c)));
        assert_eq!(serde_json::from_str::<[String; 1]>(&escaped).unwrap(), [HOSTILE]);
    }
}
