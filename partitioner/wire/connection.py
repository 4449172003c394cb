"""A client's line to a server, with deadlines and clear errors. No torch here."""

import copy
import time
from collections.abc import Iterator
from typing import Any

import grpc

from partitioner.core.errors import PartitionerError
from partitioner.core.files import PathLike
from partitioner.core.link import Link
from partitioner.core.units import format_seconds, parse_seconds
from partitioner.wire import security, transport
from partitioner.wire.framing import Message
from partitioner.wire.paced_link import PacedLink

# How long a call waits for a connection that has worked, and is now broken, to come back.
RECONNECT_S = 3.0
_RETRY_PAUSE_S = 0.05
# Pieces are sized so that this many cross within the timeout, at the rate of the last call.
_PIECES_IN_A_TIMEOUT = 16
_REFUSALS = (
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNAUTHENTICATED,
)


class NoAnswer(PartitionerError):
    """The server may or may not have done what was asked."""


class Forgotten(PartitionerError):
    """The server does not know the client. The message says what became of its tail."""


class Connection:
    """A call fails once nothing of it has moved for `timeout`, however long it takes in all.

    Every call of the protocol is safe to send twice, and is sent again if the connection breaks.
    With `emulate`, all bytes pass through a `PacedLink`, which `paced` holds. One that is
    given must lead to `address`, and may be shared with other connections.
    """

    def __init__(
        self,
        address: str,
        *,
        token: str | None = None,
        tls_ca: PathLike | None = None,
        timeout: str | float = 60.0,
        emulate: Link | str | PacedLink | None = None,
    ) -> None:
        self.address = address
        token = security.find_token(token)
        self._header = security.credential_header(token)
        self._credentials = security.client_credentials(address, token, tls_ca)
        timeout_s = parse_seconds(timeout)
        self.paced = (
            emulate if isinstance(emulate, PacedLink | None) else PacedLink(address, emulate)
        )
        self._anew(timeout_s, owns_link=self.paced is not emulate)

    def another(self, timeout_s: float) -> "Connection":
        """A second connection to the same server, whose calls do not wait behind this one's."""
        return copy.copy(self)._anew(timeout_s, owns_link=False)  # noqa: SLF001

    def _anew(self, timeout_s: float, *, owns_link: bool) -> "Connection":
        self.timeout_s = timeout_s
        self._owns_link = owns_link
        self._has_worked = False
        self._dial()
        return self

    def call(self, name: str, message: Message) -> memoryview:
        """The reply."""
        try:
            return self._call_patiently(name, message)
        except NoAnswer:
            self.redial()
            raise

    def stream(self, name: str, pieces: Iterator[bytes]) -> Any:
        """A gRPC stream that sends these pieces, and yields the server's."""
        method = self._channel.stream_stream(f"/{transport.SERVICE}/{name}")
        return method(pieces, metadata=self._header)

    def redial(self) -> None:
        """Begin a new connection. One can die without a sign, as when a router forgets it."""
        self._channel.close()
        self._dial()

    def close(self) -> None:
        """Hang up. An emulated link ends with the connection that made it."""
        self._channel.close()
        if self.paced and self._owns_link:
            self.paced.close()

    def _dial(self) -> None:
        via = self.paced.address if self.paced else None
        self._channel = transport.dial(self.address, self._credentials, via)
        self._methods: dict[str, transport.Method] = {}
        self.piece_bytes = transport.SMALLEST_PIECE_BYTES

    def _call_patiently(self, name: str, message: Message) -> memoryview:
        give_up_s = None
        while True:
            try:
                return self._call_once(name, message)
            except transport.Stalled:
                raise self.stalled() from None
            except grpc.RpcError as error:
                if give_up_s is None:
                    give_up_s = time.monotonic() + min(self.timeout_s, RECONNECT_S)
                broken = self._has_worked and error.code() == grpc.StatusCode.UNAVAILABLE
                if not broken or time.monotonic() >= give_up_s:
                    raise self.explain(error) from None
                time.sleep(_RETRY_PAUSE_S)

    def _call_once(self, name: str, message: Message) -> memoryview:
        if name not in self._methods:
            self._methods[name] = transport.Method(self._channel, name, self._header)
        start_s = time.perf_counter()
        reply = self._methods[name](message, self.timeout_s, self.piece_bytes)
        bytes_per_s = (transport.size_bytes(message) + len(reply)) / (time.perf_counter() - start_s)
        wanted = bytes_per_s * self.timeout_s / _PIECES_IN_A_TIMEOUT
        self.piece_bytes = transport.fitting_piece_bytes(wanted)
        self._has_worked = True
        return reply

    def stalled(self) -> NoAnswer:
        """The error for a call of which nothing has moved for the timeout."""
        return NoAnswer(
            f"The server at {self.address} did not answer within "
            f"{format_seconds(self.timeout_s)}. If it is just slow, raise the timeout."
        )

    def refusal(self, reason: str, *, forgotten: bool = False) -> PartitionerError:
        """The error for a call that the server has refused."""
        if forgotten:
            return Forgotten(f"The server at {self.address} no longer knows this client. {reason}")
        return PartitionerError(f"The server at {self.address} refused. {reason}")

    def explain(self, error: Any) -> PartitionerError:
        """The error for one of gRPC's."""
        server = f"The server at {self.address}"
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            cause = str(error.details()).rpartition("last error: ")[2]
            return NoAnswer(
                f"{server} cannot be reached ({cause}). Is it running, with the same TLS settings?"
            )
        if error.code() == grpc.StatusCode.NOT_FOUND:
            return self.refusal(error.details(), forgotten=True)
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return PartitionerError(f"{server} is not this version of Partitioner.")
        if error.code() in _REFUSALS:
            return self.refusal(error.details())
        return NoAnswer(f"{server} broke off the call. {error.details()}")
