"""The standard gRPC health check, `grpc.health.v1`."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from partitioner.core.errors import PartitionerError, first_line
from partitioner.wire import transport

_PROBES_AT_ONCE = 32
_LARGEST_PROBE_BYTES = 1024


class Health:
    """Says SERVING, for the whole server and for its one service, until `stopping`."""

    def __init__(self) -> None:
        # Only a server needs protobuf, whose release must fit the health check's generated code.
        try:
            from grpc_health.v1 import health, health_pb2, health_pb2_grpc
        except Exception as error:
            raise PartitionerError(
                f"The health check cannot be loaded ({first_line(error)}). Run "
                "`pip install grpcio-health-checking protobuf`, which picks releases that fit."
            ) from None
        self._messages = health_pb2
        self._add_to = health_pb2_grpc.add_HealthServicer_to_server
        self._servicer = health.HealthServicer()
        self._servicer.set(transport.SERVICE, health_pb2.HealthCheckResponse.SERVING)

    def add_to(self, server: Any) -> None:
        """Answer on a gRPC server that has not started yet."""
        self._add_to(self._servicer, server)

    def public(self) -> dict[str, Any]:
        """The handler for a probe that has no token, by the name of its method.

        The request is not read, so a stranger can neither hold a thread nor send a large message.
        The answer is the whole server's, whichever service was named.
        """

        def check(_: Any, context: Any) -> Any:
            whole_server = self._messages.HealthCheckRequest()
            return self._servicer.Check(whole_server, context).SerializeToString()

        return {"/grpc.health.v1.Health/Check": grpc.stream_unary_rpc_method_handler(check)}

    def listen(self, address: str) -> tuple[Any, int]:
        """A started server that answers nothing else, without TLS, and its port."""
        server = grpc.server(
            ThreadPoolExecutor(_PROBES_AT_ONCE),
            options=transport.channel_options(_LARGEST_PROBE_BYTES),
            maximum_concurrent_rpcs=_PROBES_AT_ONCE,
        )
        self.add_to(server)
        return server, transport.start(server, address)

    def stopping(self) -> None:
        """Say NOT_SERVING from now on."""
        self._servicer.enter_graceful_shutdown()
