//! Many daemons' replies, as one output.

use std::{collections::HashMap, hash::Hash};

use serde_json::Value;
use weft_client::hostlist;

use super::Reply;
use crate::{error::Error, escape, render::value::count};

/// What went wrong, without the daemon's address, so that equal failures are grouped.
fn problem(error: &Error) -> String {
    match error {
        Error::Client(error) => error.problem(),
        _ => error.to_string(),
    }
}

/// The items that have each distinct key, in the order of the first of them.
fn group<K: Hash + Eq, T>(items: impl Iterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let (mut places, mut groups) = (HashMap::new(), Vec::new());
    for item in items {
        let place = *places.entry(key(&item)).or_insert_with(|| {
            groups.push(Vec::new());
            groups.len() - 1
        });
        groups[place].push(item);
    }
    groups
}

/// Answers that differ only in their moments and ages are shown once, as the first node gave it.
pub(super) fn table(replies: &[Reply<'_, ()>]) -> String {
    let section = |alike: Vec<&Reply<'_, ()>>| {
        let (first, text) = (alike[0].node, &alike[0].printed.text);
        let mut note = count(alike.len() as u64, "node");
        if alike.iter().any(|it| it.printed.text != *text) {
            note += &format!(", with the times of {first}");
        }
        let list = hostlist::fold(alike.iter().map(|it| it.node));
        format!("== {} ==\n{text}", escape::line(&format!("{list} ({note})")))
    };
    let printed = replies.iter().filter(|reply| !reply.printed.text.is_empty());
    let groups = group(printed, |&reply| &reply.printed.without_times);
    groups.into_iter().map(section).collect::<Vec<_>>().join("\n")
}

/// A command that printed several responses has them in a list.
pub(super) fn json(replies: &[Reply<'_, ()>]) -> String {
    let line = |reply: &Reply<'_, ()>| {
        let response = match reply.printed.text.lines().collect::<Vec<_>>()[..] {
            [] => String::new(),
            [one] => format!(r#","response":{one}"#),
            ref many => format!(r#","response":[{}]"#, many.join(",")),
        };
        let error = reply.result.as_ref().err().map(|error| Value::from(problem(error)));
        let error = error.map(|error| format!(r#","error":{error}"#)).unwrap_or_default();
        escape::json(&format!(r#"{{"node":{}{response}{error}}}"#, Value::from(reply.node))) + "\n"
    };
    replies.iter().map(line).collect()
}

/// A line for each distinct failure.
pub(super) fn failures(replies: &[Reply<'_, ()>]) -> Vec<String> {
    let failed =
        replies.iter().filter_map(|it| Some((it.node, problem(it.result.as_ref().err()?))));
    let line = |alike: Vec<(&str, String)>| {
        format!("{}: {}", hostlist::fold(alike.iter().map(|(node, _)| *node)), alike[0].1)
    };
    group(failed, |(_, problem)| problem.clone()).into_iter().map(line).collect()
}
