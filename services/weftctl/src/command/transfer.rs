//! `send` and `recv`.

use std::time::Duration;

use bytes::Bytes;
use weft_client::{Daemon, rpc::with_deadline};
use weft_proto::v1;

use super::{
    payload::{self, Source},
    receive::Receiver,
};
use crate::{
    error::{Error, Result},
    output::Output,
    parse,
    render::connection::sent,
};

/// The API's limit. Far above it, a request is refused before weftd can say why.
const MAX_ACTIVE_BYTES: usize = 128 << 10;

/// Send one message on a connection
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl send 3-17 --text hello
  weftctl send 3-17 --tag 7 --file weights.bin
  weftctl send 3-17 --handler 2 --text ping
  tar -c results | weftctl send 3-17 --file -")]
pub(super) struct Send {
    /// The connection's id
    #[arg(value_name = "ID")]
    connection_id: String,
    #[command(flatten)]
    pub(super) source: Source,
    /// The message's tag
    #[arg(long, value_name = "N", value_parser = parse::number::<u64>, default_value = "0")]
    tag: u64,
    /// Send an active message of up to 128 KiB, for the peer's handler with this id
    #[arg(long, value_name = "N", value_parser = parse::number::<u16>)]
    #[arg(conflicts_with_all = ["tag", "linger"])]
    handler: Option<u16>,
    /// How long to wait for the peer to have room
    #[arg(long, value_name = "DURATION", value_parser = parse::duration, default_value = "30s")]
    timeout: Duration,
    /// How much longer a partly sent message may take, before its connection is aborted [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    linger: Option<Duration>,
}

/// Receive one message from a connection, and write its payload to standard output
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl recv 3-17
  weftctl recv 3-17 --tag 7 --timeout 5m > weights.bin
  weftctl recv 3-17 --tag 0x100 --tag-mask 0xff00
  weftctl -o json recv --handler 2")]
pub(super) struct Receive {
    /// The connection's id
    #[arg(value_name = "ID", required_unless_present = "handler")]
    connection_id: Option<String>,
    /// Take an active message for this handler, from any connection; the JSON says which
    #[arg(long, value_name = "N", value_parser = parse::number::<u16>)]
    #[arg(conflicts_with_all = ["connection_id", "tag", "tag_mask"])]
    handler: Option<u16>,
    /// Take the oldest message with this tag [default: any]
    #[arg(long, value_name = "N", value_parser = parse::number::<u64>)]
    tag: Option<u64>,
    /// The bits of the tag that must match [default: all]
    #[arg(long, value_name = "MASK", value_parser = parse::number::<u64>, requires = "tag")]
    tag_mask: Option<u64>,
    /// How long to wait for a message
    #[arg(long, value_name = "DURATION", value_parser = parse::duration, default_value = "30s")]
    timeout: Duration,
}

impl Send {
    pub(super) async fn run(&self, payload: Bytes, daemon: &Daemon, output: Output) -> Result<()> {
        let mut client = daemon.transfers();
        if let Some(handler) = self.handler {
            if payload.len() > MAX_ACTIVE_BYTES {
                let problem = "an active message has at most 128 KiB; send this without --handler";
                return Err(Error::Usage(problem.to_owned()));
            }
            let request = v1::SendActiveRequest {
                connection_id: self.connection_id.clone(),
                handler: handler.into(),
                data: payload,
                timeout: Some(self.timeout.into()),
            };
            let response = with_deadline(self.timeout, client.send_active(request)).await?;
            return output.show(response.get_ref(), |response| sent(response.length));
        }
        let first = v1::SendRequest {
            connection_id: self.connection_id.clone(),
            tag: self.tag,
            timeout: Some(self.timeout.into()),
            data: Bytes::new(),
            length: Some(payload.len() as u64),
            linger: self.linger.map(Into::into),
        };
        let items = tokio_stream::iter(payload::items(&payload, first, |item| &mut item.data));
        let response = with_deadline(self.timeout, client.send(items)).await?;
        output.show(response.get_ref(), |response| sent(response.length))
    }
}

impl Receive {
    pub(super) async fn run(&self, daemon: &Daemon, output: Output) -> Result<()> {
        match self.handler {
            Some(handler) => self.active(handler, daemon, output).await,
            None => self.tagged(daemon, output).await,
        }
    }

    async fn tagged(&self, daemon: &Daemon, output: Output) -> Result<()> {
        let request = v1::ReceiveRequest {
            connection_id: self.connection_id.clone().unwrap_or_default(),
            tag: self.tag,
            tag_mask: self.tag_mask,
            timeout: Some(self.timeout.into()),
            ..Default::default()
        };
        let call = async |requests| daemon.transfers().receive(requests).await;
        let mut receiver = Receiver::open(request, self.timeout, call).await?;
        let message = receiver.next_joined(self.timeout, |it| it.length, |it| &mut it.data).await?;
        let acknowledgement = v1::ReceiveRequest { acknowledge: true, ..Default::default() };
        let write = move || output.show_payload(&message, &message.data);
        receiver.consume(acknowledgement, write).await?.finish().await
    }

    async fn active(&self, handler: u16, daemon: &Daemon, output: Output) -> Result<()> {
        let request = v1::ReceiveActiveRequest {
            handler: handler.into(),
            timeout: Some(self.timeout.into()),
            ..Default::default()
        };
        let call = async |requests| daemon.transfers().receive_active(requests).await;
        let mut receiver = Receiver::open(request, self.timeout, call).await?;
        let message = receiver.next(self.timeout).await?;
        let acknowledgement = v1::ReceiveActiveRequest { acknowledge: true, ..Default::default() };
        let write = move || output.show_payload(&message, &message.data);
        receiver.consume(acknowledgement, write).await?.finish().await
    }
}
