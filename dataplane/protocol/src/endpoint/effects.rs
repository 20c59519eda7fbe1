use std::collections::VecDeque;

use super::{DeviceCall, Frame, Output, TransferError, operation::Posted, queue::Declined};

/// What the parts of a connection leave for it to carry out.
#[derive(Default)]
pub(super) struct Effects {
    pub(super) finished: VecDeque<(Posted, Result<Output, TransferError>)>,
    /// Frames that take no credit, and go before any that do.
    pub(super) frames: VecDeque<Frame>,
    pub(super) calls: VecDeque<DeviceCall>,
}

impl Effects {
    pub(super) fn finish(&mut self, posted: Posted, result: Result<Output, TransferError>) {
        self.finished.push_back((posted, result));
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
