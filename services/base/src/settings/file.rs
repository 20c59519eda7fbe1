//! Reads the TOML file into keys and values that remember their lines.

use std::path::Path;

use toml::de::{DeTable, DeValue};
use toml_parser::{Source, lexer::TokenKind};
use weft_client::text_file;

use super::{ConfigError, Entry, Input, Table, check_key_length};

/// Room for 65,536 peers of two keys each, and for everything else.
///
/// Limit (Files): Keys in the configuration file.
/// Past it: The file is refused.
const MAX_KEYS: usize = 250_000;
/// The parser allocates a kilobyte per table, and two bytes of a dotted key can create one.
///
/// Limit (Files): Tables, lists and dots in keys, in the configuration file.
/// Past it: The file is refused.
const MAX_TABLES: usize = 400_000;
/// The toml crate's limit on a key's parts and on nested values. Its error does not give it.
///
/// Limit (Files): Depth of nested keys and values.
/// Past it: The file is refused.
const MAX_DEPTH: usize = 80;

pub(super) fn read(path: &Path, declared: &[Table]) -> Result<Vec<Entry>, ConfigError> {
    let text = text_file::read(path).map_err(|error| ConfigError::new(path.display(), error))?;
    let line_ends: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
    let line_of = |offset: usize| 1 + line_ends.partition_point(|&end| end < offset);
    let place = |offset: usize| format!("{}:{}", path.display(), line_of(offset));
    let openers = [TokenKind::Dot, TokenKind::LeftCurlyBracket, TokenKind::LeftSquareBracket];
    let mut tables = Source::new(&text).lex().filter(|token| openers.contains(&token.kind()));
    if let Some(token) = tables.nth(MAX_TABLES) {
        let problem = format!("the file has over {MAX_TABLES} tables, lists and dots in keys");
        return Err(ConfigError::new(place(token.span().start()), problem));
    }
    let table = DeTable::parse(&text).map_err(|error| {
        let offset = error.span().map(|span| span.start);
        if !error.message().contains("recurs") {
            return ConfigError::new(place(offset.unwrap_or(0)), error.message());
        }
        let place = offset.map_or_else(|| path.display().to_string(), place);
        ConfigError::new(place, format!("keys and values nest at most {MAX_DEPTH} deep"))
    })?;
    let mut entries = Vec::new();
    flatten(table.get_ref(), "", declared, &place, &mut entries)?;
    Ok(entries)
}

fn flatten(
    table: &DeTable<'_>,
    prefix: &str,
    declared: &[Table],
    place_of: &impl Fn(usize) -> String,
    entries: &mut Vec<Entry>,
) -> Result<(), ConfigError> {
    for (name, value) in table {
        let key = format!("{prefix}{}", name.get_ref());
        let place = place_of(name.span().start);
        let blame = |problem: String| ConfigError::new(&place, problem);
        check_key_length(&key).map_err(blame)?;
        if entries.len() == MAX_KEYS {
            return Err(blame(format!("the file has over {MAX_KEYS} keys")));
        }
        let input = match value.get_ref() {
            DeValue::Table(table) => {
                let needs = declared.iter().find_map(|it| it.rest_of(&key).and(it.needs));
                if let Some(needs) = needs.filter(|_| table.is_empty()) {
                    return Err(blame(format!("{key}: the table is empty; it needs {needs}")));
                }
                flatten(table, &format!("{key}."), declared, place_of, entries)?;
                continue;
            }
            DeValue::Array(items) => {
                let items = items.iter().map(|item| scalar(item.get_ref()));
                items.collect::<Option<_>>().map(Input::List)
            }
            value => scalar(value).map(Input::Text),
        };
        let input =
            input.ok_or_else(|| blame(format!("{key}: lists cannot nest, or hold tables")))?;
        entries.push(Entry { place, key, input, source: super::Source::File });
    }
    Ok(())
}

fn scalar(value: &DeValue<'_>) -> Option<String> {
    Some(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map_or_else(|_| number.to_string(), |number| number.to_string()),
        DeValue::Float(number) => number.to_string(),
        DeValue::Boolean(truth) => truth.to_string(),
        DeValue::Datetime(time) => time.to_string(),
        DeValue::Array(_) | DeValue::Table(_) => return None,
    })
}
