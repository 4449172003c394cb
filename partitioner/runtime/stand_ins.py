"""What a client's model holds where the server has the real thing, so that nothing is read stale.

A tensor of the tail's state is replaced by a `TensorOnServer`. A weight must stay the same object,
since optimizers and users hold it. So its class is changed for as long as the client is connected,
as torch does with lazy parameters: to one that shows writes, or one that fetches when it is used.
"""

import copy
import gc
import sys
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from partitioner.core.errors import PartitionerError
from partitioner.introspection import internals
from partitioner.introspection.modules import operation_name
from partitioner.introspection.places import rebuild

# True where a fetch could never be answered: on a server's own thread, in a client's process.
NO_FETCHING = ContextVar("NO_FETCHING", default=False)
# What can be asked of a weight without its values.
_FACTS = {
    *("shape", "size", "dim", "ndim", "numel", "nelement", "len", "element_size", "nbytes"),
    *("dtype", "device", "layout", "hash", "grad", "set_grad", "grad_fn", "retains_grad"),
    *("requires_grad", "set_requires_grad", "requires_grad_", "data_ptr"),
    *("register_hook", "register_post_accumulate_grad_hook", *internals.PRIVATE_FACTS),
    *(f"{prefix}{name}" for prefix in ("", "set_") for name in internals.GRADIENT_HOOKS),
}


class TensorOnServer(torch.Tensor):
    """Stands for a tensor of the tail's state. Using it in any way fetches the real one."""

    number: int
    fetch: Callable[[], None]
    real_tensor: torch.Tensor | None

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = rebuild((args, kwargs or {}), real)
        if operation_name(function) == "data":
            return args[0].data
        return function(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(real(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return real(self).__reduce_ex__(protocol)


def real(leaf: Any) -> Any:
    """The tensor that a `TensorOnServer` stands for. Anything else is itself."""
    if not isinstance(leaf, TensorOnServer):
        return leaf
    if leaf.real_tensor is None:
        leaf.fetch()
    if leaf.real_tensor is None:
        raise PartitionerError(
            "This tensor was state on the server, which no longer has it. Read it from the model "
            "again or, to keep one, clone it before the next call."
        )
    return leaf.real_tensor


class ValueOnServer:
    """Stands for an object of the tail's state that cannot cross."""

    def __repr__(self) -> str:
        return "<a value on the server>"

    def _refuse(self, *_: Any) -> NoReturn:
        raise PartitionerError("This value is on the server, and is of a kind that cannot cross.")

    __bool__ = __len__ = __iter__ = __getitem__ = __call__ = __float__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()


class _Watched(torch.Tensor):
    """A write through `.data` raises no version count. One through `detach()` does."""

    __torch_function__ = internals.NO_TORCH_FUNCTION

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.detach()  # A stale weight is fetched first, or the fetch would overwrite this.
        internals.set_data(self, value)

    def __deepcopy__(self, memo: Any) -> Any:
        return _as_plain(self, lambda: copy.deepcopy(self, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _as_plain(self, lambda: self.__reduce_ex__(protocol))

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return _as_plain(self, lambda: repr(self))


class _Stale(_Watched):
    """The server has trained it since it was last fetched."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation_name(function)
        if name not in _FACTS and not name.startswith("is_") and not NO_FETCHING.get():
            rebuild((args, kwargs), _fetched)
        with internals.subclasses_ignored():
            return function(*args, **(kwargs or {}))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """TorchScript asks this of a weight before taking it to C++, where no use can be seen."""
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.jit"):
            self.detach()
        return type(self)


class _WatchedParameter(_Watched, nn.Parameter):
    pass


class _StaleParameter(_Stale, nn.Parameter):
    pass


# Each row has one kind of tensor: as it is, watched, and stale. Other classes are left alone.
_ROWS = ((torch.Tensor, _Watched, _Stale), (nn.Parameter, _WatchedParameter, _StaleParameter))
_ROW_OF: dict[type, Any] = {kind: row for row in _ROWS for kind in row}
_set_class = vars(object)["__class__"].__set__
_FETCHERS: Any = WeakIdKeyDictionary()


def watch(tensors: Iterable[torch.Tensor]) -> None:
    """Have every write to these tensors count. They are taken to be up to date."""
    _set_classes(tensors, 1)


def mark_stale(tensors: list[torch.Tensor], fetch: Callable[[], None]) -> None:
    """Have any use of these tensors call the method `fetch` first, while its object exists."""
    fetcher = weakref.WeakMethod(fetch)
    for tensor in tensors:
        _FETCHERS[tensor] = fetcher
    _set_classes(tensors, 2)


def views_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The other tensors that share their memory, such as those of a `state_dict` that was kept.

    Nothing leads from a storage to its tensors, so all objects are searched. That takes tens of
    milliseconds, and is done only if some storage has another user.
    """
    with internals.subclasses_ignored():
        strided = (tensor for tensor in tensors if tensor.layout == torch.strided)
        shared = {internals.storage_id(tensor) for tensor in strided if internals.has_views(tensor)}
        if not shared:
            return []
        known = set(map(id, tensors))
        others = (t for t in gc.get_objects() if type(t) in _ROW_OF and id(t) not in known)
        return [tensor for tensor in others if internals.storage_id(tensor) in shared]


def release(tensors: Iterable[torch.Tensor]) -> None:
    """Give these tensors their own classes back."""
    _set_classes(tensors, 0)


def _set_classes(tensors: Iterable[torch.Tensor], column: int) -> None:
    for tensor in tensors:
        if row := _ROW_OF.get(type(tensor)):
            _set_class(tensor, row[column])


def _fetched(leaf: Any) -> Any:
    if isinstance(leaf, _Stale) and (fetch := _FETCHERS[leaf]()):
        fetch()
    return leaf


def _as_plain(tensor: torch.Tensor, action: Callable[[], Any]) -> Any:
    tensor.detach()  # This fetches a stale one.
    kind = type(tensor)
    release([tensor])
    try:
        return action()
    finally:
        _set_class(tensor, kind)
