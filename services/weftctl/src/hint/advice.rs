//! What to try next, for each of the reasons and codes that weftd gives.

use clap::Command;
use tonic::Code;

use super::group;

/// The reason says more than the code, but a newer weftd may give one that is unknown here.
pub(super) fn advice(reason: Option<&str>, code: Code, command: &Command) -> Option<&'static str> {
    reason
        .and_then(|reason| for_messaging(reason, command).or(for_reason(reason, command)))
        .or_else(|| for_code(code, command))
}

fn for_messaging(reason: &str, command: &Command) -> Option<&'static str> {
    if reason == "MESH_OFF" {
        return Some("list its nodes in mesh.peers, mesh.peers_file or mesh.peers_dns");
    }
    if !matches!(group(command), "peer" | "message" | "diagnose") {
        return None;
    }
    Some(match reason {
        "MESSAGING_OFF" => "start weftd with `--peer-listen HOST:7461`",
        "PEER_NOT_FOUND" => "`weftctl peer list` shows the peers, and `weftctl peer add` adds one",
        "NAME_TAKEN" => "to change its address, `weftctl peer remove` it and add it again",
        "LIMIT_REACHED" => "remove peers that are no longer needed, or raise messaging.max_peers",
        "QUEUE_FULL" => "try again when earlier messages end; `weftctl status` shows the outbox",
        "RECEIVE_TIMED_OUT" => "check --channel and --tag, or raise --timeout",
        "PEER_DISK_FULL" => "make room on the disk of that node's state folder",
        "PEER_DISK_FAILED" => "`weftctl events` on that node says why",
        "NAME_IN_USE" => {
            "give each node its own name, and add a peer that has moved at its new address"
        }
        "PEER_OTHER_VERSION" => "run the same release of weft on both nodes",
        "MESSAGE_TIMED_OUT" => "raise --timeout, or run `weftctl message channels` on the peer",
        "PING_TIMED_OUT" => "raise --timeout, or run `weftctl doctor` on the peer",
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
        "NO_PATH" => "`weftctl status` shows each node's rails, and any problem with them",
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
        "DECLARED_IN_FILE" => "`systemctl reload weftd` sends SIGHUP",
        "NOT_DECLARED" => "`weftctl listener update` changes it",
        "BIND_NOT_PERMITTED" => "choose a port of 1024 or above",
        "NO_DEVICE" | "PORT_UNUSABLE" if matches!(group(command), "sa" | "path") => {
            "`weftctl sa status` shows the ports that can query an SA, and why the others cannot"
        }
        "NAME_NOT_FOUND" => "give its LID or GID instead; `weftctl path list` shows them",
        "ECHOING" => "receive at the other end, or use a listener without --echo",
        "SEND_TIMED_OUT" => "the peer is not receiving; try again once it is, or raise --timeout",
        "PARTLY_SENT" => "do not send it again while the connection lasts, or it may arrive twice",
        "SEND_BUDGET_EXHAUSTED" => {
            "sends to this and other peers have used up the memory budget; try again when they end"
        }
        "QUEUE_FULL" if group(command) == "send" => {
            "try again once the peer has received some messages"
        }
        "NO_DEVICE" => {
            "`weftctl status` lists the RDMA ports; use the address of one, or --transport sockets"
        }
        "NO_ECHO" => {
            "check that the listener was created with --echo; `weftctl diagnose PEER` tests the path"
        }
        "WRONG_ECHO" => "check that the listener was created with --echo",
        "WRONG_KEY" => {
            "give both nodes the same --cluster-key-file, or set connections.allow_keyless until \
             every node has the key"
        }
        "REGION_NOT_GRANTED" | "NO_RIGHT" => {
            "on the peer, `weftctl region get` shows a region's grants, and `region grant` sets one"
        }
        "GRANT_NEEDS_KEY" => "start weftd with --cluster-key-file, or add --public",
        "UNREAD_MESSAGES" => {
            "`weftctl connection list --unread` shows them, and `connection discard` drops them"
        }
        "OUT_OF_DESCRIPTORS" => "close connections, or raise weftd's LimitNOFILE or `ulimit -n`",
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
            "`weftctl connection flush` waits for the operation, and says whether it failed"
        }
        "NOT_STARTED" => "`weftctl doctor` checks the limit on locked memory",
        "LIMIT_REACHED" => "close connections or delete listeners that are no longer needed",
        "REQUEST_ENDED" => "`weftctl request list` shows the requests that still wait",
        "REJECTED" => "the listener's owner decides who connects",
        "REFUSED" => "if the peer is not weft, connect with --protocol raw",
        "NOBODY_LISTENING" => "check the port against `weftctl listener list` on the peer",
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
        (Code::Unimplemented, _) => "that server does not have this call; check --server",
        (Code::Internal | Code::Unknown | Code::DataLoss, _) => "weftd's log may say more",
        _ => return None,
    })
}
