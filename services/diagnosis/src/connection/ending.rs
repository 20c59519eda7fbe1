//! Why a connection ended or fell back from a transport, and what to do about it.

use weft_proto::v1::{
    Connection, ConnectionEnd, Direction, EndCause, Explanation, LinkLayer, Protocol,
    SetupStepKind, Stage,
};

use super::{at_peer, rejection, say, stages::label, transport_name};

pub(super) struct Ending<'a> {
    pub(super) connection: &'a Connection,
    pub(super) cause: EndCause,
    /// The dataplane's account: the cause in a few words, then what the transport reported.
    pub(super) message: &'a str,
    pub(super) peer_silent: bool,
    pub(super) transport: i32,
    pub(super) layer: LinkLayer,
    /// Where set-up stopped. Unspecified once it was established.
    pub(super) step: SetupStepKind,
}

impl<'a> Ending<'a> {
    pub(super) fn of(
        connection: &'a Connection,
        end: &'a ConnectionEnd,
        stages: &[Stage],
        layer: LinkLayer,
    ) -> Self {
        Self {
            connection,
            cause: end.cause(),
            message: &end.message,
            peer_silent: end.peer_silent,
            transport: connection.transport,
            layer,
            step: stages.last().map(Stage::step).unwrap_or_default(),
        }
    }

    pub(super) fn explain(&self) -> Explanation {
        let (peer, transport) = (&self.connection.peer_address, transport_name(self.transport));
        let was_established = self.step == SetupStepKind::Unspecified;
        match self.cause {
            EndCause::Closed | EndCause::Aborted if !was_established => say(
                "Abandoned",
                format!("This node closed it during {}, before it was set up.", label(self.step)),
                "",
            ),
            EndCause::Closed => say("Closed", "This node closed it, after sending everything.", ""),
            EndCause::PeerClosed if !was_established => {
                say("Abandoned", format!("{peer} left during {}.", label(self.step)), "")
            }
            EndCause::PeerClosed => say("Closed by the peer", format!("{peer} closed it."), ""),
            EndCause::Aborted => say(
                "Closed by force",
                self.with_report("This node ended it without waiting for the peer"),
                "",
            ),
            EndCause::Rejected if self.connection.direction() == Direction::Incoming => {
                rejection::explain_own(self.connection)
            }
            EndCause::Rejected => rejection::explain(self.connection),
            EndCause::Refused => say(
                "Refused without a reason",
                self.with_report(&format!("{peer} turned the request away")),
                "If the peer is another program than weft, connect with `--protocol raw`. If it \
                 is weftd, `weftctl events` there shows whether it stopped.",
            ),
            EndCause::NobodyListening => say(
                "Nobody is listening",
                format!("The host answered, and nothing listens on {peer} over {transport}."),
                format!(
                    "Run `weftctl listener list` on the peer, and check the listener's port, its \
                     address, and that it is bound on {transport}."
                ),
            ),
            EndCause::Unreachable => say(
                "Unreachable",
                self.with_report(&format!("{peer} could not be reached over {transport}")),
                self.reach(),
            ),
            EndCause::TimedOut => self.timed_out(),
            EndCause::NoDevice => say(
                "No RDMA device",
                format!("Verbs cannot be used for {peer}: {}.", self.message),
                "Connect to an address on an RDMA port's network, or with `--transport sockets`. \
                 `weftctl doctor` checks this node's devices.",
            ),
            EndCause::PeerLost if !was_established => say(
                "The peer went away",
                self.with_report(&format!("{peer} left during {}", label(self.step))),
                "It may have run out of time, or been killed. `weftctl connection list` and \
                 `weftctl events` on the peer show which happened.",
            ),
            // Silence rules out a killed process, whose host would reset the connection at once.
            EndCause::PeerLost if self.peer_silent => say(
                "The peer fell silent",
                self.with_report(&format!("This node stopped waiting for {peer}")),
                "Run `weftctl doctor` there. If its process may be frozen for this long, raise \
                 `connections.keepalive` here.",
            ),
            EndCause::PeerLost => say(
                "The peer went away",
                self.with_report(&format!("{peer} stopped without closing")),
                format!(
                    "If its weftd runs, {} and `weftctl events` there show that end's side.",
                    at_peer(self.connection)
                ),
            ),
            EndCause::DeviceRemoved => say(
                "The RDMA device was removed",
                self.with_report(&match self.connection.port.as_str() {
                    "" => "This node's device was removed, or failed".to_owned(),
                    port => format!("The device of this node's port {port} was removed, or failed"),
                }),
                "Look in `dmesg` for a driver reload or a fault, and connect again once `weftctl \
                 status` shows the port.",
            ),
            EndCause::ProtocolError => say(
                "Protocol error",
                self.with_report(&format!("This node could not understand what {peer} sent")),
                "Check that both ends use the same `--protocol`, and that `weftctl status` shows \
                 the same or adjacent releases.",
            ),
            EndCause::WrongKey => say(
                "Wrong cluster key",
                self.with_report(&format!("This node and {peer} could not prove a common key")),
                "Give both nodes the same `--cluster-key-file`. While keys are being rolled out, \
                 `connections.allow_keyless` admits peers that have none.",
            ),
            EndCause::LocalError => say(
                "This node failed",
                self.with_report("The fault is on this node, and not at the peer"),
                "Run `weftctl doctor`, which checks locked memory, file limits and the devices.",
            ),
            EndCause::OutOfDescriptors => say(
                "Out of file descriptors",
                self.with_report("This node had no file descriptor to spare"),
                "Close connections that are no longer needed, or raise weftd's limit on open \
                 files: `LimitNOFILE` under systemd, or `ulimit -n`.",
            ),
            EndCause::Crashed => say(
                "Ended by a crash",
                format!(
                    "This node's weftd crashed, was killed or lost its host while the connection \
                     with {peer} was open. The end time shown is weftd's next start, and its \
                     counters are not known."
                ),
                "Look for the cause in weftd's log and in `dmesg`, before the event \
                 `daemon.unclean_stop` in `weftctl events`.",
            ),
            // After a rollback, the history may have causes that this release does not know.
            EndCause::Unspecified => say("Ended", self.message, ""),
        }
    }

    /// A sentence, with what the transport reported, if anything.
    fn with_report(&self, sentence: &str) -> String {
        match self.message.split_once(": ") {
            Some((_, report)) => format!("{sentence}: {report}."),
            None => format!("{sentence}."),
        }
    }

    fn reach(&self) -> &'static str {
        let asked_sa =
            || self.connection.setup_steps.iter().any(|step| step.kind() == SetupStepKind::SaWait);
        match self.step {
            SetupStepKind::ResolveAddress => {
                "Check the address, and that the host is up: it must answer ARP or neighbour \
                 discovery on the RDMA port's network."
            }
            SetupStepKind::SaWait => {
                "The query was still queued or unanswered. `weftctl sa status` shows the queue, \
                 and whether the subnet manager answers."
            }
            SetupStepKind::ResolveRoute if self.layer == LinkLayer::Ethernet => {
                "Check this node's route to the peer, and its GIDs in `weftctl doctor`."
            }
            SetupStepKind::ResolveRoute if asked_sa() => {
                "Check the subnet manager with `weftctl sa status`, and that the peer's port is \
                 active and in the same partition."
            }
            SetupStepKind::ResolveRoute => {
                "Check that both ports are active and in the same partition, and that the subnet \
                 manager answers. `weftctl doctor` checks this node's side."
            }
            SetupStepKind::TcpConnect => {
                "Check the address, that the host is up, and the route and any firewall on the way."
            }
            _ => {
                "The route resolved and the peer's device stayed silent. Run `weftctl doctor` on \
                 both nodes; on RoCE, UDP port 4791 must get through."
            }
        }
    }

    fn timed_out(&self) -> Explanation {
        let connection = self.connection;
        let peer = &connection.peer_address;
        match self.step {
            SetupStepKind::Request => {
                // rdma_cm reports a listener's silence and the network's alike.
                let mut next_step = "`weftctl request list` on the peer shows whether the request \
                    arrived, and waits for a decision."
                    .to_owned();
                if connection.protocol() == Protocol::Weft {
                    next_step += " If the peer is not weft, connect with `--protocol raw`.";
                }
                say("No answer in time", self.with_report(&format!("{peer} was silent")), next_step)
            }
            SetupStepKind::Unspecified => say(
                "The peer stalled",
                self.with_report(&format!("The connection with {peer} timed out")),
                format!(
                    "Check that the peer's program still receives, and that its host is up: {} \
                     there shows its side.",
                    at_peer(connection)
                ),
            ),
            step => say(
                "Set-up did not finish",
                self.with_report(&format!("{peer} fell silent during {}", label(step))),
                match connection.direction() {
                    Direction::Incoming => "Check the client, and the link to it.",
                    _ => "Check the listener's node, and the link to it.",
                },
            ),
        }
    }
}
