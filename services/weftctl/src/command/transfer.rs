//! `send` and `recv`.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use tokio::{sync::mpsc, task::spawn_blocking};
use tokio_stream::{Stream, StreamExt, wrappers::ReceiverStream};
use tonic::Status;
use weft_proto::v1;

use crate::{
    daemon::{Daemon, after},
    error::{Error, Result},
    output::{self, Output},
    parse, render,
};

const CHUNK_BYTES: usize = 1 << 20;
/// The API's limit, which also bounds what an endless input or stream can cost.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// Send one message on a connection
#[derive(Debug, clap::Args)]
#[command(group(clap::ArgGroup::new("payload").required(true)), after_help = "\
Examples:
  weftctl send 3-17 --text hello
  weftctl send 3-17 --tag 7 --file weights.bin
  tar -c results | weftctl send 3-17 --file -")]
pub(super) struct Send {
    /// The connection's id
    #[arg(value_name = "ID")]
    connection_id: String,
    /// Send this text, with no line feed after it
    #[arg(long, group = "payload", allow_hyphen_values = true)]
    text: Option<OsString>,
    /// Send this file of up to 64 MiB, or standard input for -
    #[arg(long, group = "payload")]
    file: Option<PathBuf>,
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
    /// Reads all of the input before the call, so that a failed read sends nothing.
    pub(super) fn read_payload(&self) -> Result<Bytes> {
        let Some(path) = &self.file else {
            return Ok(Bytes::copy_from_slice(self.text.as_deref().unwrap_or_default().as_bytes()));
        };
        let (name, payload) = if path.as_os_str() == "-" {
            ("standard input".to_owned(), read_message(io::stdin()))
        } else {
            (path.display().to_string(), File::open(path).and_then(read_message))
        };
        payload.map_err(|source| Error::Input { name, source })
    }

    pub(super) async fn run(&self, payload: Bytes, daemon: &Daemon, output: Output) -> Result<()> {
        let items = tokio_stream::iter(self.items(&payload));
        let response = after(self.timeout, daemon.transfers().send(items)).await?;
        output.show(response.get_ref(), render::connection::sent)
    }

    fn items(&self, payload: &Bytes) -> Vec<v1::SendRequest> {
        let mut chunks = payload.chunks(CHUNK_BYTES).map(|chunk| payload.slice_ref(chunk));
        let first = v1::SendRequest {
            connection_id: self.connection_id.clone(),
            tag: self.tag,
            timeout: Some(self.timeout.into()),
            data: chunks.next().unwrap_or_default(),
            length: Some(payload.len() as u64),
            linger: self.linger.map(Into::into),
        };
        let rest = chunks.map(|data| v1::SendRequest { data, ..Default::default() });
        [first].into_iter().chain(rest).collect()
    }
}

fn read_message(input: impl Read) -> io::Result<Bytes> {
    let mut payload = Vec::new();
    if input.take(MAX_MESSAGE_BYTES as u64 + 1).read_to_end(&mut payload)? > MAX_MESSAGE_BYTES {
        return Err(io::Error::other("a message holds at most 64 MiB; send it in parts"));
    }
    Ok(payload.into())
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
        let message = assemble(self.timeout, &mut items).await?;

        // A slow reader must not keep this thread from answering the daemon's pings.
        let written = spawn_blocking(move || write(&message, output)).await;
        let written = written.unwrap_or_else(|error| Err(Error::Undelivered(error.into())));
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

fn write(message: &v1::ReceiveResponse, output: Output) -> Result<()> {
    let written = match output {
        Output::Table => output::payload(&message.data),
        Output::Json => output.show(message, |_| String::new()),
    };
    // Even a closed pipe is a failure here, since the message stays unread.
    written.map_err(|error| match error {
        Error::Output(cause) => Error::Undelivered(cause),
        other => other,
    })
}

/// Joins a message's chunks, so that a part of one is never taken for the whole.
async fn assemble(
    wait: Duration,
    mut items: impl Stream<Item = std::result::Result<v1::ReceiveResponse, Status>> + Unpin,
) -> Result<v1::ReceiveResponse> {
    let Some(first) = after(wait, items.try_next()).await? else {
        return Err(Error::Incomplete("it holds no message".to_owned()));
    };
    let mut data = BytesMut::from(first.data);
    while (data.len() as u64) < first.length.min(MAX_MESSAGE_BYTES as u64)
        && let Some(item) = after(Duration::ZERO, items.try_next()).await?
    {
        data.extend_from_slice(&item.data);
    }
    if data.len() as u64 != first.length {
        let (got, length) = (data.len(), first.length);
        return Err(Error::Incomplete(format!("{got} bytes came of a message of {length}")));
    }
    Ok(v1::ReceiveResponse { tag: first.tag, length: first.length, data: data.freeze() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_goes_in_chunks_after_its_length() {
        let send = Send {
            connection_id: "1".to_owned(),
            text: None,
            file: None,
            tag: 7,
            timeout: Duration::ZERO,
            linger: None,
        };
        for (length, chunks) in [
            (0, vec![0]),
            (CHUNK_BYTES, vec![CHUNK_BYTES]),
            (CHUNK_BYTES + 1, vec![CHUNK_BYTES, 1]),
        ] {
            let items = send.items(&vec![0; length].into());
            assert_eq!((items[0].tag, items[0].length), (7, Some(length as u64)));
            assert_eq!(items.iter().map(|item| item.data.len()).collect::<Vec<_>>(), chunks);
        }
    }

    #[test]
    fn input_is_read_up_to_the_limit_and_no_further() {
        let longest = io::repeat(0).take(MAX_MESSAGE_BYTES as u64);
        assert_eq!(read_message(longest).unwrap().len(), MAX_MESSAGE_BYTES);
        assert!(read_message(io::repeat(0)).unwrap_err().to_string().contains("64 MiB"));
    }

    #[tokio::test]
    async fn a_message_of_the_wrong_length_is_refused() {
        let receive = async |chunks: &[&'static str]| {
            let item = |&data: &&'static str| {
                Ok(v1::ReceiveResponse { tag: 7, length: 4, data: data.into() })
            };
            assemble(Duration::ZERO, tokio_stream::iter(chunks.iter().map(item))).await
        };
        assert_eq!(receive(&["ab", "cd"]).await.unwrap().data, "abcd");
        for chunks in [&[][..], &["ab"], &["ab", "cde"]] {
            assert!(matches!(receive(chunks).await, Err(Error::Incomplete(_))), "{chunks:?}");
        }
    }
}
