//! A setting's value before it is parsed.

use std::fmt::{self, Display, Write};

use weft_client::text::is_hazard;

use super::parse::Parsed;

/// A value as it was written. Every source gives text, so all of them accept the same spellings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Input {
    Text(String),
    List(Vec<String>),
}

impl Input {
    pub fn text(&self) -> Parsed<&str> {
        match self {
            Self::Text(text) => Ok(text.trim()),
            Self::List(_) => Err("expected one value, not a list".into()),
        }
    }

    pub fn list(&self) -> Vec<&str> {
        match self {
            Self::Text(text) => text.split(',').map(str::trim).collect(),
            Self::List(items) => items.iter().map(|item| item.trim()).collect(),
        }
    }

    pub fn expected(&self, what: impl Display) -> String {
        format!("expected {what}, not {self}")
    }
}

impl From<&str> for Input {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

/// Formats the value as TOML.
impl Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => {
                let number = text.parse::<i64>().is_ok_and(|number| number.to_string() == *text);
                if number || text.parse::<bool>().is_ok() {
                    f.write_str(text)
                } else {
                    Quoted(text).fmt(f)
                }
            }
            Self::List(items) => {
                let items: Vec<_> = items.iter().map(|item| Quoted(item).to_string()).collect();
                write!(f, "[{}]", items.join(", "))
            }
        }
    }
}

/// A one-line TOML string. The toml crate would leave terminal control characters unescaped.
pub(super) struct Quoted<'a>(pub(super) &'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.chars().try_for_each(|c| match c {
            '"' | '\\' => write!(f, "\\{c}"),
            _ if is_hazard(c) => write!(f, "\\u{:04X}", u32::from(c)),
            _ => f.write_char(c),
        })?;
        f.write_char('"')
    }
}
