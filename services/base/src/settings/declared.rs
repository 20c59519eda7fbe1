//! The file's tables whose keys hold names, such as `[listeners.NAME]`.

use std::{collections::BTreeMap, fmt::Debug, mem};

use super::{Applies, ConfigError, Definition, Entry, Group, Input, Row, Source, input::Quoted};

#[derive(Clone, Copy)]
pub struct Table {
    pub name: &'static str,
    /// The most items that the table may declare.
    pub max_items: usize,
    /// What the error for an empty item says it needs. With `None`, empty items are ignored.
    pub needs: Option<&'static str>,
}

impl Table {
    /// What follows the table's name, if `key` is in it.
    pub(super) fn rest_of(self, key: &str) -> Option<&str> {
        key.strip_prefix(self.name)?.strip_prefix('.')
    }
}

/// An item of a [`Table`].
pub trait Declaration: Clone + Debug + PartialEq + Send + Sync + 'static {
    const TABLE: Table;
    /// An item whose keys are still being read.
    type Draft: Clone + Debug + Default + PartialEq + Send + Sync;

    /// Splits the rest of a dotted key into the item's name and its own key. Names may have dots.
    fn split(rest: &str) -> Result<(&str, &str), String>;
    fn set(draft: &mut Self::Draft, name: &str, key: &str, input: &Input) -> Result<(), String>;
    fn complete(draft: Self::Draft, name: &str) -> Result<Self, String>;

    /// Refuses items that cannot exist together.
    fn check(_items: &BTreeMap<String, Placed<Self>>) -> Result<(), ConfigError> {
        Ok(())
    }
}

/// A declared item and its location. Equality ignores the location.
#[derive(Clone, Debug)]
pub struct Placed<T> {
    pub value: T,
    /// `FILE:LINE`.
    pub place: String,
}

impl<T: PartialEq> PartialEq for Placed<T> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

/// What the file declares in one table.
#[derive(Clone, Debug, PartialEq)]
pub struct Declared<T: Declaration> {
    /// By name.
    pub items: BTreeMap<String, Placed<T>>,
    drafts: BTreeMap<String, Placed<T::Draft>>,
    /// The values as written, under keys that are valid TOML.
    inputs: BTreeMap<String, Input>,
}

impl<T: Declaration> Declared<T> {
    fn set_key(&mut self, rest: &str, Entry { place, input, .. }: &Entry) -> Result<(), String> {
        let (Table { name: table, max_items, .. }, (name, key)) = (T::TABLE, T::split(rest)?);
        let new = || Placed { value: T::Draft::default(), place: place.clone() };
        T::set(&mut self.drafts.entry(name.into()).or_insert_with(new).value, name, key, input)?;
        if self.drafts.len() > max_items {
            return Err(format!("a node has at most {max_items} {table}"));
        }
        let key =
            match name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)) {
                true => format!("{table}.{name}.{key}"),
                false => format!("{table}.{}.{key}", Quoted(name)),
            };
        self.inputs.insert(key, input.clone()).map_or(Ok(()), |_| Err("it is given twice".into()))
    }
}

impl<T: Declaration> Group for Declared<T> {
    fn defaults() -> Result<Self, String> {
        Ok(Self { items: BTreeMap::new(), drafts: BTreeMap::new(), inputs: BTreeMap::new() })
    }

    fn definitions() -> Vec<Definition> {
        Vec::new()
    }

    fn tables() -> Vec<Table> {
        vec![T::TABLE]
    }

    fn set(&mut self, entry: &Entry) -> Option<Result<(), String>> {
        Some(self.set_key(T::TABLE.rest_of(&entry.key)?, entry))
    }

    fn finish(&mut self) -> Result<(), ConfigError> {
        for (name, Placed { value, place }) in mem::take(&mut self.drafts) {
            let blame =
                |problem| ConfigError::new(&place, format!("{}.{name}: {problem}", T::TABLE.name));
            let value = T::complete(value, &name).map_err(blame)?;
            self.items.insert(name, Placed { value, place });
        }
        T::check(&self.items)
    }

    fn rows(&self) -> Vec<Row<'_>> {
        self.inputs.iter().map(|(key, input)| Row { key, input, source: Source::File }).collect()
    }

    fn adopt(&mut self, new: Self) -> Vec<(&'static str, Applies)> {
        let differs = mem::replace(self, new).items != self.items;
        differs.then_some((T::TABLE.name, Applies::OnReload)).into_iter().collect()
    }
}
