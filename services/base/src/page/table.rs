//! Tables, and their pages. On a narrow screen each row is a block, with a label on each cell.

use maud::{Markup, html};

use super::{View, widgets::number};

/// The rows on one page.
pub const PAGE_ROWS: usize = 20;
/// The most rows that a section keeps, over all of its pages.
pub const MAX_ROWS: usize = 1000;

/// A column's heading, and how its cells are set.
#[derive(Clone, Copy)]
pub enum Column {
    /// Stays on one line.
    Short(&'static str),
    /// A name or a sentence, which may be long.
    Text(&'static str),
    Number(&'static str),
}

impl Column {
    fn class_and_heading(self) -> (&'static str, &'static str) {
        match self {
            Self::Short(heading) => ("short", heading),
            Self::Text(heading) => ("text", heading),
            Self::Number(heading) => ("num", heading),
        }
    }
}

#[derive(Clone)]
pub struct Row {
    /// Unique in its table. A refresh keeps the row that has the same key.
    pub key: String,
    pub cells: Vec<Markup>,
}

impl Row {
    pub fn new(key: impl Into<String>, cells: impl IntoIterator<Item = Markup>) -> Self {
        Self { key: key.into(), cells: cells.into_iter().collect() }
    }
}

/// `chosen` is the key of the row to mark.
pub fn table(columns: &[Column], rows: &[Row], chosen: Option<&str>) -> Markup {
    let columns = columns.iter().map(|it| it.class_and_heading());
    html! {
        div.card.table.rows { table {
            thead { tr { @for (class, heading) in columns.clone() { th class=(class) { (heading) } } } }
            tbody { @for row in rows {
                tr.chosen[chosen == Some(&row.key)] data-key=(row.key) {
                    @for ((class, heading), cell) in columns.clone().zip(&row.cells) {
                        td class=(class) data-label=(heading) { (cell) }
                    }
                }
            } }
        } }
    }
}

/// One page of `rows`. The parameter `key` has the page's number.
pub fn paged(view: &View, key: &str, columns: &[Column], rows: &[Row]) -> Markup {
    let (shown, pages) = page_of(view, key, rows);
    html! { (table(columns, shown, None)) (pages) }
}

/// The items on the page that the parameter `key` names, and the links to the other pages.
pub fn page_of<'a, T>(view: &View, key: &str, items: &'a [T]) -> (&'a [T], Markup) {
    let last = items.len().div_ceil(PAGE_ROWS).max(1);
    let page = view.get(key).parse().unwrap_or(1).clamp(1, last);
    let (start, end) = ((page - 1) * PAGE_ROWS, items.len().min(page * PAGE_ROWS));
    let link = |page: usize| view.link(key, &page.to_string());
    let links = html! {
        @if last > 1 {
            nav.pages {
                span.dim { (start + 1) " to " (end) " of " (number(items.len() as u64)) }
                @if page > 1 { a rel="prev" href=(link(page - 1)) { "Previous" } }
                @if page < last { a rel="next" href=(link(page + 1)) { "Next" } }
            }
        }
    };
    (&items[start..end], links)
}

/// The links of a history that the API pages, newest first. The parameter `key` has the token.
pub fn older(view: &View, key: &str, next_page_token: &str) -> Markup {
    html! {
        nav.pages {
            @if !view.get(key).is_empty() { a rel="first" href=(view.link(key, "")) { "Newest" } }
            @if !next_page_token.is_empty() { a rel="next" href=(view.link(key, next_page_token)) { "Older" } }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_page_number_gives_a_page() {
        let items = Vec::from_iter(0..45);
        let first = |query| page_of(&View::of(query), "p", &items).0[0];
        assert_eq!(["", "p=0", "p=x", "p=2", "p=99"].map(first), [0, 0, 0, 20, 40]);
        assert!(page_of(&View::of("p=2"), "p", &items[..0]).0.is_empty());
    }
}
