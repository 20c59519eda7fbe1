//! `--nodes`: one command on many daemons.
//!
//! Each daemon gets its own run of the unchanged command, with what it prints captured. So a new
//! command works here as it is, unless `refusal` finds a reason against it.

mod refusal;
mod report;

use std::{collections::HashSet, num::NonZeroUsize, sync::Arc, time::Duration};

use clap::ArgMatches;
use weft_client::{
    FanOut, Server,
    targets::{self, Target},
};

pub(crate) use self::refusal::check;
use crate::{
    error::{Error, Result},
    escape,
    output::{self, Capture, Output, Printed},
    parse,
    progress::Progress,
};

/// The flags that put a command to many daemons.
#[derive(Debug, clap::Args)]
pub(crate) struct Fleet {
    /// Run the command on each of these daemons, such as 'gpu[001-128]', or those of a host file, such as ./hosts
    #[arg(long, global = true, value_name = "LIST", value_parser = Targets::parse)]
    #[arg(help_heading = "Global options")]
    nodes: Option<Targets>,
    /// With --nodes, how many daemons at a time
    #[arg(long, global = true, value_name = "N", default_value = "64")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1000), help_heading = "Global options")]
    fan_out: u16,
    /// With --nodes, how long each daemon may take
    #[arg(long, global = true, value_name = "DURATION", default_value = "1m")]
    #[arg(value_parser = parse::duration, help_heading = "Global options")]
    node_timeout: Duration,
}

/// The value of `--nodes`. clap would take a bare `Vec` for a flag that may be repeated.
///
/// The arguments are parsed again for each daemon, which clones this. So the list is shared.
#[derive(Clone, Debug)]
struct Targets(Arc<[Target]>);

impl Targets {
    fn parse(list: &str) -> std::result::Result<Self, String> {
        // clap prints the error as it is, and it may quote a file.
        let targets = targets::parse(list).map_err(|error| escape::line(&error.to_string()))?;
        Ok(Self(targets.into()))
    }
}

/// How a job went on one daemon.
pub(crate) struct Reply<'a, T> {
    pub(crate) node: &'a str,
    /// What it printed, even if it then failed.
    pub(crate) printed: Printed,
    pub(crate) result: Result<T>,
}

impl Fleet {
    pub(crate) fn is_given(&self) -> bool {
        self.nodes.is_some()
    }

    pub(crate) fn targets(&self) -> &[Target] {
        self.nodes.as_ref().map_or(&[], |targets| &targets.0)
    }

    pub(crate) fn fan_out(&self) -> FanOut {
        let concurrency = NonZeroUsize::new(self.fan_out.into()).unwrap_or(NonZeroUsize::MIN);
        FanOut { concurrency, timeout: self.node_timeout }
    }

    /// Runs `job` for each daemon, and gives the replies in the order of the list.
    pub(crate) async fn gather<T>(
        &self,
        job: impl AsyncFn(Server) -> Result<T>,
    ) -> Vec<Reply<'_, T>> {
        let targets = self.targets();
        let captures: Vec<_> = targets.iter().map(|_| Capture::default()).collect();
        let jobs =
            targets.iter().zip(&captures).map(|(it, capture)| capture.run(job(it.server.clone())));
        let progress = Progress::new("Asking");
        let results =
            self.fan_out().run(jobs, |ended| progress.set(ended, targets.len() as u32)).await;
        let replies = targets.iter().zip(captures).zip(results);
        replies
            .map(|((it, capture), result)| Reply {
                node: &it.name,
                printed: capture.printed(),
                result,
            })
            .collect()
    }

    /// Runs a command on each daemon, and prints all that they gave.
    pub(crate) async fn run(
        &self,
        output: Output,
        command: impl AsyncFn(Server) -> Result<()>,
    ) -> Result<()> {
        let mut replies = self.gather(command).await;
        // A mistake in the arguments is the same everywhere.
        if replies.iter().all(|reply| matches!(reply.result, Err(Error::Usage(_)))) {
            return replies.pop().map_or(Ok(()), |reply| reply.result);
        }
        show(output, &replies)
    }
}

/// Prints all that the daemons gave, and fails if any of them did.
pub(crate) fn show(output: Output, replies: &[Reply<'_, ()>]) -> Result<()> {
    let printed = output::print(match output {
        Output::Table => report::table(replies),
        Output::Json => report::json(replies),
    });
    match report::failures(replies) {
        failures if failures.is_empty() => printed,
        failures => {
            let failed = replies.iter().filter(|reply| reply.result.is_err()).count();
            Err(Error::OnNodes { failed, total: replies.len(), failures })
        }
    }
}

/// Every node's value, unless some node has none.
pub(crate) fn all_or_failures<'a, T>(
    results: impl Iterator<Item = (&'a str, Result<T>)>,
) -> Result<Vec<T>> {
    let (mut values, mut replies, mut total) =
        (Vec::new(), Vec::<Reply<'_, ()>>::new(), HashSet::new());
    for (node, result) in results {
        total.insert(node);
        match result {
            Ok(value) => values.push(value),
            Err(_) if replies.last().is_some_and(|it| it.node == node) => {}
            Err(error) => {
                replies.push(Reply { node, printed: Printed::default(), result: Err(error) })
            }
        }
    }
    match replies.len() {
        0 => Ok(values),
        failed => {
            Err(Error::OnNodes { failed, total: total.len(), failures: report::failures(&replies) })
        }
    }
}

/// The arguments of the innermost subcommand, and its words.
fn innermost(mut matches: &ArgMatches) -> (Vec<&str>, &ArgMatches) {
    let mut words = Vec::new();
    while let Some((word, inner)) = matches.subcommand() {
        words.push(word);
        matches = inner;
    }
    (words, matches)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn each_daemon_keeps_its_own_output_even_if_it_times_out() {
        let nodes = Some(Targets::parse("n[1-3]").unwrap());
        let fleet = Fleet { nodes, fan_out: 2, node_timeout: Duration::from_millis(1) };
        let job = async |server: Server| {
            output::print(server.to_string())?;
            std::future::pending::<Result<()>>().await
        };
        let printed: Vec<_> =
            fleet.gather(job).await.into_iter().map(|it| it.printed.text).collect();
        assert_eq!(printed, ["n1:7460", "n2:7460", "n3:7460"]);
    }
}
