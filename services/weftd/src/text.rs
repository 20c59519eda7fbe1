//! Text for people, and handling for what users and peers wrote.

use std::fmt::{self, Write};

pub(crate) use weft_client::text::{brief, counted};
use weft_client::text::{excerpt, is_hazard};

/// Displays text on one line, with nothing in it that a terminal would obey.
pub(crate) struct Escaped<'a>(pub(crate) &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            if is_hazard(c) { write!(f, "{}", c.escape_default()) } else { f.write_char(c) }
        })
    }
}

/// A message for a terminal, whatever it quotes: escaped, and cut if it is long.
pub(crate) fn line(text: &str) -> String {
    excerpt(&Escaped(text).to_string())
}

/// Cuts `text` to at most `limit` bytes, and marks the cut.
pub(crate) fn clip(mut text: String, limit: usize) -> String {
    const MARK: &str = "...";
    if text.len() > limit {
        text.truncate(text.floor_char_boundary(limit.saturating_sub(MARK.len())));
        text.push_str(MARK);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_terminal_obeys_is_escaped() {
        let shown = Escaped("a\n\x1b[2J\u{9b}\u{202e}\u{200f} \"é\"").to_string();
        assert_eq!(shown, r#"a\n\u{1b}[2J\u{9b}\u{202e}\u{200f} "é""#);
    }

    #[test]
    fn a_cut_falls_between_characters() {
        assert_eq!(clip("ééé".into(), 6), "ééé");
        assert_eq!(clip("éééé".into(), 6), "é...");
    }
}
