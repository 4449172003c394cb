"""Keeping numpy's matrix products on the calling thread.

After a product, the threads of its BLAS spin for a while, and fight torch's threads for the cores.
A model that ran right after a transform took twice as long.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

# The number of threads is one for the whole process, so only one block may set it at a time.
_LOCK = threading.RLock()


@functools.cache
def _libraries() -> Any:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def on_one_thread() -> Iterator[None]:
    """A block, or a function, in which numpy starts no threads."""
    with _LOCK, _libraries().limit(limits=1):
        yield
