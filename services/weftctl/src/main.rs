//! The operator's command for weftd.
//!
//! `command` turns arguments into calls and `render` turns responses into text. Neither does the
//! other's job, so that one command can be put to many daemons.

mod command;
mod error;
mod escape;
mod fleet;
mod hint;
mod output;
mod parse;
mod progress;
mod render;
mod survey;
mod tls;
mod top;
mod verification;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{ArgMatches, CommandFactory, FromArgMatches};
use weft_client::usage;

use crate::{command::Cli, error::Error};

fn main() -> ExitCode {
    let mut root = ignore_case(Cli::command());
    let matches =
        root.try_get_matches_from_mut(std::env::args_os()).unwrap_or_else(|it| usage::exit(it));
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| usage::exit(error));
    let result = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Error::Start)
        .and_then(|runtime| {
            let result = runtime.block_on(cli.dispatch(chosen(&root, &matches), &matches));
            // A name lookup that has outlived its deadline must not hold up the exit.
            runtime.shutdown_background();
            result
        });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is_closed_pipe() => ExitCode::SUCCESS,
        Err(error) => {
            let report = hint::report(error.cause(), chosen(&root, &matches));
            // There is nowhere left to report a failure to write this.
            let _ = io::stderr().write_all(report.as_bytes());
            ExitCode::from(error.exit_status())
        }
    }
}

/// Lets `--policy Manual` mean `--policy manual`.
fn ignore_case(command: clap::Command) -> clap::Command {
    let relax = |argument: clap::Arg| {
        let takes_values = argument.get_action().takes_values();
        argument.ignore_case(takes_values)
    };
    command.mut_args(relax).mut_subcommands(ignore_case)
}

/// The innermost subcommand that the user ran.
fn chosen<'a>(command: &'a clap::Command, matches: &ArgMatches) -> &'a clap::Command {
    matches
        .subcommand()
        .and_then(|(name, matches)| Some(chosen(command.find_subcommand(name)?, matches)))
        .unwrap_or(command)
}
