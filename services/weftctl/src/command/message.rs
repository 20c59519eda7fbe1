//! `message`.

use std::{
    num::{NonZeroU64, NonZeroUsize},
    time::Duration,
};

use bytes::Bytes;
use tokio::{signal::ctrl_c, sync::mpsc};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use weft_client::{
    Daemon,
    rpc::{answer, pages, with_deadline},
};
use weft_proto::v1;

use super::{
    Dialling,
    payload::{self, Source},
    receive::Receiver,
};
use crate::{
    error::{Error, Result},
    output::{self, Output},
    parse, render,
};

/// Send messages to peers, and receive theirs
#[derive(Debug, clap::Subcommand)]
#[command(after_help = "\
Examples:
  weftctl message send gpu002 --text hello
  weftctl -s gpu002 message recv")]
pub(super) enum Command {
    Send(Send),
    Recv(Receive),
    /// List the channels that hold messages or have senders waiting
    #[command(after_help = "Examples:\n  weftctl message channels")]
    Channels {
        /// Only the first N by number
        #[arg(long, value_name = "N")]
        limit: Option<NonZeroUsize>,
    },
    /// Delete the messages that wait on a channel
    #[command(after_help = "Examples:\n  weftctl message purge --channel 3")]
    Purge {
        /// The channel
        #[arg(long, value_name = "N", value_parser = parse::number::<u32>)]
        channel: u32,
    },
}

/// Send one message, and wait until the peer has it on its disk or has handed it over; Ctrl-C cancels it
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl message send gpu002 --text hello
  weftctl message send gpu002 --channel 3 --tag 7 --file ranks.json
  tar -c results | weftctl message send gpu002 --file -")]
pub(super) struct Send {
    /// The peer's name
    peer: String,
    #[command(flatten)]
    source: Source,
    /// The message's channel
    #[arg(long, value_name = "N", value_parser = parse::number::<u32>, default_value = "0")]
    channel: u32,
    /// The message's tag
    #[arg(long, value_name = "N", value_parser = parse::number::<u64>, default_value = "0")]
    tag: u64,
    /// How long to wait for its delivery
    #[arg(long, value_name = "DURATION", value_parser = parse::duration, default_value = "30s")]
    timeout: Duration,
}

/// Receive one message from any peer, and write its payload to standard output
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  weftctl message recv
  weftctl message recv --channel 3 --tag 7 --timeout 5m > ranks.json
  weftctl -o json message recv --follow | jq -r .origin")]
pub(super) struct Receive {
    /// The channel to receive on
    #[arg(long, value_name = "N", value_parser = parse::number::<u32>, default_value = "0")]
    channel: u32,
    /// Take the oldest message with this tag [default: any]
    #[arg(long, value_name = "N", value_parser = parse::number::<u64>)]
    tag: Option<u64>,
    /// How long to wait for a message [default: 30s, or for ever with --follow]
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    timeout: Option<Duration>,
    /// Keep receiving, and write a line feed after each payload
    #[arg(short, long)]
    follow: bool,
    /// Stop following after N messages
    #[arg(long, value_name = "N", requires = "follow")]
    limit: Option<NonZeroU64>,
}

impl Command {
    pub(super) async fn run(self, daemon: Dialling<'_>, output: Output) -> Result<()> {
        match self {
            Self::Send(send) => send.run(send.source.read()?, &daemon.await?, output).await,
            Self::Recv(receive) => receive.run(&daemon.await?, output).await,
            Self::Channels { limit } => {
                let mut client = daemon.await?.messaging();
                let fetch = async |page_size, page_token| {
                    client.list_channels(v1::ListChannelsRequest { page_size, page_token }).await
                };
                let all = pages(limit, fetch, |it| (&mut it.channels, &mut it.next_page_token));
                output.show(&all.await?, render::peer::channels)
            }
            Self::Purge { channel } => {
                let request = v1::PurgeChannelRequest { channel: Some(channel) };
                let response = answer(daemon.await?.messaging().purge_channel(request)).await?;
                output.show(&response, |response| render::peer::purged(channel, response))
            }
        }
    }
}

impl Send {
    async fn run(&self, payload: Bytes, daemon: &Daemon, output: Output) -> Result<()> {
        let first = v1::SendMessageRequest {
            peer: self.peer.clone(),
            channel: self.channel,
            tag: self.tag,
            timeout: Some(self.timeout.into()),
            length: Some(payload.len() as u64),
            data: Bytes::new(),
            cancellable: true,
        };
        let (cancel, rest) = mpsc::channel(1);
        let items = tokio_stream::iter(payload::items(&payload, first, |item| &mut item.data));
        let mut client = daemon.messaging();
        let call = client.send_message(items.chain(ReceiverStream::new(rest)));
        let interrupted = async {
            ctrl_c().await?;
            let _ = cancel.try_send(v1::SendMessageRequest::default());
            ctrl_c().await
        };
        let response = tokio::select! {
            response = with_deadline(self.timeout, call) => response?,
            Ok(()) = interrupted => return Err(Error::Interrupted),
        };
        output.show(response.get_ref(), |response| render::peer::delivered(&self.peer, response))
    }
}

impl Receive {
    async fn run(&self, daemon: &Daemon, output: Output) -> Result<()> {
        let request = v1::ReceiveMessagesRequest {
            channel: self.channel,
            tag: self.tag,
            timeout: self.timeout.map(Into::into),
            subscribe: self.follow,
            limit: self.limit.map_or(0, NonZeroU64::get),
            ..Default::default()
        };
        let call = async |requests| daemon.messaging().receive_messages(requests).await;
        let mut receiver = Receiver::open(request, Duration::ZERO, call).await?;

        let (follow, wait) = (self.follow, self.timeout.unwrap_or(Duration::MAX));
        let count = if follow { self.limit.map_or(u64::MAX, NonZeroU64::get) } else { 1 };
        for _ in 0..count {
            let message = receiver.next_joined(wait, |it| it.length, |it| &mut it.data).await?;
            let write = move || match output {
                _ if !follow => output.show_payload(&message, &message.data),
                Output::Table => output::payload(&[&message.data[..], b"\n"].concat()),
                Output::Json => output.show_item(&message, |_| String::new()),
            };
            let acknowledgement =
                v1::ReceiveMessagesRequest { acknowledge: true, ..Default::default() };
            receiver = receiver.consume(acknowledgement, write).await?;
        }
        receiver.finish().await
    }
}
