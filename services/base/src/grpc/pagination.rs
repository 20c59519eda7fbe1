//! Pages of list calls, as common.proto describes them.
//!
//! A token holds the key of the last item sent, so pages stay right while items come and go, and a
//! checksum that ties it to the call's filters. A token is not secret, and grants nothing.

use std::{
    fmt::Display,
    hash::{DefaultHasher, Hash, Hasher},
    str::FromStr,
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use crate::error::{ApiError, invalid};

const DEFAULT_SIZE: usize = 100;
/// Limit (gRPC calls): Items in one page of a list.
/// Past it: The rest are on the next page.
const MAX_SIZE: usize = 1000;

/// The page that a call asks for, of items that are ordered by a `Key`.
pub struct Page<Key> {
    /// The key of the previous page's last item.
    pub after: Option<Key>,
    size: usize,
    scope: DefaultHasher,
}

impl<Key: Display + FromStr> Page<Key> {
    /// `scope` is the list's name with the call's filters, such as `("events", &subject)`.
    pub fn new(page_size: i32, page_token: &str, scope: impl Hash) -> Result<Self, ApiError> {
        let size = match usize::try_from(page_size) {
            Ok(0) => DEFAULT_SIZE,
            Ok(size) => size.min(MAX_SIZE),
            Err(_) => return Err(invalid("page_size", "must not be negative")),
        };
        let mut page = Self { after: None, size, scope: DefaultHasher::new() };
        scope.hash(&mut page.scope);
        if !page_token.is_empty() {
            let problem = "must be the next_page_token of the same call with the same filters";
            page.after =
                Some(page.decode(page_token).ok_or_else(|| invalid("page_token", problem))?);
        }
        Ok(page)
    }

    /// How many items to fetch: one more than fit, which shows whether another page follows.
    pub fn limit(&self) -> usize {
        self.size + 1
    }

    /// Cuts `items` down to the page, and gives the `next_page_token`.
    pub fn finish<T>(&self, items: &mut Vec<T>, key: impl FnOnce(&T) -> Key) -> String {
        if items.len() <= self.size {
            return String::new();
        }
        items.truncate(self.size);
        let key = key(&items[self.size - 1]).to_string();
        BASE64_URL_SAFE_NO_PAD.encode([&self.checksum(key.as_bytes()), key.as_bytes()].concat())
    }

    fn decode(&self, token: &str) -> Option<Key> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(token).ok()?;
        let (checksum, key) = bytes.split_first_chunk()?;
        (*checksum == self.checksum(key)).then(|| str::from_utf8(key).ok()?.parse().ok())?
    }

    fn checksum(&self, key: &[u8]) -> [u8; 8] {
        let mut hasher = self.scope.clone();
        hasher.write(key);
        hasher.finish().to_be_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_a_default_and_a_ceiling() {
        let size = |asked| Page::<u64>::new(asked, "", ()).map(|page| page.size).ok();
        assert_eq!(
            [0, 1, 1000, i32::MAX, -1].map(size),
            [Some(100), Some(1), Some(1000), Some(1000), None]
        );
    }

    #[test]
    fn a_token_goes_on_from_the_last_item_with_the_same_filters_only() {
        let page = Page::<u64>::new(2, "", "a").unwrap();
        assert_eq!(page.finish(&mut vec![7, 8], |&item| item), "");
        let mut items = vec![7, 8, 9];
        let token = page.finish(&mut items, |&item| item);
        assert_eq!(items, [7, 8]);
        assert_eq!(Page::<u64>::new(5, &token, "a").unwrap().after, Some(8));
        assert!(Page::<u64>::new(2, &token, "b").is_err());
        for bad in [&token[1..], &token[..4], "8", "é"] {
            assert!(Page::<u64>::new(2, bad, "a").is_err(), "{bad}");
        }
    }
}
