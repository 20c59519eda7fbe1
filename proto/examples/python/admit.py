#!/usr/bin/env python3
"""Admits peers to a manual listener by a scheduler's rule: they must be ranks of a running job.

A client names its job in its private data, and its rank in its client id. Neither is
authenticated, so give the nodes a cluster key if strangers can reach the listener.
"""

import argparse
import sys
from collections.abc import Mapping

import grpc
import weft
from weft.v1 import listener_pb2 as api
from weft.v1.listener_pb2_grpc import ListenerServiceStub

CALL_TIMEOUT_SECONDS = 30


def objection(request: api.ConnectionRequest, jobs: Mapping[bytes, int]) -> str | None:
    """Why the client may not connect, in at most 128 bytes. It will be told."""
    # A raw client on verbs has its private data padded.
    ranks = jobs.get(request.private_data.rstrip(b"\0"))
    if ranks is None:
        return "that job is not running here"
    if request.client_id >= ranks:
        return f"the job has {ranks} ranks, so there is no rank {request.client_id}"
    return None


def decide(daemon: ListenerServiceStub, request: api.ConnectionRequest, reason: str | None) -> str:
    """Accepts the request, or rejects it for the reason, and says what came of that."""
    try:
        if reason is None:
            accept = api.AcceptConnectionRequestRequest(id=request.id)
            daemon.AcceptConnectionRequest(accept, timeout=CALL_TIMEOUT_SECONDS)
            return "accepted"
        reject = api.RejectConnectionRequestRequest(id=request.id, reason=reason)
        daemon.RejectConnectionRequest(reject, timeout=CALL_TIMEOUT_SECONDS)
        return f"rejected: {reason}"
    except grpc.RpcError as error:
        # The client has left, someone else has decided, or the node is full. None ends the watch.
        if error.code() in (
            grpc.StatusCode.FAILED_PRECONDITION,
            grpc.StatusCode.NOT_FOUND,
            grpc.StatusCode.RESOURCE_EXHAUSTED,
        ):
            return f"not decided: {error.details()!r}"
        raise


def serve(daemon: ListenerServiceStub, listener: str, jobs: Mapping[bytes, int]) -> None:
    """Decides the requests that wait, and each that comes."""
    watch = api.WatchConnectionRequestsRequest(listener=listener)
    while True:
        try:
            for change in daemon.WatchConnectionRequests(watch):
                if change.HasField("pending"):
                    request = change.pending
                    outcome = decide(daemon, request, objection(request, jobs))
                    print(f"{request.id} from {request.client_address} {outcome}", flush=True)
        except grpc.RpcError as error:
            # A watch that fell behind has lost nothing: the next begins with all that still wait.
            if error.code() != grpc.StatusCode.ABORTED:
                raise


def job(text: str) -> tuple[bytes, int]:
    """Reads NAME=RANKS."""
    name, ranks = text.rsplit("=", 1)
    return name.encode(), int(ranks)


def main() -> None:
    """Runs until it is interrupted, or the listener or its daemon goes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", help="weftd's address [default: where weftctl looks]")
    parser.add_argument("listener", help="a listener whose policy is manual")
    parser.add_argument("jobs", nargs="+", type=job, metavar="JOB=RANKS", help="a running job")
    arguments = parser.parse_args()

    try:
        with weft.connect(arguments.server) as daemon:
            serve(daemon.listeners, arguments.listener, dict(arguments.jobs))
    except grpc.RpcError as error:
        sys.exit(f"error: {error.details()}")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
