//! Pairs the library's enums with the API's.

use weft::{
    BindingState, Direction, EndCause, OperationKind, Policy, Protocol, RejectCause, State,
    StepKind, Transport,
    messaging::{PathState, PeerState},
};
use weft_proto::v1;

/// A library enum with a matching proto enum.
pub(crate) trait ProtoEnum: Copy + PartialEq + 'static {
    type Api: Copy + Default + Into<i32> + 'static;
    const PAIRS: &'static [(Self, Self::Api)];

    /// `UNSPECIFIED` for a value that the API does not name.
    fn api(self) -> Self::Api {
        Self::PAIRS.iter().find(|(own, _)| *own == self).map(|(_, api)| *api).unwrap_or_default()
    }

    fn number(self) -> i32 {
        self.api().into()
    }

    fn from_number(number: i32) -> Option<Self> {
        Self::PAIRS.iter().find(|(_, api)| (*api).into() == number).map(|(own, _)| *own)
    }

    /// The API's name without its prefix, such as `PEER_LOST`.
    fn name(self) -> &'static str;

    /// The lower-case name, for a metric or a span, such as `peer_lost`.
    fn label(self) -> String {
        self.name().to_lowercase()
    }
}

macro_rules! proto_enums {
    ($($own:ident = $api:ident $prefix:literal: $($variant:ident)+;)+) => {$(
        impl ProtoEnum for $own {
            type Api = v1::$api;
            const PAIRS: &'static [(Self, Self::Api)] = &[$((Self::$variant, v1::$api::$variant)),+];

            fn name(self) -> &'static str {
                self.api().as_str_name().trim_start_matches($prefix)
            }
        }
    )+};
}

proto_enums! {
    Transport = Transport "TRANSPORT_": Verbs Sockets;
    Protocol = Protocol "PROTOCOL_": Weft Raw;
    Policy = Policy "POLICY_": Accept Manual Reject;
    BindingState = BindingState "BINDING_STATE_": Bound Skipped Lost;
    State = ConnectionState "CONNECTION_STATE_": Connecting Established Closing Closed Failed;
    PeerState = PeerState "PEER_STATE_": Idle Connecting Connected Lost;
    PathState = PeerPathState "PEER_PATH_STATE_": Untested Working Silent;
    Direction = Direction "DIRECTION_": Outgoing Incoming;
    StepKind = SetupStepKind "SETUP_STEP_KIND_":
        ResolveAddress SaWait SaRoundTrip ResolveRoute TcpConnect Request Decision WireUp Authenticate;
    OperationKind = OperationKind "OPERATION_KIND_": Send SendActive Put Get Atomic Describe Fence Flush Check;
    RejectCause = RejectCause "REJECT_CAUSE_":
        Operator Policy NotAllowed BacklogFull Expired ListenerClosed Incompatible NoResources KeyRequired;
    EndCause = EndCause "END_CAUSE_":
        Closed PeerClosed Aborted Rejected Refused NobodyListening Unreachable TimedOut NoDevice PeerLost
        DeviceRemoved ProtocolError LocalError WrongKey OutOfDescriptors;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_of_the_api_has_a_counterpart() {
        fn check<T: ProtoEnum<Api: TryFrom<i32>>>() {
            check_but::<T>(0);
        }
        fn check_but<T: ProtoEnum<Api: TryFrom<i32>>>(exception: i32) {
            for number in (1..64).filter(|&number| number != exception) {
                let in_api = T::Api::try_from(number).is_ok();
                assert_eq!(
                    T::from_number(number).is_some(),
                    in_api,
                    "{} {number}",
                    std::any::type_name::<T>()
                );
            }
        }
        check::<Transport>();
        check::<Protocol>();
        check::<Policy>();
        check::<BindingState>();
        check::<State>();
        check::<PeerState>();
        check::<PathState>();
        check::<Direction>();
        check::<StepKind>();
        check::<OperationKind>();
        check::<RejectCause>();
        // Only the history knows of a crash.
        check_but::<EndCause>(v1::EndCause::Crashed.into());
        assert_eq!(
            (EndCause::PeerLost.name(), EndCause::PeerLost.label().as_str()),
            ("PEER_LOST", "peer_lost")
        );
    }
}
