//! Reads, chunks, reassembles and prints payloads, for connections and for messaging.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use serde::Serialize;
use tokio_stream::{Stream, StreamExt};
use tonic::Status;
use weft_client::rpc::with_deadline;

use crate::{
    error::{Error, Result},
    output::Output,
};

const CHUNK_BYTES: usize = 1 << 20;
/// The API's limit, which also bounds what an endless input or stream can cost.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

#[derive(Debug, clap::Args)]
#[group(required = true, multiple = false)]
pub(super) struct Source {
    /// This text, with no line feed after it
    #[arg(long, allow_hyphen_values = true)]
    text: Option<OsString>,
    /// This file of up to 64 MiB, or standard input for -
    #[arg(long)]
    file: Option<PathBuf>,
}

impl Source {
    /// Reads all of the input before the call, so that a failed read sends nothing.
    pub(super) fn read(&self) -> Result<Bytes> {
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
}

fn read_message(input: impl Read) -> io::Result<Bytes> {
    let mut payload = Vec::new();
    if input.take(MAX_MESSAGE_BYTES as u64 + 1).read_to_end(&mut payload)? > MAX_MESSAGE_BYTES {
        return Err(io::Error::other("a payload has at most 64 MiB; send it in parts"));
    }
    Ok(payload.into())
}

/// A call's items: `first` with the first chunk, which may be empty, and one for each other chunk.
pub(super) fn items<Item: Default>(
    payload: &Bytes,
    first: Item,
    data: fn(&mut Item) -> &mut Bytes,
) -> Vec<Item> {
    let mut items = vec![first];
    items.resize_with(payload.len().div_ceil(CHUNK_BYTES).max(1), Item::default);
    for (item, chunk) in items.iter_mut().zip(payload.chunks(CHUNK_BYTES)) {
        *data(item) = payload.slice_ref(chunk);
    }
    items
}

/// Joins a message's chunks into its `first` item, and fails if they do not add up to `length`.
pub(super) async fn assemble<Item>(
    mut first: Item,
    length: u64,
    rest: &mut (impl Stream<Item = Result<Item, Status>> + Unpin),
    data: fn(&mut Item) -> &mut Bytes,
) -> Result<Item> {
    let mut whole = BytesMut::from(std::mem::take(data(&mut first)));
    while (whole.len() as u64) < length.min(MAX_MESSAGE_BYTES as u64)
        && let Some(mut item) = with_deadline(Duration::ZERO, rest.try_next()).await?
    {
        whole.extend_from_slice(data(&mut item));
    }
    if whole.len() as u64 != length {
        let got = whole.len();
        return Err(Error::Incomplete(format!("{got} bytes came of a message of {length}")));
    }
    *data(&mut first) = whole.freeze();
    Ok(first)
}

/// Prints a stream's whole payload, or nothing of it.
pub(super) async fn show<Item: Serialize>(
    mut items: impl Stream<Item = Result<Item, Status>> + Unpin,
    length: fn(&Item) -> u64,
    data: fn(&mut Item) -> &mut Bytes,
    output: Output,
) -> Result<()> {
    let first = with_deadline(Duration::ZERO, items.try_next()).await?;
    let first = first.ok_or_else(|| Error::Incomplete("it is empty".to_owned()))?;
    let length = length(&first);
    let mut whole = assemble(first, length, &mut items, data).await?;
    let payload = data(&mut whole).clone();
    output.show_payload(&whole, &payload)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_goes_in_chunks_after_its_heading() {
        for (length, expected) in [
            (0, vec![(7, 0)]),
            (CHUNK_BYTES, vec![(7, CHUNK_BYTES)]),
            (CHUNK_BYTES + 1, vec![(7, CHUNK_BYTES), (0, 1)]),
        ] {
            let items = items(&vec![0; length].into(), (7, Bytes::new()), |item| &mut item.1);
            let found: Vec<_> = items.iter().map(|(tag, data)| (*tag, data.len())).collect();
            assert_eq!(found, expected);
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
        let receive = async |rest: &[&'static str]| {
            let mut rest = tokio_stream::iter(rest.iter().map(|&data| Ok(data.into())));
            assemble(Bytes::from("ab"), 4, &mut rest, |item| item).await
        };
        assert_eq!(receive(&["cd", "next"]).await.unwrap(), "abcd");
        for rest in [&[][..], &["c"], &["cde"]] {
            assert!(matches!(receive(rest).await, Err(Error::Incomplete(_))), "{rest:?}");
        }
    }
}
