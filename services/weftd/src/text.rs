//! Text for people, and handling for what users and peers wrote.

use std::{
    fmt::{self, Write},
    time::Duration,
};

/// Displays text on one line, with nothing in it that a terminal would obey.
pub(crate) struct Escaped<'a>(pub(crate) &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            // Line separators and the marks that reorder text are not "control" to Unicode.
            if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
                write!(f, "{}", c.escape_default())
            } else {
                f.write_char(c)
            }
        })
    }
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

/// A duration to about three figures, or in its two largest units from a minute up.
pub(crate) fn brief(duration: Duration) -> String {
    let (number, unit) = match (duration.as_secs(), duration.as_secs_f64()) {
        _ if duration.is_zero() => return "0s".into(),
        (0, seconds) if seconds < 0.000_999_5 => (seconds * 1e6, "µs"),
        (0, seconds) if seconds < 0.999_5 => (seconds * 1e3, "ms"),
        (0..60, seconds) => (seconds, "s"),
        (seconds, _) => {
            let whole = humantime::format_duration(Duration::from_secs(seconds)).to_string();
            return whole.split(' ').take(2).collect::<Vec<_>>().join(" ");
        }
    };
    let decimals = usize::from(number < 10.0) + usize::from(number < 100.0);
    let rounded: f64 = format!("{number:.decimals$}").parse().unwrap_or(number);
    format!("{rounded}{unit}")
}

/// A number with its noun, such as `1 path` or `2 paths`.
pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_terminal_obeys_is_escaped() {
        let shown = Escaped("a\n\x1b[2J\u{9b}\u{202e} \"é\"").to_string();
        assert_eq!(shown, r#"a\n\u{1b}[2J\u{9b}\u{202e} "é""#);
    }

    #[test]
    fn a_duration_takes_the_unit_that_fits() {
        let shown = [0, 250, 1_234, 999_900, 12_340_000, 3_725_000_000]
            .map(|micros| brief(Duration::from_micros(micros)));
        assert_eq!(shown, ["0s", "250µs", "1.23ms", "1s", "12.3s", "1h 2m"]);
    }

    #[test]
    fn a_cut_falls_between_characters() {
        assert_eq!(clip("ééé".into(), 6), "ééé");
        assert_eq!(clip("éééé".into(), 6), "é...");
    }
}
