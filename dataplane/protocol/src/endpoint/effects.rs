use std::collections::VecDeque;

use super::{
    DeviceCall, Frame, OperationId, OperationKind, Output, TransferError, operation::Posted,
    queue::Declined,
};

/// The result of a finished operation.
pub(super) struct Finished {
    pub(super) id: OperationId,
    pub(super) kind: OperationKind,
    pub(super) size: usize,
    /// `None` for success without an output, as for every send. It is boxed because moving a whole
    /// result would be a large part of a small send's cost.
    other: Option<Box<Result<Output, TransferError>>>,
}

impl Finished {
    pub(super) fn error(&self) -> Option<&TransferError> {
        self.other.as_deref()?.as_ref().err()
    }

    #[inline]
    pub(super) fn into_result(self) -> Result<Output, TransferError> {
        self.other.map_or(Ok(Output::Nothing), |result| *result)
    }
}

/// The results, frames and device calls that a connection's lanes have produced.
#[derive(Default)]
pub(super) struct Effects {
    pub(super) finished: VecDeque<Finished>,
    /// Control frames, which need no credit and are sent before data frames.
    pub(super) frames: VecDeque<Frame>,
    pub(super) calls: VecDeque<DeviceCall>,
}

impl Effects {
    pub(super) fn finish(&mut self, posted: Posted, result: Result<Output, TransferError>) {
        self.note_finished(&posted, result);
    }

    /// Like [`Self::finish`], but the caller keeps the operation and its buffer.
    #[inline]
    pub(super) fn note_finished(&mut self, posted: &Posted, result: Result<Output, TransferError>) {
        let (kind, size) = (posted.operation.kind(), posted.operation.size());
        let other = (!matches!(result, Ok(Output::Nothing))).then(|| result.into());
        self.finished.push_back(Finished { id: posted.id, kind, size, other });
    }

    pub(super) fn decline(&mut self, declined: Declined) {
        let (posted, error) = *declined.0;
        self.finish(posted, Err(error));
    }

    pub(super) fn send(&mut self, frame: impl Into<Frame>) {
        self.frames.push_back(frame.into());
    }

    pub(super) fn call(&mut self, call: DeviceCall) {
        self.calls.push_back(call);
    }
}
