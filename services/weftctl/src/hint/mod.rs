//! Reports an error, and what to do about it.

mod advice;

use std::io;

use clap::Command;
use tonic::Status;
use tonic_types::StatusExt;
use weft_client::{
    DialError,
    Error::{Disconnected, Refused, Timeout, Unreachable},
    Server,
    text::excerpt,
    tls::HandshakeErrorKind,
};
use weft_proto::v1::PathFailureCause;

use self::advice::advice;
use crate::{error::Error, escape};

/// The text for standard error, after `command` has failed.
pub(crate) fn report(error: &Error, command: &Command) -> String {
    let mut lines = vec![excerpt(&format!("error: {error}"))];
    if let Error::Client(Unreachable(attempts)) = error {
        lines.extend(
            attempts.iter().map(|(server, cause)| excerpt(&format!("  {server}: {cause}"))),
        );
    }
    if let Error::OnNodes { failures, .. } = error {
        lines.extend(failures.iter().map(|failure| format!("  {failure}")));
    }
    lines.extend(hint(error, command).map(|hint| format!("hint: {hint}")));
    lines.iter().map(|line| escape::line(line) + "\n").collect()
}

fn hint(error: &Error, command: &Command) -> Option<String> {
    let hint = match error {
        Error::Client(Refused(status)) => return for_status(status, command),
        Error::Usage(_) => return Some(see_help(command)),
        Error::Unconfirmed(id) | Error::Unsent { id, .. } => return Some(see_connection(id)),
        Error::Client(Unreachable(attempts)) => for_unreachable(attempts, command),
        // A plaintext HTTP/2 client reads a TLS alert as a frame with an invalid size.
        Error::Client(Disconnected(cause)) if cause.contains("frame with invalid size") => {
            "that address may require TLS; give --ca, --cert and --key"
        }
        Error::Client(Timeout(_) | Disconnected(_)) if is_read_only(command) => {
            "check that weftd is running there, and read its log"
        }
        Error::Client(Timeout(_) | Disconnected(_)) => {
            "check that weftd is running there, and read its log; a change may have been made, so \
             check before you repeat the command"
        }
        Error::Unresolved { cause: PathFailureCause::UnknownName, .. } => {
            "add it to the hosts file (the setting acm.hosts), or give its LID or GID"
        }
        Error::Unresolved { .. } | Error::Unchecked { .. } => {
            "`weftctl sa status` shows the port, its settings and its load"
        }
        Error::Stale { .. } => "the cache is now corrected, but a running job may hold an old path",
        Error::Unacknowledged(_) => "the next `recv` may give the same message again",
        Error::Json(_) => "weftd may be newer than this weftctl; compare their versions",
        Error::OnNodes { .. } => {
            "for more advice, run the command on one of those nodes with --server"
        }
        Error::Start(_)
        | Error::Unhealthy { .. }
        | Error::Undecided(_)
        | Error::PathFault(_)
        | Error::NoCause
        | Error::NoVerdict(_)
        | Error::UnhealthyMesh { .. }
        | Error::Interrupted
        | Error::Incomplete(_)
        | Error::JobFault(_)
        | Error::JobUndecided
        | Error::SurveyFaults(_)
        | Error::SurveyInterrupted
        | Error::Marked
        | Error::NotFleet
        | Error::Input { .. }
        | Error::Unsaved { .. }
        | Error::Output(_)
        | Error::Undelivered(_) => return None,
    };
    Some(hint.to_owned())
}

/// Whether the command leaves nothing to check after a failure. One that is not listed may.
fn is_read_only(command: &Command) -> bool {
    matches!(
        (group(command), command.get_name()),
        ("status" | "doctor" | "events" | "audit" | "settings" | "backup" | "top" | "mesh", _)
            | ("diagnose" | "bench" | "survey", _)
            | (_, "list" | "get" | "explain" | "status" | "describe" | "read" | "channels")
            | ("connection", "check" | "flush")
            | ("incident", "mark")
            | ("path", "resolve")
            | ("peer", "ping")
    )
}

fn for_unreachable(attempts: &[(Server, DialError)], command: &Command) -> &'static str {
    let is_denied = |cause: &DialError| matches!(cause, DialError::Io(it) if it.kind() == io::ErrorKind::PermissionDenied);
    if let [(_, DialError::Tls(error))] = attempts {
        for_handshake(error.kind)
    } else if attempts.iter().any(|(_, cause)| is_denied(cause)) {
        "run this as the user who runs weftd, ask them for a grant in access.*, or start a daemon of your own with `weftd`"
    } else if group(command) == "incident" {
        "incidents are weft-fleet's; start that, and give its address with --server or WEFT_SERVER"
    } else if matches!(attempts, [(Server::Tcp { .. }, _)]) {
        "check --server, and that weftd runs there with that address in grpc.listen or --grpc"
    } else {
        "start `weftd`, or give its address with --server or WEFT_SERVER"
    }
}

fn for_handshake(kind: HandshakeErrorKind) -> &'static str {
    use HandshakeErrorKind as Kind;
    match kind {
        Kind::InvalidServerName => "give the name in the daemon's certificate with --server-name",
        Kind::ServerUntrusted => {
            "give --ca the authority that signed the daemon's grpc.tls.cert_file"
        }
        Kind::ServerNameMismatch => {
            "give --server or --server-name a name that is in the daemon's certificate"
        }
        Kind::ServerInvalid => {
            "renew the daemon's grpc.tls.cert_file, and check this machine's clock"
        }
        Kind::ClientExpired => "renew --cert, and check that node's clock",
        Kind::ClientUntrusted => {
            "use a --cert from an authority in the daemon's grpc.tls.client_ca_file"
        }
        Kind::ClientRefused => {
            "--cert must be for client authentication; `weftctl audit` on that node says more"
        }
        Kind::NotTls => {
            "set grpc.tls.* for that daemon, or leave out --ca, --cert, --key and their variables"
        }
        Kind::Other => "check that --server names a weftd",
    }
}

fn for_status(status: &Status, command: &Command) -> Option<String> {
    let details = status.get_error_details();
    if let Some(violation) = details.bad_request().and_then(|bad| bad.field_violations.first()) {
        return Some(for_field(&violation.field, command));
    }
    let info = details.error_info().filter(|info| info.domain == weft_proto::ERROR_DOMAIN);
    if let Some(denial) = info.filter(|info| info.reason == "NOT_PERMITTED") {
        let (caller, permission) =
            (denial.metadata.get("caller")?, denial.metadata.get("permission")?);
        return Some(match caller.as_str() {
            "anonymous" => format!("that daemon's access.insecure_remote leaves out {permission}"),
            _ => format!(
                "add \"{caller}\" to access.{permission} in weftd's settings, and send it SIGHUP"
            ),
        });
    }
    if let Some(step) = info.and_then(|info| info.metadata.get("next_step")) {
        return Some(step.clone());
    }
    let advice = advice(info.map(|info| info.reason.as_str()), status.code(), command);
    let see = |key, describe: fn(&str) -> String| Some(describe(info?.metadata.get(key)?));
    match (advice, see("connection_id", see_connection).or_else(|| see("peer", see_peer))) {
        (Some(advice), Some(record)) => Some(format!("{advice}; {record}")),
        (advice, record) => advice.map(str::to_owned).or(record),
    }
}

/// Names the argument behind a field such as `listener.allowed_networks[2]`. Arguments have the
/// ids of the fields that they fill, so there is no table to keep.
fn for_field(field: &str, command: &Command) -> String {
    let argument = field
        .rsplit(['.', '['])
        .find_map(|part| command.get_arguments().find(|argument| argument.get_id() == part));
    let name = argument.and_then(|argument| match argument.get_long() {
        Some(flag) => Some(format!("--{flag}")),
        None => Some(argument.get_value_names()?.first()?.to_string()),
    });
    match name {
        Some(name) => format!("change {name}; {}", see_help(command)),
        None => see_help(command),
    }
}

fn see_connection(id: &str) -> String {
    format!("`weftctl connection explain {id}` has the details")
}

fn see_peer(name: &str) -> String {
    format!("`weftctl peer get {name}` has the details")
}

fn see_help(command: &Command) -> String {
    format!("see `weftctl {} --help`", words(command))
}

/// What follows the program's name, such as `listener create`.
fn words(command: &Command) -> &str {
    command.get_bin_name().and_then(|name| name.split_once(' ')).map_or("", |(_, words)| words)
}

/// The first of those words.
fn group(command: &Command) -> &str {
    words(command).split(' ').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;
    use tonic::Code;
    use tonic_types::ErrorDetails;

    use super::*;
    use crate::command::Cli;

    fn report_of(words: &str, error: impl Into<weft_client::Error>) -> String {
        let mut root = Cli::command();
        root.build();
        let command =
            words.split(' ').fold(&root, |parent, word| parent.find_subcommand(word).unwrap());
        report(&Error::Client(error.into()), command)
    }

    #[test]
    fn a_bad_field_is_named_as_its_argument() {
        for (words, field, argument) in [
            ("listener create", "listener.address", "ADDRESS"),
            ("listener create", "listener.transports[1]", "--transport"),
            ("listener update", "listener.allowed_networks[2]", "--allow"),
            ("listener update", "listener.reject_reason", "--reason"),
            ("request reject", "reason", "--reason"),
            ("connect", "source_ip", "--source"),
            ("connection list", "peer_ip", "--peer"),
            ("recv", "connection_id", "ID"),
            ("sa set", "settings.depth.fixed", "--depth"),
            ("peer add", "peer.address", "ADDRESS"),
            ("peer add", "peer.port", "--port"),
            ("peer ping", "route", "--port"),
            ("sa set", "ttl", "--for"),
            ("path resolve", "destinations[0]", "LID|GID|NAME"),
            ("path flush", "filter.destinations[0]", "LID|GID|NAME"),
            ("path list", "filter.pkey", "--pkey"),
        ] {
            let details = ErrorDetails::with_bad_request_violation(field, "bad");
            let status = Status::with_error_details(Code::InvalidArgument, "bad", details);
            assert_eq!(
                report_of(words, status),
                format!("error: bad\nhint: change {argument}; see `weftctl {words} --help`\n")
            );
        }
    }

    #[test]
    fn a_reject_is_escaped_and_points_to_its_record() {
        let metadata = [("connection_id".to_owned(), "c7".to_owned())];
        let details = ErrorDetails::with_error_info("REJECTED", "weft", metadata);
        let status = Status::with_error_details(Code::PermissionDenied, "no\n\x1b[2J", details);
        assert_eq!(
            report_of("connect", status),
            "error: no\\n\\u{1b}[2J\nhint: the listener's owner decides who connects; \
             `weftctl connection explain c7` has the details\n"
        );
    }

    #[test]
    fn only_a_command_that_changes_something_warns_that_it_may_have() {
        let reading = "status,doctor,events,job list,job explain,incident mark,listener get,get,\
                       sa status,path resolve,connection flush,region read,peer ping";
        let changing = "reload,listener create,connect,recv,put,atomic,sa set,path flush,\
                        path verify,message recv,request accept";
        for (commands, warns) in [(reading, false), (changing, true)] {
            for words in commands.split(',') {
                for error in [Timeout(Default::default()), Disconnected("reset".into())] {
                    let report = report_of(words, error);
                    assert!(report.contains("hint: check that weftd is running"), "{report}");
                    assert_eq!(report.contains("a change may have been made"), warns, "{words}");
                }
            }
        }
    }

    #[test]
    fn a_status_without_a_message_is_still_put_in_words() {
        assert_ne!(report_of("doctor", Status::cancelled("")), "error: \n");
    }

    #[test]
    fn an_unknown_reason_falls_back_on_the_code() {
        let details = ErrorDetails::with_error_info("FROM_THE_FUTURE", "weft", []);
        let status = Status::with_error_details(Code::NotFound, "gone", details);
        assert!(report_of("listener get", status).contains("`weftctl listener list`"));
    }
}
