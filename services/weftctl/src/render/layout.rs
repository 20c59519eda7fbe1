//! Tables, labelled fields and lines. All of them escape what they are given.

use comfy_table::{CellAlignment, presets};

use crate::escape;

const TEXT_WIDTH: usize = 78;

/// Columns under headings. A heading that starts with `>` is aligned to the right, for numbers.
pub(super) struct Table<const N: usize> {
    headings: [&'static str; N],
    rows: Vec<[String; N]>,
}

impl<const N: usize> Table<N> {
    pub(super) fn new(
        headings: [&'static str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Self {
        Self { headings, rows: rows.into_iter().collect() }
    }

    /// The table, or nothing if it has no rows.
    pub(super) fn text(&self) -> String {
        if self.rows.is_empty() {
            return String::new();
        }
        let headings = self.headings.map(|heading| heading.trim_start_matches('>').to_owned());
        let rows = self.rows.iter().map(|row| row.each_ref().map(|text| cell(text)));
        align([headings].into_iter().chain(rows), self.headings.map(|h| h.starts_with('>')))
    }

    /// The table as a page of a list of `things`, which may be empty or cut short.
    pub(super) fn list(&self, things: &str, next_page_token: &str) -> String {
        match (self.rows.is_empty(), next_page_token.is_empty()) {
            (true, _) => line(format!("No {things}.")),
            (false, true) => self.text(),
            (false, false) => self.text() + &line(format!("More {things} lie beyond --limit.")),
        }
    }
}

/// For a wide table, each cell comes with its heading.
impl<const N: usize> FromIterator<[(&'static str, String); N]> for Table<N> {
    fn from_iter<I: IntoIterator<Item = [(&'static str, String); N]>>(rows: I) -> Self {
        let mut rows = rows.into_iter().peekable();
        let headings = rows.peek().map_or([""; N], |row| row.each_ref().map(|cell| cell.0));
        Self::new(headings, rows.map(|row| row.map(|(_, text)| text)))
    }
}

/// A table whose columns are known only at run time. Each row has a name, and then figures.
pub(super) fn matrix(rows: impl Iterator<Item = Vec<String>>, figures: usize) -> String {
    let rows = rows.map(|row| Vec::from_iter(row.iter().map(|text| cell(text))));
    align(rows, (0..=figures).map(|column| column > 0))
}

/// Values beside their labels. Empty ones are left out.
pub(super) fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let present = fields.into_iter().filter(|(_, value)| !value.is_empty());
    align(present.map(|(label, value)| [label.to_owned(), escape::line(&value)]), [false; 2])
}

/// A row of a watch, whose widths are fixed since its later rows are unknown.
pub(super) fn row<const N: usize>(widths: [usize; N], cells: [&str; N]) -> String {
    let padded = widths.iter().zip(cells).map(|(&width, text)| format!("{:width$}  ", cell(text)));
    line(padded.collect::<String>().trim_end())
}

pub(super) fn line(text: impl AsRef<str>) -> String {
    escape::line(text.as_ref()) + "\n"
}

/// Indented and wrapped. A command stays on one line, so that it can be copied.
pub(super) fn paragraph(text: &str) -> String {
    let mut in_command = false;
    let words = text.split(|c| {
        in_command ^= c == '`';
        c == ' ' && !in_command
    });
    let mut lines: Vec<String> = Vec::new();
    for word in words {
        match lines.last_mut() {
            Some(last) if last.chars().count() + word.chars().count() < TEXT_WIDTH => {
                *last += &format!(" {word}");
            }
            _ => lines.push(format!("  {word}")),
        }
    }
    lines.iter().map(line).collect()
}

/// The parts that are not empty, with a blank line between them.
pub(super) fn sections(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

/// An empty cell would shift the columns after it, for awk and for the eye.
fn cell(text: &str) -> String {
    if text.is_empty() { "-".to_owned() } else { escape::line(text) }
}

fn align(
    rows: impl Iterator<Item: Into<comfy_table::Row>>,
    right: impl IntoIterator<Item = bool>,
) -> String {
    let mut table = comfy_table::Table::new();
    table.load_preset(presets::NOTHING).add_rows(rows);
    for (column, right) in table.column_iter_mut().zip(right) {
        column.set_padding((0, 2));
        column.set_cell_alignment(if right { CellAlignment::Right } else { CellAlignment::Left });
    }
    table.lines().map(|line| line.trim_end().to_owned() + "\n").collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_whatever_they_hold() {
        let rows = [["日本", "7", ""], ["a\nb", "1000", "x"]].map(|row| row.map(str::to_owned));
        assert_eq!(
            Table::new(["NAME", ">N", "NOTE"], rows).text(),
            "NAME     N  NOTE\n日本     7  -\na\\nb  1000  x\n"
        );
    }

    #[test]
    fn a_list_says_when_it_is_empty_or_cut_short() {
        assert_eq!(Table::new(["A"], []).list("events", ""), "No events.\n");
        let table = Table::new(["A"], [["1".to_owned()]]);
        assert_eq!(table.list("events", "next"), "A\n1\nMore events lie beyond --limit.\n");
    }
}
