//! Reports clap's usage errors safely.

use std::io::{self, Write};

use clap::error::{ContextKind, ContextValue};

use crate::text;

/// Exits as clap would, but escapes and cuts the arguments that its message quotes.
pub fn exit(mut error: clap::Error) -> ! {
    let unsafe_values = error.context().filter_map(|(kind, value)| match value {
        ContextValue::String(raw) if text::line(raw) != *raw => Some((kind, text::line(raw))),
        _ => None,
    });
    let unsafe_values: Vec<_> = unsafe_values.collect();
    if unsafe_values.is_empty() {
        error.exit();
    }
    for (kind, text) in unsafe_values {
        error.insert(kind, ContextValue::String(text));
    }
    // The tip quotes the argument again, and so may a parser's own message.
    error.remove(ContextKind::Suggested);
    let message: String = error.to_string().lines().map(|line| text::line(line) + "\n").collect();
    let _ = io::stderr().write_all(message.as_bytes());
    std::process::exit(error.exit_code())
}
