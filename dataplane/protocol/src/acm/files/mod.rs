//! ibacm's four files. Each has one record per line, with words separated by spaces or tabs.

mod addresses;
mod hosts;
mod lines;
mod options;
mod routes;
#[cfg(test)]
mod tests;

pub use addresses::{AddressFile, LocalAddress};
pub use hosts::HostsFile;
pub use lines::FileError;
pub use options::{Given, Notice, OptionsFile};
pub use routes::RouteFile;

/// Hexadecimal, with or without `0x`.
fn hexadecimal(word: &str) -> Option<u64> {
    let digits = without_0x(word).unwrap_or(word);
    u64::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))
}

fn without_0x(word: &str) -> Option<&str> {
    word.strip_prefix("0x").or_else(|| word.strip_prefix("0X"))
}
