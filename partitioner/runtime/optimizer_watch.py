"""Noticing what is done to the user's optimizer while copies of it do the stepping."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from partitioner.core.errors import PartitionerError
from partitioner.execution import own_options, refuse_hooks, states_of, with_wrapped
from partitioner.introspection import internals
from partitioner.runtime.client.changes import RECONNECT
from partitioner.runtime.optimizer_state import read_state


class OptimizerWatch:
    """Compares an optimizer with what it was."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._members = self._read_members()
        self._options = own_options(optimizer)
        self.check()
        self.settle()

    def check(self) -> None:
        """Raise if it has changed in a way that the copies cannot follow."""
        refuse_hooks(self._optimizer)
        if self._read_members() != self._members:
            raise PartitionerError(
                "The optimizer's groups hold other parameters than when the client connected. "
                + RECONNECT
            )
        options = own_options(self._optimizer)
        for name, value in self._options.items():
            if options.get(name) != value:
                raise PartitionerError(
                    f"{name} has changed since the client connected, and only the settings in the "
                    f"optimizer's groups are followed. {RECONNECT}"
                )

    def settle(self) -> None:
        """Take its present state as known."""
        # Holding these keeps their ids from being used again.
        self._held = states_of(self._optimizer), read_state(self._optimizer)
        self._groups = self._optimizer.param_groups[:]
        self._versions = self._read_versions()

    def has_new_state(self) -> bool:
        """Whether state was loaded, cleared or written to since `settle`."""
        return self._read_versions() != self._versions

    def has_new_groups(self) -> bool:
        """Whether `load_state_dict` has replaced the groups since `settle`."""
        return list(map(id, self._optimizer.param_groups)) != list(map(id, self._groups))

    def _read_members(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self._optimizer.param_groups]

    def _read_versions(self) -> list[tuple[int, int]]:
        values = [v for entries in read_state(self._optimizer).values() for v in entries.values()]
        held = (*states_of(self._optimizer), *values)
        return [(id(v), internals.version(v) if isinstance(v, Tensor) else 0) for v in held]


class FetchOnUse:
    """Has any use of an optimizer's `state` or `state_dict()` call `fetch` first."""

    def __init__(self, optimizer: Optimizer, fetch: Callable[[], None]) -> None:
        self._optimizer = optimizer
        self._fetch = fetch
        self._hooks = [
            part.register_state_dict_pre_hook(lambda _: fetch())
            for part in with_wrapped(optimizer)
            if hasattr(part, internals.STATE_DICT_HOOKS)  # A wrapper may have none.
        ]

    def renew(self) -> None:
        """Take over each state that is a plain one, as it is at first and after it is loaded."""
        for state in states_of(self._optimizer):
            if not isinstance(state, _FetchingState):
                self._replace(state, _FetchingState(state, self._fetch))

    def remove(self) -> None:
        """Leave the optimizer as a plain one."""
        for hook in self._hooks:
            hook.remove()
        for state in states_of(self._optimizer):
            if isinstance(state, _FetchingState):
                state.fetch = lambda: None
                self._replace(state, defaultdict(dict, dict.items(state)))

    def _replace(self, old: dict[Any, Any], new: dict[Any, Any]) -> None:
        for attributes in map(vars, with_wrapped(self._optimizer)):
            attributes.update({name: new for name, value in attributes.items() if value is old})


def is_a_clients(optimizer: Optimizer) -> bool:
    """Whether a client in this process has been given the optimizer, and is still connected."""
    return any(isinstance(state, _FetchingState) for state in states_of(optimizer))


def _after_fetch(method: Callable[..., Any]) -> Any:
    def fetch_and_call(state: "_FetchingState", *args: Any, **kwargs: Any) -> Any:
        state.fetch()
        return method(state, *args, **kwargs)

    return fetch_and_call


class _FetchingState(defaultdict[Any, Any]):
    """Partitioner's own code reads it without fetching, as `dict.items(state)` does."""

    def __init__(self, state: dict[Any, Any], fetch: Callable[[], None]) -> None:
        super().__init__(dict, state)
        self.fetch = fetch

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()

    def copy(self) -> Any:
        return defaultdict(dict, self.items())

    __copy__ = copy
    __contains__ = _after_fetch(dict.__contains__)
    __delitem__ = _after_fetch(dict.__delitem__)
    __getitem__ = _after_fetch(dict.__getitem__)
    __iter__ = _after_fetch(dict.__iter__)
    __len__ = _after_fetch(dict.__len__)
    __setitem__ = _after_fetch(dict.__setitem__)
    clear = _after_fetch(dict.clear)
    get = _after_fetch(dict.get)
    items = _after_fetch(dict.items)
    keys = _after_fetch(dict.keys)
    pop = _after_fetch(dict.pop)
    popitem = _after_fetch(dict.popitem)
    setdefault = _after_fetch(dict.setdefault)
    update = _after_fetch(dict.update)
    values = _after_fetch(dict.values)
