"""The gRPC clients of one daemon."""

import grpc

from .v1.bench_pb2_grpc import BenchServiceStub
from .v1.connection_pb2_grpc import ConnectionServiceStub
from .v1.diagnose_pb2_grpc import DiagnosisServiceStub
from .v1.incident_pb2_grpc import IncidentServiceStub
from .v1.job_pb2_grpc import JobServiceStub
from .v1.listener_pb2_grpc import ListenerServiceStub
from .v1.messaging_pb2_grpc import MessagingServiceStub
from .v1.node_pb2_grpc import NodeServiceStub
from .v1.probe_pb2_grpc import ProbeServiceStub
from .v1.sa_pb2_grpc import SaServiceStub
from .v1.settings_pb2_grpc import SettingsServiceStub
from .v1.transfer_pb2_grpc import TransferServiceStub


class Daemon:
    """A channel to one daemon, with a stub for each service. Only weft-fleet has `incidents`."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.channel = channel
        self.benchmarks = BenchServiceStub(channel)
        self.connections = ConnectionServiceStub(channel)
        self.diagnosis = DiagnosisServiceStub(channel)
        self.incidents = IncidentServiceStub(channel)
        self.jobs = JobServiceStub(channel)
        self.listeners = ListenerServiceStub(channel)
        self.messaging = MessagingServiceStub(channel)
        self.node = NodeServiceStub(channel)
        self.probes = ProbeServiceStub(channel)
        self.sa = SaServiceStub(channel)
        self.settings = SettingsServiceStub(channel)
        self.transfers = TransferServiceStub(channel)

    def close(self) -> None:
        """Closes the channel, which cancels the calls in progress."""
        self.channel.close()

    def __enter__(self) -> "Daemon":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
