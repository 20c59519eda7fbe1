//! A group of settings, and the macro that defines one.

use super::{ConfigError, Entry, Input, Source, Table};

/// A setting's value, and where it came from.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting<T> {
    pub value: T,
    pub source: Source,
    input: Input,
}

impl<T> Setting<T> {
    pub fn new(
        input: Input,
        source: Source,
        parse: impl Fn(&Input) -> Result<T, String>,
    ) -> Result<Self, String> {
        Ok(Self { value: parse(&input)?, source, input })
    }

    pub fn row(&self, key: &'static str) -> Row<'_> {
        Row { key, input: &self.input, source: self.source }
    }
}

/// A setting of any type, as it was written.
pub struct Row<'a> {
    pub key: &'a str,
    pub input: &'a Input,
    pub source: Source,
}

/// When a new value takes effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Applies {
    OnReload,
    OnRestart,
}

/// What the manual says of a setting.
pub struct Definition {
    pub key: &'static str,
    pub default: String,
    pub applies: Applies,
    pub meaning: &'static str,
}

pub trait Group: Clone {
    fn defaults() -> Result<Self, String>;
    fn definitions() -> Vec<Definition>;
    /// The file's tables whose keys hold names.
    fn tables() -> Vec<Table>;
    /// `None` when the key is not one of this group's.
    fn set(&mut self, entry: &Entry) -> Option<Result<(), String>>;
    /// Checks what only the whole file can show.
    fn finish(&mut self) -> Result<(), ConfigError>;
    fn rows(&self) -> Vec<Row<'_>>;
    /// Takes from `new` what applies on reload, and lists every key whose value differs.
    fn adopt(&mut self, new: Self) -> Vec<(&'static str, Applies)>;

    fn keys() -> Vec<&'static str> {
        Self::definitions().iter().map(|definition| definition.key).collect()
    }
}

/// Defines a [`Group`]. Each row has its meaning as a comment, and then
/// `key => field: type = default, parser, when it applies;`. A default that depends on the node is
/// followed by `=> "its description"`. Other groups can follow as `parts`, each in an `Arc`.
#[macro_export]
macro_rules! settings {
    (
        $vis:vis struct $name:ident {
            $($(#[doc = $meaning:literal])+
            $key:literal => $field:ident: $type:ty = $default:expr $(=> $described:literal)?, $parse:expr, $applies:ident;)*
        }
        $(parts { $($part:ident: $group:ty,)+ })?
    ) => {
        #[derive(Clone, Debug, PartialEq)]
        $vis struct $name {
            $($(#[doc = $meaning])+ $vis $field: $crate::settings::Setting<$type>,)*
            $($($vis $part: std::sync::Arc<$group>,)+)?
        }

        const _: () = {
            use $crate::settings::{Applies, ConfigError, Definition, Entry, Group, Input, Row, Setting, Source, Table};

            impl Group for $name {
                fn defaults() -> Result<Self, String> {
                    Ok(Self {
                        $($field: Setting::new(Input::from($default), Source::Default, $parse)
                            .map_err(|problem| format!("{}: {problem}", $key))?,)*
                        $($($part: <$group>::defaults()?.into(),)+)?
                    })
                }

                fn definitions() -> Vec<Definition> {
                    let own = [$(Definition {
                        key: $key,
                        default: None$(.or(Some($described.to_owned())))?
                            .unwrap_or_else(|| format!("`{}`", Input::from($default))),
                        applies: Applies::$applies,
                        meaning: concat!($($meaning),+),
                    }),*];
                    own.into_iter()$($(.chain(<$group>::definitions()))+)?.collect()
                }

                fn tables() -> Vec<Table> {
                    std::iter::empty()$($(.chain(<$group>::tables()))+)?.collect()
                }

                fn set(&mut self, entry: &Entry) -> Option<Result<(), String>> {
                    match entry.key.as_str() {
                        $($key => Some(Setting::new(entry.input.clone(), entry.source, $parse)
                            .map(|new| self.$field = new)),)*
                        _ => None$($(.or_else(|| std::sync::Arc::make_mut(&mut self.$part).set(entry)))+)?,
                    }
                }

                fn finish(&mut self) -> Result<(), ConfigError> {
                    $($(std::sync::Arc::make_mut(&mut self.$part).finish()?;)+)?
                    Ok(())
                }

                fn rows(&self) -> Vec<Row<'_>> {
                    [$(self.$field.row($key)),*].into_iter()$($(.chain(self.$part.rows()))+)?.collect()
                }

                fn adopt(&mut self, new: Self) -> Vec<(&'static str, Applies)> {
                    let mut changed = Vec::new();
                    $(
                        if self.$field.value != new.$field.value {
                            changed.push(($key, Applies::$applies));
                        }
                        if Applies::$applies == Applies::OnReload {
                            self.$field = new.$field;
                        }
                    )*
                    $($(
                        let part = std::sync::Arc::unwrap_or_clone(new.$part);
                        changed.extend(std::sync::Arc::make_mut(&mut self.$part).adopt(part));
                    )+)?
                    changed
                }
            }
        };
    };
}
