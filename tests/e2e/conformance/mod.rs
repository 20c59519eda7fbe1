//! One suite for listeners and connections, which runs on TCP over loopback and on verbs between
//! the two hosts of the Soft-RoCE lab.

mod admission;
mod fallback;
mod floods;
mod lifetime;
mod memory;
mod transfers;
mod unread;

use std::{any::Any, fs};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use weft_proto::v1::*;

use crate::harness::{
    Api, Builder, Daemon, Finished, binary, command, eventually, millis, peer, run,
};

macro_rules! suite {
    ($($module:ident { $($test:ident)+ })+) => {
        mod sockets {$($(
            #[tokio::test]
            async fn $test() {
                super::$module::$test(super::Transport::Sockets).await;
            }
        )+)+}

        mod roce {$($(
            #[tokio::test]
            #[ignore = "needs the Soft-RoCE lab"]
            async fn $test() {
                super::$module::$test(super::Transport::Verbs).await;
            }
        )+)+}
    };
}

suite! {
    admission {
        both_ends_describe_a_connection_over_ipv4_and_ipv6
        a_request_waits_for_its_decision_and_sends_wait_with_it
        a_reason_is_refused_when_too_long_and_otherwise_read_back_exactly
        the_policy_and_the_allow_list_change_live
        a_client_can_tell_why_it_got_no_connection
        a_reject_that_loses_a_race_is_told_who_won
        mismatched_protocols_fail_at_once
        a_call_that_finds_no_descriptor_names_the_limit
    }
    floods {
        a_burst_of_twice_the_backlog_is_half_refused
        deleting_a_listener_in_a_flood_answers_each_request_once
        thousands_of_refusals_are_counted_exactly_and_logged_sparingly
        a_watcher_sees_each_of_a_thousand_requests_once
        one_port_can_be_bound_again_and_again
    }
    transfers {
        messages_of_up_to_16_mib_arrive_intact_both_ways
        receives_match_on_tag_and_mask
        a_cancelled_receive_consumes_nothing
        a_slow_receiver_stops_its_sender_and_loses_nothing
        many_connections_share_their_buffers
        a_raw_connection_echoes_and_holds_back_a_fast_peer
    }
    memory {
        a_granted_region_takes_puts_gets_and_atomics_and_refuses_the_rest
        nodes_with_a_key_prove_it_and_then_exchange_active_messages
        only_a_public_grant_reaches_a_client_without_a_key_whatever_is_reloaded
    }
    lifetime {
        closing_delivers_everything_and_forcing_does_not_wait
        a_killed_peer_fails_what_waits_on_it
        listeners_are_back_on_their_ports_after_a_kill
        sigterm_rejects_requests_and_closes_connections
        a_connection_that_was_open_at_a_kill_is_in_the_history
    }
    unread {
        a_listener_whose_closed_connections_fill_its_room_refuses_and_loses_nothing
        outgoing_connections_have_a_room_of_their_own
        ended_connections_leave_the_budget_to_other_listeners
        a_kill_is_blamed_only_for_the_messages_that_were_still_unread
    }
}

const NAME: &str = "under-test";
/// A client's stage until it hears a listener's decision, and the last one when that is a reject.
const REQUEST: &str = "request and decision";
const DECISION: &str = "wait for a decision";

/// A server on this host, and a client that reaches it over one transport.
pub(crate) struct Pair {
    pub(crate) transport: Transport,
    pub(crate) daemon: Daemon,
    pub(crate) server: Api,
    pub(crate) client: Api,
    client_address: String,
    /// Dropping it kills the client.
    client_process: Option<Box<dyn Any>>,
}

impl Pair {
    pub(crate) async fn start(transport: Transport) -> Self {
        Self::start_with(transport, Daemon::builder()).await
    }

    pub(crate) async fn start_with(transport: Transport, server: Builder) -> Self {
        Self::start_with_key(transport, server, None).await
    }

    /// With an id, both have a cluster key under it.
    async fn start_with_key(transport: Transport, server: Builder, key_id: Option<u8>) -> Self {
        let key = key_id.map(|id| format!("{id} a-secret-a-secret-a-secret-a-secret"));
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, key.as_deref().unwrap_or_default()).unwrap();
        let keyed = |builder: Builder| match key {
            Some(_) => builder.set("messaging.key_file", file.path().to_str().unwrap()),
            None => builder,
        };
        let start_client = async {
            match transport {
                Transport::Verbs => {
                    // The second host does not see this one's files.
                    let flags = key.as_ref().map(|key| {
                        format!("--cluster-key-file $(f=$(mktemp); echo {key} >$f; echo $f)")
                    });
                    let (process, address, api) =
                        peer::daemon_with(&flags.unwrap_or_default()).await;
                    (Box::new(process) as Box<dyn Any>, address, api)
                }
                _ => {
                    let daemon = keyed(Daemon::builder()).start().await;
                    let (address, api) = (daemon.address(), daemon.api());
                    (Box::new(daemon) as Box<dyn Any>, address, api)
                }
            }
        };
        let (daemon, (process, client_address, client)) =
            tokio::join!(keyed(server).start(), start_client);
        Self {
            transport,
            server: daemon.api(),
            daemon,
            client,
            client_address,
            client_process: Some(process),
        }
    }

    fn is_verbs(&self) -> bool {
        self.transport == Transport::Verbs
    }

    /// A listener to create, on every transport and any free port of the server's IPv4 address.
    pub(crate) fn listener(&self, policy: Policy) -> Listener {
        let host = if self.is_verbs() { peer::HERE } else { "127.0.0.1" };
        let (name, address) = (NAME.into(), format!("{host}:0"));
        Listener {
            name,
            address,
            policy: policy.into(),
            decision_timeout: millis(59_000),
            ..Default::default()
        }
    }

    /// Creates a listener on the client's node, and gives the request that connects to it.
    async fn listen_on_client(&self) -> CreateConnectionRequest {
        let listener = self.listener(Policy::Accept);
        let address = listener.address.replace(peer::HERE, peer::THERE);
        let address = self.client.listen(Listener { address, ..listener }).await.unwrap().address;
        let transports = vec![self.transport.into()];
        CreateConnectionRequest { address, transports, ..Default::default() }
    }

    /// Creates a listener, and gives the request that connects to it.
    pub(crate) async fn listen(&self, listener: Listener) -> CreateConnectionRequest {
        let Listener { address, protocol, .. } = self.server.listen(listener).await.unwrap();
        let transports = vec![self.transport.into()];
        CreateConnectionRequest {
            address,
            protocol,
            transports,
            timeout: millis(100_000),
            ..Default::default()
        }
    }

    /// Makes a listener and one connection to it, and gives the client's id and the server's.
    async fn connect(&self) -> (String, String) {
        self.connect_to(self.listen(self.listener(Policy::Accept)).await).await
    }

    pub(crate) async fn connect_to(&self, target: CreateConnectionRequest) -> (String, String) {
        let connection = self.client.connect(target).await.unwrap();
        self.server.established(&connection.peer_connection_id).await;
        (connection.id, connection.peer_connection_id)
    }

    /// Starts `count` connections without waiting for any, each with its number as its client id.
    async fn flood(&self, target: &CreateConnectionRequest, count: u64) {
        let begin =
            |client_id| self.client.begin(CreateConnectionRequest { client_id, ..target.clone() });
        stream::iter(0..count).map(begin).buffer_unordered(64).count().await;
    }

    pub(crate) async fn client_weftctl(&self, args: &[&str]) -> Finished {
        run(command(binary("weftctl")).args(["-s", &self.client_address]).args(args)).await
    }

    /// Waits until the server holds no TCP socket, queue pair or rdma_cm id.
    async fn server_holds_nothing(&self) {
        let pid = self.daemon.pid();
        eventually("the server to let go of everything", async || {
            let rdma = async |kind| {
                run(command("rdma").args(["resource", "show", kind])).await.succeeded()
            };
            let held = match self.is_verbs() {
                true => (rdma("qp").await + &rdma("cm_id").await)
                    .matches(&format!("pid {pid} "))
                    .count(),
                false => 0,
            };
            // The one socket left is the HTTP server's.
            (held == 0 && tcp_sockets(pid) == 1).then_some(())
        })
        .await;
    }
}

fn tcp_sockets(pid: u32) -> usize {
    let table = fs::read_to_string(format!("/proc/{pid}/net/tcp")).unwrap();
    let inodes: Vec<_> = table
        .lines()
        .filter_map(|row| Some(format!("socket:[{}]", row.split_whitespace().nth(9)?)))
        .collect();
    let open = fs::read_dir(format!("/proc/{pid}/fd"))
        .unwrap()
        .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    open.filter(|target| inodes.iter().any(|inode| target.as_os_str() == inode.as_str())).count()
}

/// Bytes that differ with their seed and their position.
pub(crate) fn noise(seed: u64, len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

fn count(connections: &[Connection], cause: RejectCause) -> u64 {
    let rejected =
        |end: &ConnectionEnd| end.cause() == EndCause::Rejected && end.reject_cause() == cause;
    connections.iter().filter(|connection| connection.end.as_ref().is_some_and(rejected)).count()
        as u64
}
