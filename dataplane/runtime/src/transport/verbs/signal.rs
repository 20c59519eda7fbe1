//! What rdma_cm's events, failed calls and failed completions mean for a connection.

use std::io;

use nix::libc::{EADDRNOTAVAIL, EHOSTUNREACH, ENETDOWN, ENETUNREACH, ENODEV, ETIMEDOUT};
use weft_protocol::{
    endpoint::{MAX_RAW_VERBS_MESSAGE, Signal},
    handshake::inquiry,
};
use weft_rdma::{
    cm::{Event, EventKind},
    verbs::Status,
};

use super::mailbox::Input;
use crate::{End, EndCause};

/// Reject reasons, from the InfiniBand specification, volume 1, section 12.6.7.2.
const TIMEOUT: i32 = 4;
const INVALID_SERVICE_ID: i32 = 8;
const STALE_CONNECTION: i32 = 10;
const INVALID_GID: i32 = 12;
const INVALID_LID: i32 = 13;
/// Also what the kernel sends for an undecided request whose id is destroyed.
const CONSUMER_REJECT: i32 = 28;

pub(super) fn of_event(event: &Event) -> Option<Signal<'_>> {
    let cause = io::Error::from_raw_os_error(event.status.saturating_abs());
    let failed = |kind, what: &str| Signal::Failed(End::new(kind, format_args!("{what}: {cause}")));
    Some(match (&event.kind, event.status) {
        (EventKind::AddressResolved, _) => Signal::AddressResolved,
        (EventKind::RouteResolved, _) => Signal::Reached,
        (EventKind::ConnectResponse, _) => Signal::Answered(&event.peer.private_data),
        (EventKind::Established, _) => Signal::Established,
        (EventKind::Disconnected, _) => Signal::Disconnected,
        (EventKind::Rejected, CONSUMER_REJECT)
            if event.peer.private_data.starts_with(inquiry::answer(false)) =>
        {
            let why = "the peer's weft ignores the RDMA port of that address, or cannot open it";
            Signal::Failed(End::new(EndCause::NoDevice, why))
        }
        (EventKind::Rejected, CONSUMER_REJECT) => Signal::Refused(&event.peer.private_data),
        (EventKind::Rejected, INVALID_SERVICE_ID) => {
            Signal::Failed(EndCause::NobodyListening.into())
        }
        // As when a cached path's LID has passed to another port.
        (EventKind::Rejected, reason @ (INVALID_GID | INVALID_LID)) => Signal::Failed(End::new(
            EndCause::Unreachable,
            format_args!("the port that answered does not know the path (reject reason {reason})"),
        )),
        (EventKind::Rejected, reason) => {
            let meaning = match reason {
                TIMEOUT => ": it had given up waiting",
                STALE_CONNECTION => ": it still had a connection from before a restart; try again",
                _ => "",
            };
            let detail = format_args!("the peer's rdma_cm gave reject reason {reason}{meaning}");
            Signal::Failed(End::new(EndCause::Refused, detail))
        }
        (EventKind::AddressError | EventKind::RouteError, status) if status == -ENODEV => {
            Signal::Failed(no_device())
        }
        (EventKind::AddressError, _) => {
            failed(EndCause::Unreachable, "the address did not resolve")
        }
        (EventKind::RouteError, _) => failed(EndCause::Unreachable, "no route was found"),
        (EventKind::Unreachable, _) => {
            failed(EndCause::Unreachable, "the peer's rdma_cm did not answer")
        }
        (EventKind::ConnectError, _) => failed(EndCause::LocalError, "rdma_cm could not connect"),
        (EventKind::DeviceRemoval, _) => Signal::Failed(EndCause::DeviceRemoved.into()),
        (EventKind::ConnectRequest(_) | EventKind::AddressChange | EventKind::Other, _) => {
            return None;
        }
    })
}

/// The connection's end, if this input shows that its device has gone, its peer has given up or its
/// queue pair has failed.
pub(super) fn end_of_input(input: Input) -> Option<End> {
    match input {
        Input::Failed(end) => Some(end),
        Input::Cm(event) => match of_event(&event)? {
            Signal::Failed(end) => Some(end),
            Signal::Refused(_) => Some(EndCause::PeerLost.into()),
            _ => None,
        },
        Input::Completion(completion) => {
            // A refusal ends one access, and not the connection.
            let status = completion.result().err().filter(|it| !it.is_flush() && !it.is_refusal());
            status.map(of_completion)
        }
        Input::PairFailed(_, end) => Some(end),
    }
}

/// The end for a failed call to resolve an address or a route.
pub(super) fn of_resolving(error: weft_rdma::Error) -> End {
    match error.code() {
        Some(ENODEV | EADDRNOTAVAIL) => no_device(),
        Some(ENETUNREACH | EHOSTUNREACH | ENETDOWN | ETIMEDOUT) => {
            End::new(EndCause::Unreachable, error)
        }
        _ => local(error),
    }
}

pub(super) fn of_completion(status: Status) -> End {
    if status.is_too_long() {
        let detail = format_args!(
            "a message did not fit its receiver's buffer, which on this side has {MAX_RAW_VERBS_MESSAGE} bytes: {status}"
        );
        End::new(EndCause::ProtocolError, detail)
    } else if status.is_peer_silent() || status.is_peer_failure() {
        End::new(EndCause::PeerLost, status)
    } else if status.is_flush() {
        // A failure that the peer causes has its own status or event. Soft-RoCE reports a failed
        // local send only as a flush.
        local(format_args!(
            "its queue pair stopped, as when the interface could not send: {status}"
        ))
    } else {
        End::new(EndCause::LocalError, status)
    }
}

pub(super) fn of_failed_pair(by_peer: bool) -> End {
    match by_peer {
        true => End::new(EndCause::ProtocolError, "the queue pair got an invalid request"),
        false => local("the queue pair failed"),
    }
}

pub(super) fn local(error: impl std::fmt::Display) -> End {
    End::new(EndCause::LocalError, error)
}

fn no_device() -> End {
    End::new(EndCause::NoDevice, "no RDMA device leads to that address")
}

#[cfg(test)]
mod tests {
    use std::{
        iter,
        time::{Duration, Instant},
    };

    use weft_protocol::endpoint::{Command, Endpoint, ReceiveBudget};
    use weft_rdma::cm::Peer;

    use super::*;
    use crate::{Protocol, State, Transport};

    fn event(kind: EventKind, status: i32) -> Event {
        Event { token: 0, kind, status, peer: Peer::default() }
    }

    #[test]
    fn only_an_end_explains_a_failed_call() {
        let cause =
            |kind, status| end_of_input(Input::Cm(event(kind, status))).map(|end| end.cause());
        assert_eq!(cause(EventKind::DeviceRemoval, 0), Some(EndCause::DeviceRemoved));
        assert_eq!(cause(EventKind::Rejected, CONSUMER_REJECT), Some(EndCause::PeerLost));
        assert_eq!(cause(EventKind::Established, 0), None);
        // The peer disconnects because of a fault on this side, too.
        assert_eq!(cause(EventKind::Disconnected, 0), None);
    }

    fn every_event() -> impl Iterator<Item = Event> {
        use EventKind::*;
        [0, INVALID_SERVICE_ID, CONSUMER_REJECT, -ENODEV, -ETIMEDOUT, i32::MIN]
            .into_iter()
            .flat_map(|status| {
                let failures =
                    [AddressError, RouteError, ConnectError, Unreachable, Rejected, DeviceRemoval];
                let others = [
                    AddressResolved,
                    RouteResolved,
                    ConnectResponse,
                    Established,
                    Disconnected,
                    AddressChange,
                    Other,
                ];
                failures.into_iter().chain(others).map(move |kind| event(kind, status))
            })
    }

    /// An endpoint in each state of a connection's life, on each side.
    fn every_state(now: Instant) -> impl Iterator<Item = Endpoint> {
        let budget = || ReceiveBudget::new(0, 0);
        let life: [fn(&mut Endpoint, Instant); 7] = [
            |endpoint, now| endpoint.handle_signal(now, Signal::AddressResolved),
            |endpoint, now| endpoint.handle_signal(now, Signal::Reached),
            |endpoint, now| endpoint.handle_signal(now, Signal::Answered(&[])),
            |endpoint, now| endpoint.handle_signal(now, Signal::Established),
            |endpoint, now| endpoint.close(now),
            |endpoint, now| endpoint.handle_signal(now, Signal::Drained),
            |endpoint, now| endpoint.handle_signal(now, Signal::Disconnected),
        ];
        (0..=life.len()).flat_map(move |age| {
            let timeout = Duration::from_secs(1);
            let mut sides = [
                Endpoint::connect(now, Protocol::Raw, (Transport::Verbs, &[]), timeout, budget()),
                Endpoint::accept(now, Protocol::Raw, Transport::Verbs, now, false, budget()),
                Endpoint::accept(now, Protocol::Weft, Transport::Verbs, now, false, budget()),
            ];
            for side in &mut sides {
                life[..age].iter().for_each(|step| step(side, now));
            }
            sides
        })
    }

    #[test]
    fn each_event_in_each_state_leads_to_exactly_one_end() {
        let now = Instant::now();
        let states: std::collections::BTreeSet<_> =
            every_state(now).map(|endpoint| endpoint.state()).collect();
        assert_eq!(states.len(), 5, "not every state is reached: {states:?}");

        for event in every_event() {
            for mut endpoint in every_state(now) {
                for _repeat in 0..2 {
                    of_event(&event)
                        .into_iter()
                        .for_each(|signal| endpoint.handle_signal(now, signal));
                }
                endpoint.close(now);
                while let Some(deadline) = endpoint.poll_timeout() {
                    endpoint.handle_timeout(deadline);
                }
                assert!(matches!(endpoint.state(), State::Closed | State::Failed));
                let commands = iter::from_fn(|| endpoint.poll_command());
                assert_eq!(commands.filter(|command| *command == Command::Release).count(), 1);
            }
        }
    }

    #[test]
    fn a_client_can_tell_the_failures_apart() {
        let cause = |kind, status| match of_event(&event(kind, status)) {
            Some(Signal::Failed(end)) => Some(end.cause()),
            _ => None,
        };
        assert_eq!(cause(EventKind::Rejected, INVALID_SERVICE_ID), Some(EndCause::NobodyListening));
        assert_eq!(
            cause(EventKind::Rejected, CONSUMER_REJECT),
            None,
            "only weft's header proves a decision"
        );
        assert_eq!(cause(EventKind::Rejected, INVALID_GID), Some(EndCause::Unreachable));
        assert_eq!(cause(EventKind::Rejected, STALE_CONNECTION), Some(EndCause::Refused));
        assert_eq!(cause(EventKind::AddressError, -ENODEV), Some(EndCause::NoDevice));
        assert_eq!(cause(EventKind::AddressError, -ETIMEDOUT), Some(EndCause::Unreachable));
    }
}
