"""The kinds of refusal. A log or a metric names the kind, since the text may quote a client."""

from partitioner.core.errors import PartitionerError
from partitioner.wire import Forgotten

MEANINGS = {
    "token": "the token is missing or wrong",
    "oversized": "the message is larger than --max-message",
    "damaged": "the message is damaged",
    "stopping": "the server is stopping",
    "mismatch": "its model, weights or training differ from the server's",
    "full": "the server has --max-clients already",
    "saved_tails": "its tail would not fit within --max-saved",
    "unsaved": "its tail could not be saved",
    "unknown_client": "the client has no place here",
    "failed": "the request is not valid, or the model failed on it",
}


class Refusal(PartitionerError):
    """An error whose `kind` is a key of `MEANINGS`."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def kind_of(error: Exception) -> str:
    """The key of `MEANINGS` for an error that a call ended in."""
    if isinstance(error, Refusal):
        return error.kind
    return "unknown_client" if isinstance(error, Forgotten) else "failed"
