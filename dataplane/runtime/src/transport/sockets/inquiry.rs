//! Asks a listener's node whether it has an RDMA device for the listener's address.

use std::{
    io::{self, Read, Write},
    net::TcpStream,
};

use weft_protocol::handshake::inquiry::{ANSWER_LEN, QUESTION, answer};

use super::{attempt, link::connect};
use crate::transport::{Context, Target};

pub(crate) struct Inquiry {
    stream: TcpStream,
    unsent: &'static [u8],
    received: Vec<u8>,
}

impl Inquiry {
    /// Its socket notifies the connection with this sequence number.
    pub(crate) fn begin(context: &Context, sequence: u64, target: &Target) -> io::Result<Self> {
        let stream = connect(context, sequence, target)?;
        Ok(Self { stream, unsent: QUESTION, received: Vec::new() })
    }

    /// `Some` once the inquiry has ended: true if the peer has no device. A failure or an unknown
    /// answer gives false.
    pub(crate) fn poll_is_denied(&mut self) -> Option<bool> {
        self.exchange().unwrap_or(Some(())).map(|()| self.received == answer(false))
    }

    fn exchange(&mut self) -> io::Result<Option<()>> {
        while !self.unsent.is_empty() {
            let Some(len) = attempt(|| self.stream.write(self.unsent))? else { return Ok(None) };
            self.unsent = &self.unsent[len..];
        }
        let mut rest = (&self.stream).take((ANSWER_LEN - self.received.len()) as u64);
        attempt(|| rest.read_to_end(&mut self.received).map(drop))
    }
}
