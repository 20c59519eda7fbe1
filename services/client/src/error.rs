//! The ways in which dialling a daemon, or calling it, fails.

use std::{error::Error as _, io, path::PathBuf, time::Duration};

use tonic::Status;

use crate::{Server, text, tls::HandshakeError};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call has no response. The text may quote the daemon, so escape it for a terminal.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Each address that was tried, and why it failed. No request was sent.
    #[error("cannot reach weftd")]
    Unreachable(Vec<(Server, DialError)>),
    /// The request may have taken effect.
    #[error("weftd did not answer within {}", text::brief(*.0))]
    Timeout(Duration),
    /// The request may have taken effect.
    #[error("lost contact with weftd: {0}")]
    Disconnected(String),
    /// The daemon answered with an error. docs/reference/errors.md lists the reasons in its details.
    #[error("{}", message(.0))]
    Refused(Box<Status>),
}

impl Error {
    /// What went wrong, on one line and without the daemon's address.
    pub fn problem(&self) -> String {
        let Self::Unreachable(attempts) = self else { return self.to_string() };
        let causes: Vec<_> = attempts.iter().map(|(_, cause)| cause.to_string()).collect();
        format!("{self}: {}", causes.join("; "))
    }
}

/// Why one address could not be dialled.
#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Tls(HandshakeError),
    /// The user's default socket, or its folder, belongs to someone else.
    #[error("not trusted, as user {owner} owns {}", path.display())]
    WrongOwner { path: PathBuf, owner: u32 },
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        // A status has a source only if the local transport made it, and not the daemon.
        match status.source() {
            Some(source) => Self::Disconnected(root_cause(source).to_string()),
            None => Self::Refused(Box::new(status)),
        }
    }
}

impl From<tonic::transport::Error> for DialError {
    fn from(error: tonic::transport::Error) -> Self {
        let cause = root_cause(&error);
        let io_error = cause.downcast_ref::<io::Error>();
        match io_error.and_then(|it| it.get_ref()?.downcast_ref::<HandshakeError>()) {
            Some(handshake) => Self::Tls(handshake.clone()),
            None => {
                let kind = io_error.map_or(io::ErrorKind::Other, io::Error::kind);
                Self::Io(io::Error::new(kind, cause.to_string()))
            }
        }
    }
}

fn message(status: &Status) -> &str {
    match status.message() {
        "" => status.code().description(),
        message => message,
    }
}

/// The innermost error, which is the only one in tonic's chains that says what happened.
fn root_cause<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> &'a (dyn std::error::Error + 'static) {
    error.source().map_or(error, root_cause)
}
