//! Requests and responses that pass through a filter, frame by frame.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body as _, Frame};
use tonic::{Status, body::Body};

use crate::error::ApiError;

/// `None` ends the body.
pub(crate) type Next = Option<Result<Frame<Bytes>, Status>>;

pub(crate) trait Filter: Send + Unpin + Sized + 'static {
    /// Returns the next frame, usually taken from `body` with [`poll`].
    fn poll_next(&mut self, body: &mut Body, cx: &mut Context<'_>) -> Poll<Next>;

    fn around(self, body: Body) -> Body {
        Body::new(Filtered { body, filter: self })
    }
}

pub(crate) fn poll(body: &mut Body, cx: &mut Context<'_>) -> Poll<Next> {
    Pin::new(body).poll_frame(cx)
}

/// The frame that ends a response with `error`.
pub(crate) fn trailers(error: ApiError) -> Next {
    let mut trailers = HeaderMap::new();
    Some(Status::from(error).add_header(&mut trailers).map(|()| Frame::trailers(trailers)))
}

struct Filtered<F> {
    body: Body,
    filter: F,
}

impl<F: Filter> http_body::Body for Filtered<F> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        let Self { body, filter } = self.get_mut();
        filter.poll_next(body, cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
