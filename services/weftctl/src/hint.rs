//! Reports an error, and what to do about it.

use std::io;

use clap::Command;
use tonic::{Code, Status};
use tonic_types::StatusExt;
use weft_proto::v1::PathFailureCause;

use crate::{
    error::Error,
    escape,
    server::{Server, tls_failure},
};

/// The text for standard error, after `command` has failed.
pub(crate) fn report(error: &Error, command: &Command) -> String {
    let mut lines = vec![format!("error: {error}")];
    if let Error::Absent(attempts) = error {
        lines.extend(attempts.iter().map(|(server, cause)| format!("  {server}: {cause}")));
    }
    if let Error::OnNodes { failures, .. } = error {
        lines.extend(failures.iter().map(|failure| format!("  {failure}")));
    }
    lines.extend(hint(error, command).map(|hint| format!("hint: {hint}")));
    lines.iter().map(|line| escape::line(line) + "\n").collect()
}

fn hint(error: &Error, command: &Command) -> Option<String> {
    let hint = match error {
        Error::Refused(status) => return for_status(status, command),
        Error::Usage(_) => return Some(see_help(command)),
        Error::Unconfirmed(id) | Error::Unsent { id, .. } => return Some(see_connection(id)),
        Error::Absent(attempts) => for_absence(attempts),
        // This is what HTTP/2 makes of a TLS alert.
        Error::Disconnected(cause) if cause.contains("frame with invalid size") => {
            "that address may require TLS; give --ca, --cert and --key"
        }
        Error::Silent(_) | Error::Disconnected(_) => {
            "check that weftd is running there, and read its log; a change may have been made, so \
             look before repeating it"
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
        Error::OnNodes { .. } => "run it on one of them, with --server, for more advice",
        Error::Start(_)
        | Error::Unhealthy { .. }
        | Error::SickMesh { .. }
        | Error::Interrupted
        | Error::Incomplete(_)
        | Error::Input { .. }
        | Error::Unsaved { .. }
        | Error::Output(_)
        | Error::Undelivered(_) => return None,
    };
    Some(hint.to_owned())
}

fn for_absence(attempts: &[(Server, io::Error)]) -> &'static str {
    if let Some(failure) = attempts.iter().find_map(|(_, cause)| tls_failure(cause)) {
        failure.hint
    } else if attempts.iter().any(|(_, cause)| cause.kind() == io::ErrorKind::PermissionDenied) {
        "run this as the user who runs weftd, ask them for a grant in access.*, or start a daemon of your own with `weftd`"
    } else if matches!(attempts, [(Server::Tcp { .. }, _)]) {
        "weftd serves TCP only when it is started with `--grpc ADDRESS`; check that, and --server"
    } else {
        "start one with `weftd`, or say where it is with --server or WEFT_SERVER"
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
    let advice = info
        .and_then(|info| for_messaging(&info.reason, command).or(for_reason(&info.reason, command)))
        .or_else(|| for_code(status.code(), command));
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

fn for_messaging(reason: &str, command: &Command) -> Option<&'static str> {
    if reason == "MESH_OFF" {
        return Some("list its nodes in mesh.peers, mesh.peers_file or mesh.peers_dns");
    }
    if !matches!(group(command), "peer" | "message") {
        return None;
    }
    Some(match reason {
        "MESSAGING_OFF" => "start weftd with `--peer-listen HOST:7461`",
        "PEER_NOT_FOUND" => "`weftctl peer list` shows the peers, and `weftctl peer add` adds one",
        "NAME_TAKEN" => "to change its address, `weftctl peer remove` it and add it again",
        "LIMIT_REACHED" => "remove peers that are no longer needed, or raise messaging.max_peers",
        "QUEUE_FULL" => "try again when earlier ones have ended; `weftctl status` shows the outbox",
        "RECEIVE_TIMED_OUT" => "check --channel and --tag, or raise --timeout",
        "MESSAGE_TIMED_OUT" | "PING_TIMED_OUT" => "raise --timeout, or look at the peer",
        "PEER_UNREACHABLE" => {
            "check that weftd runs there with that --peer-listen, and that TCP gets through"
        }
        "PEER_SILENT" => "check that its weftd runs, and the network between the two nodes",
        "KEY_MISMATCH" => {
            "give both nodes the same --cluster-key-file; `weftctl status` shows each one's key ids"
        }
        "NAME_MISMATCH" => "add it under the name that `weftctl status` shows on that node",
        "KEY_REQUIRED" => "start weftd with --cluster-key-file, and an address beyond loopback",
        "PEER_FULL" => "raise messaging.max_peers on that node",
        "TOO_LARGE_FOR_PEER" => "send it in parts, or raise messaging.inbox on that node",
        "NO_PATH" => "`weftctl status` shows each node's rails, and what ails them",
        _ => return None,
    })
}

fn for_reason(reason: &str, command: &Command) -> Option<&'static str> {
    let connecting = matches!(command.get_name(), "connect" | "bench");
    Some(match reason {
        "ADDRESS_IN_USE" => "choose another port, or port 0 for any free one",
        "ADDRESS_NOT_LOCAL" if connecting => {
            "give --source one of that node's addresses (`ip address`), or leave it out"
        }
        "NAME_LOOKUP_FAILED" => "try again, check that node's name server, or give an IP address",
        "ADDRESS_NOT_LOCAL" => "choose one of that node's addresses (`ip address`), or 0.0.0.0",
        "DECLARED_IN_FILE" if group(command) == "listener" => {
            "to turn clients away meanwhile, use `weftctl listener update NAME --policy reject`"
        }
        "DECLARED_IN_FILE" => "`systemctl reload weftd` sends that signal",
        "NOT_DECLARED" => "`weftctl listener update` changes it",
        "BIND_NOT_PERMITTED" => "choose a port of 1024 or above",
        "NO_DEVICE" | "PORT_UNUSABLE" if matches!(group(command), "sa" | "path") => {
            "`weftctl sa status` shows the ports that can query an SA, and what ails the others"
        }
        "NAME_NOT_FOUND" => "give its LID or GID instead; `weftctl path list` shows them",
        "ECHOING" => "receive at the other end, or use a listener without --echo",
        "SEND_TIMED_OUT" => "the peer is not receiving; try again once it is, or raise --timeout",
        "PARTLY_SENT" => "do not send it again while the connection lasts, or it may arrive twice",
        "SEND_BUDGET_EXHAUSTED" => {
            "other sends hold the room, whoever their peers are; try again when they have finished"
        }
        "QUEUE_FULL" if group(command) == "send" => "try again once the peer has received some",
        "NO_DEVICE" => {
            "`weftctl status` lists the RDMA ports; use the address of one, or --transport sockets"
        }
        "NO_ECHO" | "WRONG_ECHO" => "check that the listener was created with --echo",
        "WRONG_KEY" => {
            "give both nodes the same --cluster-key-file, or set connections.allow_keyless while \
             the peer is an older weftd"
        }
        "REGION_NOT_GRANTED" | "NO_RIGHT" => {
            "on the peer, `weftctl region get` shows a region's grants, and `region grant` sets one"
        }
        "OUT_OF_BOUNDS" => "`weftctl region describe` shows the size of a peer's region",
        "ATOMICS_ELSEWHERE" => {
            "connect through the device that `weftctl region get` shows on the peer; for sockets, \
             create the region with --atomics cpu"
        }
        "REGION_NOT_FOUND" => "`weftctl region list` shows this node's regions",
        "REGION_MEMORY_EXHAUSTED" => "release a region, or raise connections.region_memory",
        "NAME_TAKEN" | "LIMIT_REACHED" if group(command) == "region" => {
            "`weftctl region list` shows the regions, and `region release` frees one"
        }
        "LISTENER_NOT_FOUND" if group(command) == "region" => {
            "`weftctl listener list` shows the names in use"
        }
        "OPERATION_TIMED_OUT" => "try again, or raise --timeout",
        "STILL_RUNNING" => {
            "`weftctl connection flush` waits until it has ended, and fails if it did"
        }
        "NOT_STARTED" => "`weftctl doctor` checks the limit on locked memory",
        "LIMIT_REACHED" => "close connections or delete listeners that are no longer needed",
        "REQUEST_ENDED" => "`weftctl request list` shows the requests that still wait",
        "REJECTED" => "the listener's owner decides who connects",
        "REFUSED" => "if the peer is not weft, connect with --protocol raw",
        "NOBODY_LISTENING" => "check the port against `weftctl listener list` on the peer",
        "UNREACHABLE" => "check the address, and the link and the route to it",
        "TIMED_OUT" if group(command) == "bench" => {
            "check that the listener accepts at once and is not raw, and use --transport sockets \
             if its host has no RDMA"
        }
        "TIMED_OUT" if connecting => {
            "raise --timeout if the listener is manual, check that it speaks this --protocol, and \
             use --transport sockets if its host has no RDMA"
        }
        "CLOSED" | "PEER_CLOSED" | "ABORTED" | "PEER_LOST" if !connecting => {
            "open a new connection with `weftctl connect`"
        }
        "DISK_FULL" => "free some space on the disk that holds weftd's state folder",
        "DATABASE_BUSY" => "stop whatever else has weftd's database open, and try again",
        "NOT_AUTHENTICATED" => "renew --cert if you gave one, or else use the unix socket",
        "TOO_MANY_CLIENTS" => "close some of your other connections to weftd, and try again",
        "WORKER_STUCK" => "read weftd's log, and restart it",
        "STOPPING" => "try again once weftd is back",
        "DEVICE_REMOVED" => "`weftctl status` lists the RDMA ports that are left",
        _ => return None,
    })
}

fn for_code(code: Code, command: &Command) -> Option<&'static str> {
    Some(match (code, group(command)) {
        (Code::NotFound | Code::AlreadyExists, "listener") => {
            "`weftctl listener list` shows the names in use"
        }
        (Code::NotFound, "request") if command.get_name() == "list" => {
            "`weftctl listener list` shows the names in use"
        }
        (Code::NotFound, "request") => "`weftctl request list` shows the requests that wait",
        (Code::NotFound, "connection" | "send" | "recv" | "region" | "put" | "get" | "atomic") => {
            "`weftctl connection list` shows this node's ids; each end has its own"
        }
        (Code::NotFound, "sa" | "path") => "`weftctl sa status` lists the ports",
        (Code::DeadlineExceeded, "recv") => "check --tag or --handler, or raise --timeout",
        (Code::ResourceExhausted, _) => "try again when the daemon is less busy",
        (Code::Aborted, "request" | "events") => "run the command again to catch up",
        (Code::Unimplemented, _) => "that server is an older weftd, or not weftd; check --server",
        (Code::Internal | Code::Unknown | Code::DataLoss, _) => "weftd's log may say more",
        _ => return None,
    })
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
    use tonic_types::ErrorDetails;

    use super::*;
    use crate::command::Cli;

    fn report_of(words: &str, error: impl Into<Error>) -> String {
        let mut root = Cli::command();
        root.build();
        let command =
            words.split(' ').fold(&root, |parent, word| parent.find_subcommand(word).unwrap());
        report(&error.into(), command)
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
    fn a_status_without_a_message_is_still_put_in_words() {
        let old = report_of("doctor", Status::unimplemented(""));
        assert!(old.starts_with("error: weftd is too old for this command\nhint: "), "{old}");
        assert_ne!(report_of("doctor", Status::cancelled("")), "error: \n");
    }

    #[test]
    fn an_unknown_reason_falls_back_on_the_code() {
        let details = ErrorDetails::with_error_info("FROM_THE_FUTURE", "weft", []);
        let status = Status::with_error_details(Code::NotFound, "gone", details);
        assert!(report_of("listener get", status).contains("`weftctl listener list`"));
    }
}
