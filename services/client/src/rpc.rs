//! What all calls have in common: deadlines, pages and request ids.

use std::{num::NonZeroUsize, time::Duration};

use tonic::{Response, Status};

use crate::{Error, Result};

/// A write to a busy disk can take seconds.
///
/// Limit (weftctl): Time that weftctl waits for an answer, in addition to the command's
/// `--timeout`.
/// Past it: The command fails.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_PAGE_SIZE: usize = 1000;

/// Awaits a call that the daemon answers at once, for up to 30 s.
pub async fn answer<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    with_deadline(Duration::ZERO, call).await.map(Response::into_inner)
}

/// Awaits a call, or a stream's next item, that may block for `wait`. The deadline is 30 s later.
pub async fn with_deadline<T>(
    wait: Duration,
    call: impl Future<Output = Result<T, Status>>,
) -> Result<T> {
    let deadline = wait.saturating_add(RESPONSE_TIMEOUT);
    Ok(tokio::time::timeout(deadline, call).await.or(Err(Error::Timeout(deadline)))??)
}

/// Follows a list to its end or to `limit`, and gives the last page with the items of them all.
///
/// `fetch` takes a page's size and token. `parts` gives a page's items and its next token.
pub async fn pages<Page, Item>(
    limit: Option<NonZeroUsize>,
    mut fetch: impl AsyncFnMut(i32, String) -> Result<Response<Page>, Status>,
    parts: fn(&mut Page) -> (&mut Vec<Item>, &mut String),
) -> Result<Page> {
    let limit = limit.map_or(usize::MAX, NonZeroUsize::get);
    let (mut all, mut token) = (Vec::new(), String::new());
    loop {
        let mut page = answer(fetch((limit - all.len()).min(MAX_PAGE_SIZE) as i32, token)).await?;
        let (items, next) = parts(&mut page);
        all.append(items);
        if next.is_empty() || all.len() >= limit {
            *items = all;
            return Ok(page);
        }
        token = next.clone();
    }
}

/// A value that makes a create safe for a proxy to retry.
pub fn request_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn numbers(limit: usize) -> (Vec<i32>, String) {
        let fetch = async |size: i32, token: String| {
            assert!((1..=1000).contains(&size));
            let start = token.parse().unwrap_or(0);
            let end = (start + size).min(2500);
            let next = if end < 2500 { end.to_string() } else { String::new() };
            Ok(Response::new((Vec::from_iter(start..end), next)))
        };
        pages(NonZeroUsize::new(limit), fetch, |(items, next)| (items, next)).await.unwrap()
    }

    #[tokio::test]
    async fn pages_are_merged_up_to_the_limit() {
        assert_eq!(numbers(0).await, ((0..2500).collect(), String::new()));
        assert_eq!(numbers(9000).await, ((0..2500).collect(), String::new()));
        assert_eq!(numbers(1001).await, ((0..1001).collect(), "1001".to_owned()));
    }
}
