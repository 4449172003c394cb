"""What every call to a server passes first: the check of its token, and the count of open calls."""

import functools
import hmac
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import grpc

from partitioner.core.errors import PartitionerError
from partitioner.wire.security import credential_header
from partitioner.wire.transport import SERVICE

# Why a call was refused before its message reached a handler.
Rejection = Literal["token", "oversized", "damaged", "stopping"]

_REJECTIONS: dict[Any, Rejection] = {
    grpc.StatusCode.UNAUTHENTICATED: "token",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "oversized",
    grpc.StatusCode.INVALID_ARGUMENT: "damaged",
    grpc.StatusCode.UNAVAILABLE: "stopping",
}


class Gate(grpc.ServerInterceptor):  # type: ignore[misc]
    """Refuses a call without the token, before its message is read.

    `rejected` is told of each `Rejection`, with the caller's address. `public` has a handler for
    each method, by its full name, that answers those without the token.
    """

    def __init__(
        self,
        token: str | None,
        rejected: Callable[[Rejection, str], None],
        public: dict[str, Any],
    ) -> None:
        self._expected = credential_header(token)
        self._rejected = rejected
        self._public = public
        self._open_calls = 0
        self._changed = threading.Condition()
        self.closed = threading.Event()

    def close(self, grace_s: float) -> bool:
        """Take no new call of the service. Returns whether the open ones ended within `grace_s`."""
        with self._changed:
            self.closed.set()
            return self._changed.wait_for(lambda: not self._open_calls, grace_s)

    def intercept_service(self, continuation: Any, call: Any) -> Any:
        if not self._has_token(dict(call.invocation_metadata)):
            refusal = grpc.stream_unary_rpc_method_handler(self._refuse_token)
            return self._public.get(call.method, refusal)
        handler = continuation(call)
        if handler is None or not call.method.startswith(f"/{SERVICE}/"):
            return handler
        if handler.response_streaming:
            streamed = functools.partial(self._streamed, handler.stream_stream)
            return grpc.stream_stream_rpc_method_handler(streamed)
        whole = functools.partial(self._whole, handler.unary_unary)
        return grpc.unary_unary_rpc_method_handler(whole)

    def _has_token(self, metadata: dict[str, Any]) -> bool:
        return all(
            hmac.compare_digest(str(metadata.get(name, "")).encode(), expected.encode())
            for name, expected in self._expected
        )

    def _refuse_token(self, _: Any, context: Any) -> None:
        with self._reporting(context):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "The token is missing or wrong.")

    def _whole(self, handle: Any, request: bytes, context: Any) -> Any:
        with self._reporting(context):
            self._admit(context)
            return handle(request, context)

    def _streamed(self, handle: Any, pieces: Iterator[bytes], context: Any) -> Iterator[bytes]:
        with self._reporting(context):
            self._admit(context)
            yield from handle(pieces, context)

    def _admit(self, context: Any) -> None:
        """A call is open until the last of its reply has been sent."""
        with self._changed:
            if self.closed.is_set():
                context.abort(grpc.StatusCode.UNAVAILABLE, "it is stopping")
            self._open_calls += 1
        if not context.add_callback(self._ended):
            self._ended()

    def _ended(self) -> None:
        with self._changed:
            self._open_calls -= 1
            self._changed.notify_all()

    @contextmanager
    def _reporting(self, context: Any) -> Iterator[None]:
        try:
            yield
        except PartitionerError:
            # Handlers turn their own errors into codes, so this one is from reading the message.
            self._rejected("damaged", context.peer())
            raise
        except Exception:
            if rejection := _REJECTIONS.get(context.code()):
                self._rejected(rejection, context.peer())
            raise
