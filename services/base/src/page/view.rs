//! The reader's choices, which are the URL's query.

use std::collections::BTreeMap;

use maud::{Markup, html};

use crate::text::clip;

/// The one parameter without a value.
const PAUSED: &str = "paused";
/// Every link repeats the query, so these bound the page's size.
const MAX_PARAMETERS: usize = 16;
const MAX_KEY_BYTES: usize = 16;
const MAX_VALUE_BYTES: usize = 400;

/// A parameter has the name of the element that it changes: `?job=ID` fills `#job`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    values: BTreeMap<String, String>,
    pub(super) paused: bool,
}

impl View {
    pub(super) fn of(query: &str) -> Self {
        let mut view = Self::default();
        for (key, value) in form_urlencoded::parse(query.as_bytes()) {
            let fits = key.len() <= MAX_KEY_BYTES && view.values.len() < MAX_PARAMETERS;
            if key == PAUSED {
                view.paused = true;
            } else if fits && !value.trim().is_empty() {
                let value = clip(value.trim().into(), MAX_VALUE_BYTES);
                view.values.entry(key.into()).or_insert(value);
            }
        }
        view
    }

    /// Empty if it is not set.
    pub fn get(&self, key: &str) -> &str {
        self.values.get(key).map_or("", String::as_str)
    }

    /// An empty value removes the parameter.
    pub fn with(&self, key: &str, value: &str) -> Self {
        let mut view = self.clone();
        match value {
            "" => view.values.remove(key),
            _ => view.values.insert(key.into(), value.into()),
        };
        view
    }

    /// A link that sets one parameter, and leads to its element.
    pub fn link(&self, key: &str, value: &str) -> String {
        format!("{}#{key}", self.with(key, value).query())
    }

    /// Lets a form keep the parameters that it does not set.
    pub fn hidden_inputs(&self, except: &[&str]) -> Markup {
        html! {
            @for (key, value) in self.values.iter().filter(|it| !except.contains(&it.0.as_str())) {
                input type="hidden" name=(key) value=(value);
            }
            @if self.paused { input type="hidden" name=(PAUSED); }
        }
    }

    pub(super) fn pause_link(&self) -> String {
        Self { paused: !self.paused, ..self.clone() }.query()
    }

    /// A relative link, so that it works behind a proxy's prefix.
    fn query(&self) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(&self.values);
        if self.paused {
            query.append_key_only(PAUSED);
        }
        format!("?{}", query.finish())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_survives_its_link() {
        let view = View::of("connection=3-17&paused&peer=&&=");
        assert_eq!(view.query(), "?connection=3-17&paused");
        let view = view.with("job", "pod:a&b/<c> #d");
        assert_eq!(View::of(&view.query()[1..]), view);
    }

    #[test]
    fn a_long_query_is_cut() {
        let query = String::from_iter((0..100).map(|key| format!("{key}={}&", "x".repeat(600))));
        let view = View::of(&query);
        assert_eq!((view.values.len(), view.get("0").len()), (MAX_PARAMETERS, MAX_VALUE_BYTES));
    }
}
