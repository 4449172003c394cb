"""A client on a device that is 20 times slower than this machine, in real time.

Before its computing thread sends, waits or returns, it sleeps for 19 times the processor time that
it has just used. gRPC's threads are not slowed, and nor is connecting.
"""

import functools
import threading
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

from partitioner.runtime import Client
from partitioner.runtime.client.deliveries import Piped
from partitioner.runtime.client.streams import Stream
from partitioner.wire import Connection, Pipe

SLOWNESS = 20
_WORK = [(Client, "infer"), (Client, "step")]
_SIGNS = [(Pipe, "send"), (Pipe, "pause"), (Connection, "call"), (Piped, "has_reply")]


class _Debt:
    """`paid_s` is the thread's time that has been slept for, or None between calls."""

    paid_s = None

    def pay(self):
        if self.paid_s is not None and threading.current_thread() is threading.main_thread():
            time.sleep((SLOWNESS - 1) * (time.thread_time() - self.paid_s))
            self.paid_s = time.thread_time()

    @contextmanager
    def counted(self):
        self.paid_s = time.thread_time()
        try:
            yield
            self.pay()
        finally:
            self.paid_s = None


@contextmanager
def slowed():
    debt = _Debt()

    def work(method, *args, **kwargs):
        with debt.counted():
            return method(*args, **kwargs)

    def sign(method, *args, **kwargs):
        debt.pay()
        return method(*args, **kwargs)

    def stream(method, *args):
        with debt.counted():
            yield from method(*args)

    with ExitStack() as stack:
        for wrapper, methods in ((work, _WORK), (sign, _SIGNS), (stream, [(Stream, "__iter__")])):
            for owner, name in methods:
                wrapped = _bound(wrapper, getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, wrapped))
        yield


def _bound(wrapper, method):
    return functools.wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs))
