//! The ways in which a command fails.

use std::io;

use weft_proto::v1::PathFailureCause;

use crate::render::value;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// A mistake in the arguments that clap cannot see.
    #[error("{0}")]
    Usage(String),
    #[error("cannot start: {0}")]
    Start(io::Error),
    #[error(transparent)]
    Client(#[from] weft_client::Error),
    #[error("weftd's answer is incomplete: {0}")]
    Incomplete(String),
    #[error("{failed} of {total} paths did not resolve; {first}")]
    Unresolved { failed: usize, total: usize, first: String, cause: PathFailureCause },
    #[error("{stale} of {total} cached paths differed from the SA's answer")]
    Stale { stale: usize, total: usize },
    #[error("{unchecked} of {total} cached paths could not be checked")]
    Unchecked { unchecked: usize, total: usize },
    #[error("the node has {}", value::count(*.errors, "error"))]
    Unhealthy { errors: u64 },
    #[error("{0} leaves open whether the node is fit for jobs")]
    Undecided(String),
    /// The doctor could not be asked, or its answer leaves the node's fitness open.
    #[error(transparent)]
    NoVerdict(Box<Error>),
    #[error("the path to the peer has a fault: {0}")]
    PathFault(String),
    #[error("the tests do not show whether the path is clear")]
    NoCause,
    #[error("connection {0} did not close cleanly, so its peer may not have everything")]
    Unconfirmed(String),
    #[error("connection {id} ended with {} unsent", value::count(*.count, "message"))]
    Unsent { id: String, count: u64 },
    /// `failures` has a line for each distinct one, with its nodes.
    #[error("it failed on {failed} of {}", value::count(*.total as u64, "node"))]
    OnNodes { failed: usize, total: usize, failures: Vec<String> },
    #[error("the mesh has {}{}", value::count(*.suspects as u64, "suspect"), without_results(*.silent))]
    UnhealthyMesh { suspects: usize, silent: usize },
    #[error("the job has a fault: {0}")]
    JobFault(String),
    #[error("weft cannot tell whether the job is healthy")]
    JobUndecided,
    #[error("the survey found {}", value::count(*.0 as u64, "fault"))]
    SurveyFaults(usize),
    #[error("the survey was interrupted")]
    SurveyInterrupted,
    #[error("the node is marked")]
    Marked,
    #[error("this is a weftd, and only weft-fleet has incidents; name it with --server")]
    NotFleet,
    #[error("interrupted before weftd said how the message ended, so it may still arrive")]
    Interrupted,
    #[error("cannot read {name}: {source}")]
    Input { name: String, source: io::Error },
    #[error("cannot write {name}: {source}")]
    Unsaved { name: String, source: io::Error },
    #[error("cannot write the output: {0}")]
    Output(io::Error),
    #[error("the message could not be written, and stays unread: {0}")]
    Undelivered(io::Error),
    #[error("the message was written, but weftd did not confirm that it is consumed: {0}")]
    Unacknowledged(weft_client::Error),
    #[error("cannot write the response as JSON: {0}")]
    Json(#[from] serde_json::Error),
}

impl Error {
    /// True when the reader of the output has all that it wants, as after `| head`.
    pub(crate) fn is_closed_pipe(&self) -> bool {
        matches!(self, Self::Output(error) if error.kind() == io::ErrorKind::BrokenPipe)
    }

    pub(crate) fn exit_status(&self) -> u8 {
        match self {
            Self::Usage(_) => 2,
            Self::NoVerdict(_) => 3,
            _ => 1,
        }
    }

    /// The error to explain to the user.
    pub(crate) fn cause(&self) -> &Self {
        if let Self::NoVerdict(cause) = self { cause } else { self }
    }
}

fn without_results(daemons: usize) -> String {
    match daemons {
        0 => String::new(),
        _ => format!(", and {} gave no results", value::count(daemons as u64, "daemon")),
    }
}
