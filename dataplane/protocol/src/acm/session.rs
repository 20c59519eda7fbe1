//! One client's byte stream, in which requests may be split or pipelined.

use zerocopy::FromBytes;

use super::{
    Reply, Request,
    request::{HEADER_BYTES, Header},
};

/// Stock clients send one request at a time.
///
/// Limit (ibacm): Requests in progress per client.
/// Past it: weftd stops reading from the client.
pub(super) const MAX_PENDING: usize = 64;
/// Limit (ibacm): Size of the unread replies per client.
/// Past it: weftd stops reading from the client.
const MAX_OUTPUT_BYTES: usize = 8192;

/// Identifies a request until it is answered.
#[derive(Debug)]
#[must_use = "the client waits for a reply"]
pub struct RequestToken(Header);

/// The server's side of one connection. Replies are sent as they become ready, each with the
/// transaction id of its request.
#[derive(Debug, Default)]
pub struct Session {
    input: Vec<u8>,
    /// How much of `input` has been turned into requests.
    consumed: usize,
    output: Vec<u8>,
    pending: usize,
    ended: bool,
}

impl Session {
    /// Whether to read from the socket. Not reading is the backpressure on a client that sends too
    /// much.
    pub fn wants_input(&self) -> bool {
        !self.ended && self.has_room() && self.next_message().is_none()
    }

    pub fn handle_input(&mut self, bytes: &[u8]) {
        if !self.ended {
            self.input.drain(..self.consumed);
            self.consumed = 0;
            self.input.extend_from_slice(bytes);
        }
    }

    /// The client will send no more. Its complete requests are still answered.
    pub fn handle_end(&mut self) {
        self.ended = true;
    }

    pub fn poll_request(&mut self) -> Option<(RequestToken, Request)> {
        let (header, body) = self.next_message().filter(|_| self.has_room())?;
        let request = body.map_or(Request::Invalid, |body| Request::decode(&header, body));
        match body {
            Some(body) => self.consumed += HEADER_BYTES + body.len(),
            // After an invalid header, the start of the next request is unknown.
            None => (self.consumed, self.ended) = (self.input.len(), true),
        }
        self.pending += 1;
        Some((RequestToken(header), request))
    }

    pub fn handle_reply(&mut self, RequestToken(request): RequestToken, reply: &Reply) {
        self.pending -= 1;
        reply.encode(&request, &mut self.output);
    }

    /// The reply bytes. Write them in one call, because clients read a reply with one call.
    pub fn output(&self) -> &[u8] {
        &self.output
    }

    pub fn handle_written(&mut self, bytes: usize) {
        self.output.drain(..bytes);
    }

    /// Whether the input has ended and every reply has been written, so the connection can be
    /// closed.
    pub fn is_finished(&self) -> bool {
        self.ended && self.pending == 0 && self.output.is_empty() && self.next_message().is_none()
    }

    /// Whether part of a request has been read.
    pub fn is_inside_request(&self) -> bool {
        self.consumed < self.input.len()
    }

    /// Whether the session holds no state, so that a new session could take over the connection.
    pub fn is_idle(&self) -> bool {
        !self.ended && !self.is_inside_request() && self.pending == 0 && self.output.is_empty()
    }

    fn has_room(&self) -> bool {
        self.pending < MAX_PENDING && self.output.len() < MAX_OUTPUT_BYTES
    }

    /// The next complete message. The body is `None` if the header is invalid.
    fn next_message(&self) -> Option<(Header, Option<&[u8]>)> {
        let (header, rest) = Header::read_from_prefix(&self.input[self.consumed..]).ok()?;
        match header.message_length() {
            Some(length) => Some((header, Some(rest.get(..length - HEADER_BYTES)?))),
            None => Some((header, None)),
        }
    }
}
