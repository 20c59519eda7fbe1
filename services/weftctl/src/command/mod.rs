//! The commands: their arguments, and the calls that they make.
//!
//! An argument that fills a field of a request has that field's name, which is how an error about
//! the field finds the flag.

mod audit;
mod backup;
pub(crate) mod bench;
mod connection;
mod diagnose;
mod doctor;
mod flow;
mod incident;
mod job;
mod listener;
mod manual;
mod mesh;
mod message;
mod node;
mod path;
mod payload;
mod peer;
mod receive;
mod region;
mod remote;
mod request;
mod sa;
mod settings;
mod transfer;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use futures_util::future::LocalBoxFuture;
use weft_client::{Daemon, Server, tls::Tls};

use crate::{
    error::{Error, Result},
    fleet::{self, Fleet},
    output::{self, Output},
    survey::Survey,
    tls::TlsFlags,
    top::Top,
};

/// Dials only when awaited, so that a command can read its input first, or do without a daemon.
type Dialling<'a> = LocalBoxFuture<'a, weft_client::Result<Daemon>>;

/// Inspect and steer weftd, the control plane for RDMA fabrics
#[derive(Debug, Parser)]
#[command(
    name = "weftctl",
    version,
    max_term_width = 100,
    after_help = "\
Examples:
  weftctl status
  weftctl listener create echo 0.0.0.0:7471 --echo
  weftctl -s gpu002 connect gpu001:7471
  weftctl --nodes 'gpu[001-128]' sa set --depth 4
  weftctl -o json connection list --state failed

Exit status: 0 done, 1 the operation failed, 2 wrong usage."
)]
pub(crate) struct Cli {
    /// The daemon: unix:PATH, or HOST[:PORT] (port 7460) [default: your own socket, then the
    /// system's]
    #[arg(short, long, global = true, env = "WEFT_SERVER", help_heading = "Global options")]
    server: Option<Server>,
    /// Print a table, or the response in protobuf's JSON form
    #[arg(short, long, global = true, default_value = "table", value_name = "FORMAT")]
    #[arg(help_heading = "Global options")]
    output: Output,
    #[command(flatten)]
    fleet: Fleet,
    #[command(flatten)]
    tls: TlsFlags,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Show the daemon, its transports, the node's RDMA ports and its messaging
    #[command(after_help = "Examples:\n  weftctl status\n  weftctl -s gpu002 status")]
    Status,
    Doctor(doctor::Doctor),
    Diagnose(diagnose::Diagnose),
    Events(node::Events),
    Audit(audit::Audit),
    Settings(settings::Settings),
    /// Read the settings, keys and certificates again, and say what changed
    #[command(after_help = "Examples:\n  weftctl reload\n  weftctl --nodes 'gpu[001-128]' reload")]
    Reload,
    Backup(backup::Backup),
    Top(Top),
    #[command(subcommand)]
    Job(job::Command),
    Mesh(mesh::Mesh),
    #[command(subcommand)]
    Incident(incident::Command),
    #[command(subcommand)]
    Listener(listener::Command),
    #[command(subcommand)]
    Request(request::Command),
    Connect(connection::Connect),
    #[command(subcommand)]
    Connection(connection::Command),
    Send(transfer::Send),
    Recv(transfer::Receive),
    #[command(subcommand)]
    Region(region::Command),
    Put(remote::Put),
    Get(remote::Get),
    Atomic(remote::Atomic),
    Bench(bench::Bench),
    Survey(Survey),
    #[command(subcommand)]
    Peer(peer::Command),
    #[command(subcommand)]
    Message(message::Command),
    #[command(subcommand)]
    Sa(sa::Command),
    #[command(subcommand)]
    Path(path::Command),
    /// Print a shell's completion script
    #[command(after_help = "\
Examples:
  weftctl completions bash > ~/.local/share/bash-completion/completions/weftctl
  weftctl completions fish | source")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    Manual(manual::Manual),
}

impl Cli {
    /// Runs the command on one daemon, or on each of `--nodes`. `chosen` is clap's definition of
    /// it.
    pub(crate) async fn dispatch(self, chosen: &clap::Command, matches: &ArgMatches) -> Result<()> {
        let may_use_tcp = self.fleet.is_given() || matches!(self.server, Some(Server::Tcp { .. }));
        let tls = if may_use_tcp { self.tls.load()? } else { None };
        let tls = tls.as_ref();
        if !self.fleet.is_given() {
            return self.run(tls).await;
        }
        fleet::check(chosen, matches)?;
        // These compare the daemons' answers.
        match &self.command {
            Command::Mesh(mesh) => return mesh.run_on(&self.fleet, tls, self.output).await,
            Command::Doctor(doctor) => return doctor.run_on(&self.fleet, tls, self.output).await,
            Command::Survey(survey) => return survey.run(&self.fleet, tls, self.output).await,
            Command::Job(job::Command::Explain { job }) => {
                return job::explain_on(job, &self.fleet, tls, self.output).await;
            }
            _ => {}
        }
        // Running a command consumes it, so it is parsed again for each daemon.
        let on_one = async |server| {
            let own = Self::from_arg_matches(matches).map_err(|it| Error::Usage(it.to_string()))?;
            Self { server: Some(server), ..own }.run(tls).await
        };
        if let Command::Job(job::Command::Get { .. }) = self.command {
            return job::show_parts(self.fleet.gather(on_one).await, self.output);
        }
        self.fleet.run(self.output, on_one).await
    }

    async fn run(self, tls: Option<&Tls>) -> Result<()> {
        let output = self.output;
        let daemon: Dialling<'_> = Box::pin(Daemon::connect(self.server, tls));
        match self.command {
            Command::Status => node::status(&daemon.await?, output).await,
            Command::Doctor(doctor) => doctor.run(daemon, output).await,
            Command::Diagnose(diagnose) => diagnose.run(&daemon.await?, output).await,
            Command::Events(events) => events.run(&daemon.await?, output).await,
            Command::Audit(audit) => audit.run(&daemon.await?, output).await,
            Command::Settings(settings) => settings.run(&daemon.await?, output).await,
            Command::Reload => settings::reload(&daemon.await?, output).await,
            Command::Backup(backup) => backup.run(daemon, output).await,
            Command::Top(top) => top.run(daemon, output).await,
            Command::Mesh(mesh) => mesh.run(&daemon.await?, output).await,
            Command::Incident(command) => command.run(daemon, output).await,
            Command::Job(command) => command.run(daemon, output).await,
            Command::Listener(command) => command.run(&daemon.await?, output).await,
            Command::Request(command) => command.run(&daemon.await?, output).await,
            Command::Connect(connect) => connect.run(&daemon.await?, output).await,
            Command::Connection(command) => command.run(&daemon.await?, output).await,
            Command::Send(send) => send.run(send.source.read()?, &daemon.await?, output).await,
            Command::Recv(receive) => receive.run(&daemon.await?, output).await,
            Command::Region(command) => command.run(daemon, output).await,
            Command::Put(put) => put.run(put.source.read()?, &daemon.await?, output).await,
            Command::Get(get) => get.run(&daemon.await?, output).await,
            Command::Atomic(atomic) => atomic.run(&daemon.await?, output).await,
            Command::Bench(bench) => bench.run(&daemon.await?, output).await,
            Command::Survey(survey) => survey.run(&self.fleet, tls, output).await,
            Command::Peer(command) => command.run(&daemon.await?, output).await,
            Command::Message(command) => command.run(daemon, output).await,
            Command::Sa(command) => command.run(&daemon.await?, output).await,
            Command::Path(command) => {
                command.check(output)?;
                command.run(&daemon.await?, output).await
            }
            Command::Completions { shell } => {
                // The generator panics if a write fails, so it does not get the real output.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "weftctl", &mut script);
                output::print(script)
            }
            Command::Manual(manual) => manual.run(Self::command()),
        }
    }
}

/// The mask of the fields that the user gave.
fn mask<const N: usize>(fields: [(&str, bool); N]) -> Option<pbjson_types::FieldMask> {
    let given = fields.into_iter().filter(|&(_, given)| given);
    Some(pbjson_types::FieldMask { paths: given.map(|(path, _)| path.to_owned()).collect() })
}

#[cfg(test)]
mod tests {
    use clap::error::ErrorKind;

    use super::*;

    /// Splits a line as a shell would, up to its first redirection or comment.
    fn arguments(line: &str) -> Vec<&str> {
        let quoted = |(index, part)| match index % 2 {
            0 => str::split_whitespace(part).collect(),
            _ => vec![part],
        };
        let words = line.split('\'').enumerate().flat_map(quoted);
        words
            .skip_while(|&word| word != "weftctl")
            .take_while(|word| !["|", ">", "#"].contains(word))
            .collect()
    }

    fn check_examples(command: &clap::Command) {
        let name = command.get_name();
        assert!(command.get_about().is_some(), "{name} has no description");
        let help = command.get_after_help().unwrap_or_else(|| panic!("{name} has no examples"));
        let help = help.to_string();
        let examples: Vec<_> = help.lines().filter(|line| line.starts_with("  ")).collect();
        assert!(!examples.is_empty(), "{name} has no examples");
        for example in examples {
            assert!(arguments(example).contains(&name), "{example} is not about {name}");
            Cli::try_parse_from(arguments(example)).unwrap_or_else(|e| panic!("{example}: {e}"));
        }
        command.get_subcommands().for_each(check_examples);
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        Cli::command().debug_assert();
        check_examples(&Cli::command());
    }

    #[test]
    fn a_command_that_would_do_nothing_or_two_things_is_wrong_usage() {
        for (line, kind) in [
            ("weftctl listener update a", ErrorKind::MissingRequiredArgument),
            ("weftctl sa set --for 1m", ErrorKind::MissingRequiredArgument),
            ("weftctl send 1", ErrorKind::MissingRequiredArgument),
            ("weftctl send 1 --text a --file b", ErrorKind::ArgumentConflict),
            ("weftctl recv 1 --tag-mask 1", ErrorKind::MissingRequiredArgument),
            ("weftctl recv", ErrorKind::MissingRequiredArgument),
            ("weftctl recv 1 --handler 2", ErrorKind::ArgumentConflict),
            ("weftctl send 1 --text a --handler 2 --tag 3", ErrorKind::ArgumentConflict),
            ("weftctl region grant a --rights read", ErrorKind::MissingRequiredArgument),
            ("weftctl atomic 1 a compare-swap 2", ErrorKind::MissingRequiredArgument),
            ("weftctl message send a", ErrorKind::MissingRequiredArgument),
            ("weftctl message recv --limit 2", ErrorKind::MissingRequiredArgument),
            ("weftctl message purge", ErrorKind::MissingRequiredArgument),
            ("weftctl path resolve", ErrorKind::MissingRequiredArgument),
            ("weftctl connection list --limit 0", ErrorKind::ValueValidation),
            ("weftctl request list --follow --limit 1", ErrorKind::ArgumentConflict),
        ] {
            assert_eq!(Cli::try_parse_from(arguments(line)).unwrap_err().kind(), kind, "{line}");
        }
    }
}
