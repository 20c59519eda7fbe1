//! The commands that make no sense on many daemons. They are known by their arguments where that
//! will do, so that a new command needs no entry here.

use std::ffi::OsStr;

use clap::{Arg, ArgMatches, Command, parser::ValueSource};

use super::innermost;
use crate::error::{Error, Result};

/// `command` is the innermost subcommand of `matches`.
pub(crate) fn check(command: &Command, matches: &ArgMatches) -> Result<()> {
    let (words, matches) = innermost(matches);
    let is_given = |argument: &&Arg| {
        matches.value_source(argument.get_id().as_str()) == Some(ValueSource::CommandLine)
    };
    let given = || command.get_arguments().filter(is_given);
    let is_id = |argument: &Arg| {
        let id = argument.get_id().as_str();
        id == "connection_id" || argument.is_positional() && (id == "id" || id.ends_with("_id"))
    };
    let is_standard_input = |argument: &Arg| {
        let mut values = matches.get_raw(argument.get_id().as_str()).into_iter().flatten();
        argument.get_long() == Some("file") && values.any(|value| value == OsStr::new("-"))
    };
    let reason = match words[..] {
        _ if given().any(|it| it.get_id() == "server") => "--server names a single daemon",
        ["completions" | "manual"] => "it asks no daemon",
        ["incident", ..] => "it asks weft-fleet, which --server names",
        ["backup"] => "each daemon needs a file of its own",
        ["top"] => "it shows one node; `status` and `sa status` show many",
        [.., "recv"] => "it would consume messages before they were safely written",
        _ if given().any(|it| it.get_id() == "follow") => "--follow never ends",
        _ if given().any(is_standard_input) => "standard input can be read only once",
        ["connection", "get" | "explain"] => return Ok(()),
        _ if given().any(is_id) => "an id means something else on each daemon",
        _ => return Ok(()),
    };
    Err(Error::Usage(format!("`{}` cannot be run with --nodes: {reason}", words.join(" "))))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::{chosen, command::Cli};

    fn verdict(line: &str) -> String {
        let mut root = Cli::command();
        let words = ["weftctl", "--nodes", "n[1-2]"].into_iter().chain(line.split(' '));
        let matches = root.try_get_matches_from_mut(words).unwrap();
        check(chosen(&root, &matches), &matches).map_or_else(|it| it.to_string(), |()| "ok".into())
    }

    #[test]
    fn what_cannot_work_on_many_daemons_is_refused_with_its_reason() {
        for (line, expected) in [
            ("status", "ok"),
            ("events", "ok"),
            ("sa set --depth 4", "ok"),
            ("listener delete a", "ok"),
            ("connection get 3-17", "ok"),
            ("connect a:1 --client-id 7", "ok"),
            ("message send a --text -", "ok"),
            ("-s a status", "--server names"),
            ("status -s a", "--server names"),
            ("top", "one node"),
            ("backup a.db", "a file of its own"),
            ("events --follow", "never ends"),
            ("message recv", "`message recv` cannot be run with --nodes: it would consume"),
            ("message send a --file -", "only once"),
            ("connection close 3-17", "an id"),
            ("send 3-17 --text a", "an id"),
            ("region revoke a --connection 3-17", "an id"),
        ] {
            assert!(verdict(line).contains(expected), "{line}: {}", verdict(line));
        }
    }
}
