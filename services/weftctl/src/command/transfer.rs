//! `send` and `recv`.

use std::time::Duration;

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use weft_proto::v1;

use super::payload::{self, Source};
use crate::{
    daemon::{Daemon, after},
    error::{Error, Result},
    output::{self, Output},
    parse, render,
};

/// Send one message on a connection
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl send 3-17 --text hello
  weftctl send 3-17 --tag 7 --file weights.bin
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
  weftctl recv 3-17 --tag 0x100 --tag-mask 0xff00")]
pub(super) struct Receive {
    /// The connection's id
    #[arg(value_name = "ID")]
    connection_id: String,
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
        let first = v1::SendRequest {
            connection_id: self.connection_id.clone(),
            tag: self.tag,
            timeout: Some(self.timeout.into()),
            data: Bytes::new(),
            length: Some(payload.len() as u64),
            linger: self.linger.map(Into::into),
        };
        let items = tokio_stream::iter(payload::items(&payload, first, |item| &mut item.data));
        let response = after(self.timeout, daemon.transfers().send(items)).await?;
        output.show(response.get_ref(), render::connection::sent)
    }
}

impl Receive {
    pub(super) async fn run(&self, daemon: &Daemon, output: Output) -> Result<()> {
        let request = v1::ReceiveRequest {
            connection_id: self.connection_id.clone(),
            tag: self.tag,
            tag_mask: self.tag_mask,
            timeout: Some(self.timeout.into()),
            ..Default::default()
        };
        let (later, rest) = mpsc::channel(1);
        let requests = tokio_stream::once(request).chain(ReceiverStream::new(rest));
        let mut items =
            after(self.timeout, daemon.transfers().receive(requests)).await?.into_inner();
        let first = after(self.timeout, items.try_next()).await?;
        let first = first.ok_or_else(|| Error::Incomplete("it holds no message".to_owned()))?;
        let length = first.length;
        let message = payload::assemble(first, length, &mut items, |item| &mut item.data).await?;

        let written = payload::deliver(move || match output {
            Output::Table => output::payload(&message.data),
            Output::Json => output.show(&message, |_| String::new()),
        });
        let written = written.await;
        if written.is_ok() {
            // If the call has ended, its status says why.
            let _ = later.try_send(v1::ReceiveRequest { acknowledge: true, ..Default::default() });
        }
        drop(later);
        let ended = after(Duration::ZERO, items.try_next()).await;
        written?;
        ended.map(drop).map_err(|error| Error::Unacknowledged(error.into()))
    }
}
