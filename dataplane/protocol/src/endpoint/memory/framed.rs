//! The lane for remote memory on sockets: each access is a request, which the peer's worker answers.

use std::collections::VecDeque;

use super::{
    Denial, MAX_BYTES_IN_FLIGHT, MAX_REQUESTS,
    wire::{Access, Answer},
};
use crate::endpoint::{
    Operation, OperationId, Output, TransferError,
    effects::Effects,
    frame::{Frame, Header, Violation},
    operation::Posted,
    outbox::MAX_SEGMENT,
    queue::PendingQueue,
};

#[derive(Default)]
pub(super) struct FramedLane {
    in_flight: VecDeque<Posted>,
    bytes_in_flight: usize,
    /// The bytes sent of the newest request, while that is an unfinished put.
    put_progress: Option<usize>,
    /// The bytes received for the oldest request, while that is a get.
    got: Vec<u8>,
}

impl FramedLane {
    pub(super) fn oldest(&self) -> Option<OperationId> {
        self.in_flight.front().map(|posted| posted.id)
    }

    pub(super) fn into_operations(self) -> impl Iterator<Item = Posted> {
        self.in_flight.into_iter()
    }

    pub(super) fn poll_frame(
        &mut self,
        queue: &mut PendingQueue,
        oldest_elsewhere: Option<OperationId>,
        effects: &mut Effects,
    ) -> Option<Frame> {
        if let (Some(progress), Some(Posted { operation: Operation::Put { payload, .. }, .. })) =
            (self.put_progress, self.in_flight.back())
        {
            let bytes = payload.segment(progress, MAX_SEGMENT);
            self.put_progress =
                Some(progress + bytes.len()).filter(|&progress| progress < payload.len());
            return Some(Frame::new(Header::PutData { segment: bytes.len() as u32 }, bytes));
        }
        while self.in_flight.len() < MAX_REQUESTS && self.bytes_in_flight < MAX_BYTES_IN_FLIGHT {
            let next = &queue.next(oldest_elsewhere)?.operation;
            match Access::of(next) {
                Some((access, region)) => {
                    let request = access.encode(region);
                    self.put_progress =
                        (matches!(next, Operation::Put { .. }) && access.len > 0).then_some(0);
                    self.bytes_in_flight += access.len;
                    self.in_flight.extend(queue.pop());
                    return Some(request);
                }
                None if self.in_flight.is_empty() => {
                    effects.finish(queue.pop()?, Ok(Output::Nothing))
                }
                None => break,
            }
        }
        None
    }

    pub(super) fn handle_get_data(&mut self, bytes: &[u8]) -> Result<(), Violation> {
        match self.in_flight.front().map(|posted| &posted.operation) {
            Some(Operation::Get { len, .. }) if self.got.len() + bytes.len() <= *len => {
                self.got.reserve_exact(len - self.got.len());
                self.got.extend_from_slice(bytes);
                Ok(())
            }
            _ => Err(Violation::Unexpected("bytes of a get")),
        }
    }

    pub(super) fn handle_answer(
        &mut self,
        answer: Result<Answer, Denial>,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        const UNEXPECTED: Violation = Violation::Unexpected("a result");
        let is_whole = self.in_flight.len() > 1 || self.put_progress.is_none();
        let oldest = self.in_flight.front().filter(|_| is_whole).ok_or(UNEXPECTED)?;
        let got = std::mem::take(&mut self.got);
        let result = match (answer, &oldest.operation) {
            (Err(denial), _) => Err(TransferError::Denied(denial)),
            (Ok(_), Operation::Get { len, .. }) if got.len() < *len => return Err(UNEXPECTED),
            (Ok(_), Operation::Get { .. }) => Ok(Output::Bytes(got.into())),
            (Ok(answer), Operation::Atomic { .. }) => Ok(Output::Word(answer.value)),
            (Ok(answer), Operation::Describe { .. }) => Ok(Output::Region(answer.description())),
            (Ok(_), _) => Ok(Output::Nothing),
        };
        self.bytes_in_flight -= oldest.operation.size();
        if let Some(posted) = self.in_flight.pop_front() {
            effects.finish(posted, result);
        }
        Ok(())
    }
}
