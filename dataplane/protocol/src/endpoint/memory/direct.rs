//! The lane for remote memory on verbs: each access is one-sided, and the peer's CPU takes no part.
//!
//! The peer is asked once for a region's key, which is then cached. If its device refuses a stale
//! key, the lane is reconnected and the key is requested again. So an access either reaches the
//! current region or fails with the exact reason, and later accesses continue.
//!
//! A region is asked for by name, because a remote key is valid for only one device and one grant,
//! and so cannot be handed out in advance. A peer gets no queue pair for one-sided access until it
//! has proved the cluster key.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;

use super::{
    Denial, DeviceCall, DeviceEvent, LaneAddress, MAX_BYTES_IN_FLIGHT, MAX_WORK, RemoteKey, Work,
    WorkFailure,
    job::{Job, UserJob},
    wire::{Access, AccessKind, Answer},
};
use crate::endpoint::{
    OperationId, Output, TransferError,
    effects::Effects,
    frame::{Header, Violation},
    operation::Posted,
    queue::PendingQueue,
};

/// The most regions whose keys are cached. Beyond that, the cache is cleared.
const MAX_KNOWN: usize = 1024;
/// The most retries of a refused access. Each uses a fresh key, which a change of the grant can
/// make stale again.
const MAX_REFUSALS: u8 = 8;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Wiring {
    #[default]
    Closed,
    /// Waiting for the device.
    Busy,
    /// Waiting for the peer's address.
    Offered,
    Ready,
}

/// What the first waiting job can do now.
enum Step {
    Wait,
    Post(RemoteKey, Work),
    /// Finish it with this result, once the earlier jobs have finished.
    Finish(Result<Output, TransferError>),
}

#[derive(Default)]
pub(super) struct DirectLane {
    wiring: Wiring,
    in_flight: VecDeque<Job>,
    /// Jobs that go before the connection's queue: one that was taken from it, a fetch, and work to
    /// retry.
    waiting: VecDeque<Job>,
    known: HashMap<Box<str>, Answer>,
    /// The job whose region the peer has been asked to describe.
    describing_for: Option<OperationId>,
    /// The result of a fetch, until the connection collects it. An inner `None` is a failure.
    pub(super) fetched: Option<Option<Bytes>>,
}

impl DirectLane {
    pub(super) fn oldest(&self) -> Option<OperationId> {
        self.in_flight.iter().chain(&self.waiting).find_map(Job::user).map(|job| job.posted.id)
    }

    pub(super) fn has_work_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub(super) fn into_operations(self) -> impl Iterator<Item = Posted> {
        self.in_flight.into_iter().chain(self.waiting).filter_map(|job| match job {
            Job::User(job) => Some(job.posted),
            Job::Fetch { .. } => None,
        })
    }

    pub(super) fn fetch(&mut self, key: RemoteKey, len: usize) {
        self.waiting.push_back(Job::Fetch { key, len });
    }

    /// Posts every job that can start.
    pub(super) fn advance(
        &mut self,
        queue: &mut PendingQueue,
        oldest_elsewhere: Option<OperationId>,
        effects: &mut Effects,
    ) {
        while self.has_room() {
            if self.waiting.is_empty() && queue.next(oldest_elsewhere).is_some() {
                self.waiting
                    .extend(queue.pop().map(|posted| Job::User(UserJob::new(posted).into())));
            }
            let Some(job) = self.waiting.pop_front() else { return };
            match self.step(&job, effects) {
                Step::Post(key, work) if self.wire_up(effects) => {
                    effects.call(DeviceCall::Post(key, work));
                    self.in_flight.push_back(job);
                }
                Step::Finish(result) if self.in_flight.is_empty() => {
                    self.finish(job, result, effects)
                }
                _ => return self.waiting.push_front(job),
            }
        }
    }

    pub(super) fn handle_answer(
        &mut self,
        answer: Result<Answer, Denial>,
    ) -> Result<(), Violation> {
        let id = self.describing_for.take().ok_or(Violation::Unexpected("a result"))?;
        for job in &mut self.waiting {
            if let Job::User(job) = job
                && job.posted.id == id
                && let Some((_, region)) = Access::of(&job.posted.operation)
            {
                if self.known.len() >= MAX_KNOWN {
                    self.known.clear();
                }
                self.known.remove(region);
                self.known.extend(answer.iter().map(|answer| (region.into(), *answer)));
                job.answer = Some(answer);
                break;
            }
        }
        Ok(())
    }

    pub(super) fn handle_device(&mut self, event: DeviceEvent, effects: &mut Effects) {
        match event {
            DeviceEvent::LaneOpened(Ok(address)) => {
                self.wiring = Wiring::Offered;
                effects.send(Header::OpenLane(address));
            }
            DeviceEvent::LaneConnected(Ok(())) => self.wiring = Wiring::Ready,
            DeviceEvent::LaneOpened(Err(why)) | DeviceEvent::LaneConnected(Err(why)) => {
                self.fail_wiring(why, effects)
            }
            DeviceEvent::Finished(result) => self.handle_finished(result, effects),
            _ => {}
        }
    }

    pub(super) fn handle_peer_address(
        &mut self,
        address: Option<LaneAddress>,
        effects: &mut Effects,
    ) -> Result<(), Violation> {
        match address {
            _ if self.wiring != Wiring::Offered => {
                return Err(Violation::Unexpected("a lane's address"));
            }
            Some(address) => {
                self.wiring = Wiring::Busy;
                effects.call(DeviceCall::ConnectLane(address));
            }
            None => self.fail_wiring("the peer could not make a queue pair for it".into(), effects),
        }
        Ok(())
    }

    fn handle_finished(&mut self, result: Result<Bytes, WorkFailure>, effects: &mut Effects) {
        let Some(mut job) = self.in_flight.pop_front() else { return };
        let result = match (result, &mut job) {
            (Ok(bytes), Job::User(job)) => job.handle_fetched(bytes),
            (Ok(bytes), Job::Fetch { .. }) => Some(Ok(Output::Bytes(bytes))),
            (Err(WorkFailure::NotPosted(why)), _) => Some(Err(TransferError::NotStarted(why))),
            (Err(WorkFailure::Refused), job) => self.recover(job, effects),
        };
        match result {
            Some(result) => self.finish(job, result, effects),
            None => self.waiting.push_front(job),
        }
    }

    /// Whether more work may be posted. Nothing is posted behind an emulated atomic, because it
    /// could overtake a retry.
    fn has_room(&self) -> bool {
        self.in_flight.len() < MAX_WORK
            && self.in_flight.iter().map(Job::size).sum::<usize>() < MAX_BYTES_IN_FLIGHT
            && !self.in_flight.back().and_then(Job::user).is_some_and(UserJob::is_emulated)
    }

    fn step(&mut self, job: &Job, effects: &mut Effects) -> Step {
        let job = match job {
            Job::Fetch { key, len } => return Step::Post(*key, Work::Read(*len)),
            Job::User(job) => job,
        };
        let Some((access, region)) = Access::of(&job.posted.operation) else {
            return Step::Finish(Ok(Output::Nothing));
        };
        let allows = |answer: Answer| answer.description().check(access).map(|()| answer);
        // Only the device can detect a stale cached key, so an access of no bytes always asks the
        // peer.
        let known = || allows(*self.known.get(region).filter(|_| access.len > 0)?).ok().map(Ok);
        match job.answer.clone().map(|answer| answer.and_then(allows)).or_else(known) {
            Some(Ok(answer)) => match job.work(answer.key) {
                Some((key, work)) => Step::Post(key, work),
                None => Step::Finish(Ok(match access.kind {
                    AccessKind::Describe => Output::Region(answer.description()),
                    AccessKind::Get => Output::Bytes(Bytes::new()),
                    _ => Output::Nothing,
                })),
            },
            Some(Err(denial)) => Step::Finish(Err(TransferError::Denied(denial))),
            None => {
                if self.describing_for.is_none() {
                    self.describing_for = Some(job.posted.id);
                    effects.send(Access::DESCRIBE.encode(region));
                }
                Step::Wait
            }
        }
    }

    /// Starts to connect the lane if it is closed, and returns whether it is ready.
    fn wire_up(&mut self, effects: &mut Effects) -> bool {
        if self.wiring == Wiring::Closed {
            self.wiring = Wiring::Busy;
            effects.call(DeviceCall::OpenLane);
        }
        self.wiring == Wiring::Ready
    }

    /// Fails the job that needed the lane. The next job tries to connect it again.
    fn fail_wiring(&mut self, why: String, effects: &mut Effects) {
        self.close(effects);
        if let Some(job) = self.waiting.pop_front() {
            self.finish(job, Err(TransferError::NotStarted(why)), effects);
        }
    }

    /// Requeues the work behind a refused job. Returns that job's result if it is out of retries.
    fn recover(
        &mut self,
        refused: &mut Job,
        effects: &mut Effects,
    ) -> Option<Result<Output, TransferError>> {
        self.close(effects);
        self.known.clear();
        self.in_flight.append(&mut self.waiting);
        std::mem::swap(&mut self.in_flight, &mut self.waiting);
        match refused {
            Job::User(job) if job.refusals < MAX_REFUSALS => {
                (job.answer, job.refusals) = (None, job.refusals + 1);
                None
            }
            _ => Some(Err(TransferError::Denied(Denial::Other(
                "its device refused the key that it gave".into(),
            )))),
        }
    }

    fn close(&mut self, effects: &mut Effects) {
        self.wiring = Wiring::Closed;
        effects.calls.retain(|call| !matches!(call, DeviceCall::Post(..)));
        effects.call(DeviceCall::CloseLane);
    }

    fn finish(&mut self, job: Job, result: Result<Output, TransferError>, effects: &mut Effects) {
        match (job, result) {
            (Job::User(job), result) => effects.finish(job.posted, result),
            (Job::Fetch { .. }, Ok(Output::Bytes(bytes))) => self.fetched = Some(Some(bytes)),
            (Job::Fetch { .. }, _) => self.fetched = Some(None),
        }
    }
}
