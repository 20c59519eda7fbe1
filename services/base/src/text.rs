//! Formatting for people, and escaping of untrusted text.

pub use weft_client::text::{Escaped, brief, counted, line};

/// Cuts `text` to at most `limit` bytes, and marks the cut.
pub fn clip(mut text: String, limit: usize) -> String {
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
    fn a_cut_falls_between_characters() {
        assert_eq!(clip("ééé".into(), 6), "ééé");
        assert_eq!(clip("éééé".into(), 6), "é...");
    }
}
