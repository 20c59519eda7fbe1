//! Many daemons' replies, as one output.

use std::collections::HashMap;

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

/// Each distinct text with the nodes that gave it, in the order of the first of them.
fn group<'a>(texts: impl Iterator<Item = (&'a str, String)>) -> Vec<(Vec<&'a str>, String)> {
    let (mut places, mut groups) = (HashMap::new(), Vec::<(Vec<_>, String)>::new());
    for (node, text) in texts {
        let place = *places.entry(text).or_insert_with_key(|text| {
            groups.push((Vec::new(), text.clone()));
            groups.len() - 1
        });
        groups[place].0.push(node);
    }
    groups
}

pub(super) fn table(replies: &[Reply<'_, ()>]) -> String {
    let printed = replies.iter().filter(|reply| !reply.printed.is_empty());
    let section = |(nodes, text): (Vec<&str>, String)| {
        let (size, list) = (count(nodes.len() as u64, "node"), hostlist::fold(nodes));
        format!("== {} ({size}) ==\n{text}", escape::line(&list))
    };
    let groups = group(printed.map(|reply| (reply.node, reply.printed.clone())));
    groups.into_iter().map(section).collect::<Vec<_>>().join("\n")
}

/// A command that printed several responses has them in a list.
pub(super) fn json(replies: &[Reply<'_, ()>]) -> String {
    let line = |reply: &Reply<'_, ()>| {
        let response = match reply.printed.lines().collect::<Vec<_>>()[..] {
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
    let line = |(nodes, text)| format!("{}: {text}", hostlist::fold(nodes));
    group(failed).into_iter().map(line).collect()
}
