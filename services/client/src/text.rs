//! Text for people, which weftd and weftctl write alike.

use std::{
    fmt::{self, Write},
    time::Duration,
};

use weft_proto::v1::{Subject, SubjectKind};

/// True for a character that moves the cursor, starts a control sequence or reorders text.
pub fn is_hazard(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Displays text on one line, with its hazards escaped, so that it cannot control a terminal.
pub struct Escaped<'a>(pub &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            if is_hazard(c) { write!(f, "{}", c.escape_default()) } else { f.write_char(c) }
        })
    }
}

/// A message for a terminal, whatever it quotes: escaped, and cut if it is long.
pub fn line(text: &str) -> String {
    excerpt(&Escaped(text).to_string())
}

/// The most of one message that is shown. Only a value that it quotes can make it longer.
///
/// Limit (Files): Length of a line in a usage error.
/// Past it: The line is truncated.
const MAX_EXCERPT_BYTES: usize = 1024;

/// Cuts the middle out of a long message. Its start names the place, and its end gives the cause.
pub fn excerpt(text: &str) -> String {
    if text.len() <= MAX_EXCERPT_BYTES {
        return text.into();
    }
    // Leaves room for the note of the cut, so that a second call cuts nothing more.
    let half = MAX_EXCERPT_BYTES / 2 - 32;
    let (end, start) = (text.floor_char_boundary(half), text.ceil_char_boundary(text.len() - half));
    format!("{}...({} bytes cut)...{}", &text[..end], start - end, &text[start..])
}

/// A duration to three figures, or in its two largest units from a minute up.
pub fn brief(duration: Duration) -> String {
    let two_units = |count: u64, per: u64, large, small| match count % per {
        0 => format!("{}{large}", count / per),
        rest => format!("{}{large}{rest}{small}", count / per),
    };
    match (duration.as_secs(), duration.as_secs_f64()) {
        _ if duration.is_zero() => "0s".to_owned(),
        (0, seconds) if seconds < 0.000_999_5 => three_figures(seconds * 1e6) + "µs",
        (0, seconds) if seconds < 0.999_5 => three_figures(seconds * 1e3) + "ms",
        (0..60, seconds) => three_figures(seconds) + "s",
        (seconds @ 60..3600, _) => two_units(seconds, 60, "m", "s"),
        (seconds @ 3600..86_400, _) => two_units(seconds / 60, 60, "h", "m"),
        (seconds, _) => two_units(seconds / 3600, 24, "d", "h"),
    }
}

/// A number to three significant figures, without trailing zeros. From 100 up it is a whole number.
pub fn three_figures(number: f64) -> String {
    let text = match number {
        ..10.0 => format!("{number:.2}"),
        10.0..100.0 => format!("{number:.1}"),
        _ => return format!("{number:.0}"),
    };
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// Bits a second, to three figures.
pub fn bit_rate(rate: f64) -> String {
    let (scale, unit) = if rate < 1e9 { (1e6, "Mb/s") } else { (1e9, "Gb/s") };
    format!("{}{unit}", three_figures(rate / scale))
}

/// A number with its noun, such as `1 path` or `2 paths`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// What a diagnosis is about, such as `gpu7 mlx5_0:1`. It is empty for the fabric.
pub fn subject(subject: &Subject) -> String {
    let end = |node: &str, port: &str| format!("{node} {port}").trim().to_owned();
    let (near, far) = (end(&subject.node, &subject.port), end(&subject.peer, &subject.peer_port));
    match subject.kind() {
        SubjectKind::Path => format!("{near} to {far}"),
        SubjectKind::Rail if near == far || far.is_empty() => format!("rail {near}"),
        SubjectKind::Rail => format!("rails {near} and {far}"),
        SubjectKind::Program if !subject.job.is_empty() => format!("{} on {near}", subject.job),
        _ => near,
    }
}
