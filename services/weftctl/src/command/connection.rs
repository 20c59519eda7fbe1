//! `connect` and `connection`.

use std::{
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use bytes::Bytes;
use clap::builder::NonEmptyStringValueParser;
use weft_client::{
    Daemon,
    rpc::{answer, pages, request_id, with_deadline},
};
use weft_diagnosis::Id;
use weft_proto::v1::{self, discard_unread_messages_request::Connections};

use crate::{
    error::{Error, Result},
    output::Output,
    parse::{self, Direction, Protocol, State, Transport},
    render::{connection as render, explain::explanation},
};

/// How long `explain` waits for the test that weftd runs after a failure.
const PATH_TEST_WAIT: Duration = Duration::from_secs(30);

/// Well over the time that the daemon gives a connection to send what is queued.
///
/// Limit (weftctl): Extra time that weftctl waits for `connection close`.
/// Past it: The command fails.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(120);

/// Connect to a listener; the connection belongs to the daemon, and outlives this command
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl connect gpu001:7471
  weftctl connect gpu001:7471 --transport verbs --traffic-class 106 --timeout 5s
  weftctl connect '[fd00::1]:7471' --client-id 3 --private-data job-1842 --no-wait")]
pub(super) struct Connect {
    /// The listener: HOST:PORT or [IPV6%SCOPE]:PORT
    address: String,
    /// The transports to try, in order, with commas between them [default: verbs,sockets]
    #[arg(long = "transport", value_name = "TRANSPORT", value_delimiter = ',')]
    transports: Vec<Transport>,
    /// The wire protocol; raw has no header, so that any program can be the peer [default: weft]
    #[arg(long)]
    protocol: Option<Protocol>,
    /// How long set-up may take, the listener's decision included
    #[arg(long, value_name = "DURATION", value_parser = parse::duration, default_value = "40s")]
    timeout: Duration,
    /// Return at once, while the connection is still being set up
    #[arg(long)]
    no_wait: bool,
    /// A number for the listener's owner to know this client by
    #[arg(long, value_name = "N", value_parser = parse::number::<u64>)]
    client_id: Option<u64>,
    /// Up to 16 bytes for the listener's owner: text, or hex:DIGITS
    #[arg(long, value_name = "DATA", value_parser = parse::private_data)]
    private_data: Option<Bytes>,
    #[command(flatten)]
    origin: Origin,
}

// The local port and traffic class of an outgoing connection.
#[derive(Debug, clap::Args)]
pub(super) struct Origin {
    /// The RDMA port to connect from [default: the routing table's choice]
    #[arg(long, value_name = "DEVICE:N", value_parser = NonEmptyStringValueParser::new())]
    #[arg(conflicts_with = "source_ip")]
    pub(super) port: Option<String>,
    /// The local IP address to connect from, which picks the RDMA port
    #[arg(long = "source", value_name = "IP", value_parser = NonEmptyStringValueParser::new())]
    pub(super) source_ip: Option<String>,
    /// The traffic class (type of service), 0 to 255
    #[arg(long, value_name = "N", value_parser = parse::number::<u8>)]
    pub(super) traffic_class: Option<u8>,
}

/// List, inspect, explain and close connections
#[derive(Debug, clap::Subcommand)]
#[command(after_help = "\
Examples:
  weftctl connection list --state failed --limit 20
  weftctl connection explain 3-17")]
pub(super) enum Command {
    List(List),
    /// Show a connection: its transport, counters and set-up times, and why it ended
    #[command(after_help = "Examples:\n  weftctl connection get 3-17")]
    Get {
        /// The connection's id
        id: String,
    },
    /// Say where a connection's time went, why it failed or was slow, and what to do next
    #[command(after_help = "Examples:\n  weftctl connection explain 3-17")]
    Explain {
        /// The connection's id, which a failed `connect` prints too
        id: String,
    },
    /// Send what is queued, then close; fails unless the connection ends cleanly, with nothing unsent
    #[command(after_help = "\
Examples:
  weftctl connection close 3-17
  weftctl connection close 3-17 --force")]
    Close {
        /// The connection's id
        id: String,
        /// End it at once, and drop what is queued
        #[arg(long)]
        force: bool,
    },
    Discard(Discard),
    #[command(flatten)]
    Flow(super::flow::Command),
}

/// Drop the unread messages of ended connections, which otherwise stay until they are received
#[derive(Debug, clap::Args)]
#[group(required = true, multiple = false)]
#[command(after_help = "\
Examples:
  weftctl connection discard 3-17
  weftctl connection discard --listener storage")]
pub(super) struct Discard {
    /// One connection's id
    id: Option<String>,
    /// Those that this listener admitted
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    listener: Option<String>,
    /// Those that this node made
    #[arg(long)]
    outgoing: bool,
}

/// List connections, live and ended, newest first
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl connection list --state connecting,established
  weftctl connection list --listener storage --peer 10.1.0.7 --limit 20")]
pub(super) struct List {
    /// Only those in these states, with commas between them
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',')]
    states: Vec<State>,
    /// Only those that this listener admitted
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    listener: Option<String>,
    /// Only those on this transport
    #[arg(long)]
    transport: Option<Transport>,
    /// Only those in this direction
    #[arg(long)]
    direction: Option<Direction>,
    /// Only those with a peer at this IP address
    #[arg(long = "peer", value_name = "IP", value_parser = NonEmptyStringValueParser::new())]
    peer_ip: Option<String>,
    /// Only those that hold unread messages
    #[arg(long)]
    unread: bool,
    /// Only the newest N
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,
}

impl Connect {
    pub(super) async fn run(self, daemon: &Daemon, output: Output) -> Result<()> {
        let request = v1::CreateConnectionRequest {
            address: self.address,
            transports: parse::codes(&self.transports),
            protocol: parse::code(self.protocol),
            timeout: Some(self.timeout.into()),
            no_wait: self.no_wait,
            client_id: self.client_id.unwrap_or_default(),
            private_data: self.private_data.unwrap_or_default(),
            request_id: request_id(),
            source_ip: self.origin.source_ip.unwrap_or_default(),
            port: self.origin.port.unwrap_or_default(),
            traffic_class: self.origin.traffic_class.map(Into::into),
        };
        let mut client = daemon.connections();
        let response = with_deadline(self.timeout, client.create_connection(request)).await?;
        output.show(response.get_ref(), |response| render::details(response.connection.as_ref()))
    }
}

impl Command {
    pub(super) async fn run(self, daemon: &Daemon, output: Output) -> Result<()> {
        let mut client = daemon.connections();
        match self {
            Self::List(list) => output.show(&list.call(daemon).await?, render::list),
            Self::Get { id } => {
                let request = v1::GetConnectionRequest { id };
                let response = answer(client.get_connection(request)).await?;
                output.show(&response, |response| render::details(response.connection.as_ref()))
            }
            Self::Explain { id } => {
                let request = v1::ExplainConnectionRequest { id };
                let deadline = Instant::now() + PATH_TEST_WAIT;
                loop {
                    let response = answer(client.explain_connection(request.clone())).await?;
                    let is_open = response.diagnosis.as_ref().is_some_and(|it| Id::Unknown.is(it));
                    if !(is_open && response.path_test_pending) || Instant::now() > deadline {
                        return output.show(&response, explanation);
                    }
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
            }
            Self::Discard(Discard { id, listener, outgoing }) => {
                let named = id.map(Connections::Id).or(listener.map(Connections::Listener));
                let connections = named.or(Some(Connections::Outgoing(outgoing)));
                let request = v1::DiscardUnreadMessagesRequest { connections };
                let response = answer(client.discard_unread_messages(request)).await?;
                output.show(&response, render::discarded)
            }
            Self::Flow(command) => command.run(daemon, output).await,
            Self::Close { id, force } => {
                let request = v1::CloseConnectionRequest { id, force };
                let response =
                    with_deadline(CLOSE_TIMEOUT, client.close_connection(request)).await?;
                let shown = output.show(response.get_ref(), render::closed);
                // A close is how a script learns that the peer has everything.
                match response.into_inner().connection {
                    Some(ended) if !force => require_delivery(ended).and(shown),
                    _ => shown,
                }
            }
        }
    }
}

fn require_delivery(ended: v1::Connection) -> Result<()> {
    match ended.counters.unwrap_or_default().messages_unsent {
        0 if ended.state() == v1::ConnectionState::Closed => Ok(()),
        0 => Err(Error::Unconfirmed(ended.id)),
        count => Err(Error::Unsent { id: ended.id, count }),
    }
}

impl List {
    async fn call(&self, daemon: &Daemon) -> Result<v1::ListConnectionsResponse> {
        let fetch = async |page_size, page_token| {
            let request = v1::ListConnectionsRequest {
                page_size,
                page_token,
                states: parse::codes(&self.states),
                listener: self.listener.clone().unwrap_or_default(),
                transport: parse::code(self.transport),
                direction: parse::code(self.direction),
                has_unread: self.unread,
                peer_ip: self.peer_ip.clone().unwrap_or_default(),
            };
            daemon.connections().list_connections(request).await
        };
        Ok(pages(self.limit, fetch, |it| (&mut it.connections, &mut it.next_page_token)).await?)
    }
}
