"""The optimizer of a client's own stages, which follows the one that the user gave."""

from collections.abc import Callable
from typing import Any

import torch

from partitioner.core.errors import PartitionerError
from partitioner.execution import (
    apply_settings,
    encode,
    group_settings,
    in_parts,
    make_optimizer,
    probe,
    set_rate,
    settings_by_parameter,
)
from partitioner.introspection import internals
from partitioner.runtime import optimizer_state
from partitioner.runtime.client.interrupts import HeldInterrupts
from partitioner.runtime.client.tail import RemoteTail
from partitioner.runtime.division import Division, Named, update
from partitioner.runtime.optimizer_watch import FetchOnUse, OptimizerWatch
from partitioner.runtime.protocol import Fetch, Load, Updates
from partitioner.runtime.traced import TracedWorkload


class HeadOptimizer:
    """An instance of the user's is never stepped. Its settings and state reach both sides."""

    def __init__(self, traced: TracedWorkload, division: Division) -> None:
        self._traced = traced
        self._model = traced.work.model
        self._given = traced.work.optimizer
        here = division.state(self._model, division.head, division.last)
        self._own = make_optimizer(self._given, here)
        self._counters: set[str] = set()
        if division.remote.nodes and (
            whole := make_optimizer(self._given, self._model.parameters())
        ):
            self._counters = probe(whole)
        self._elsewhere = set(self._model.parameters()).difference(here)
        self.updates = traced.updates()
        # The groups' settings as the server has them. It learns an instance's in the first step.
        self._groups: list[dict[str, Any]] = []
        self._groups_of_this_step = self._groups
        self._watch = None
        self._on_use: FetchOnUse | None = None
        self._state_is_sent = True
        self._has_stepped = False
        self._is_fetched = True
        if isinstance(self._given, torch.optim.Optimizer):
            self._watch = OptimizerWatch(self._given)
            state = optimizer_state.read_with_counters(self._given, self._counters)
            self._state_is_sent = not any(state.values())

    def fetch_on_use(self, fetch: Callable[[], None]) -> FetchOnUse | None:
        """Have any use of the state of the user's instance call `fetch`, until that is removed."""
        if self._watch:
            self._on_use = FetchOnUse(self._given, fetch)
            self._on_use.renew()
            self._watch.settle()
        return self._on_use

    def follow(self, tail: RemoteTail, lr: float | None) -> None:
        """Before a step: give both sides any state that the user's instance was loaded with."""
        groups = self._read_groups() or self.updates.values()
        if lr and len({settings.get("lr") for settings in groups}) > 1:
            raise PartitionerError(
                "The optimizer's groups have different rates, which lr= would make equal. Pass "
                "an optimizer instance to connect, and change its groups, as a scheduler does."
            )
        if self._watch is None:
            return
        self._watch.check()
        if self._state_is_sent and not self._watch.has_new_state():
            return
        optimizer_state.refuse_shared_state(self._given)
        self._state_is_sent = False
        # The instance's counters are behind those of the copies, unless they were just loaded.
        counters = self._counters if self._watch.has_new_groups() or not self._has_stepped else ()
        state = optimizer_state.flatten(self._given, self._model, self._elsewhere, counters)
        for number, part in enumerate(in_parts(state, tail.opened.max_message_bytes // 2)):
            tail.send("Load", encode(Load(tail.key, first=number == 0), part))
        if self._own:
            optimizer_state.clear_state(self._own)
            loaded = optimizer_state.read_with_counters(self._given, counters)
            optimizer_state.put_state(self._own, loaded)
        if self._on_use:
            self._on_use.renew()
        self._watch.settle()
        self._state_is_sent = True

    def begin_step(self, lr: float | None) -> Updates:
        """Take on the step's settings. Returns them for the server, if any have changed."""
        if self._own:
            self._own.zero_grad()
        self._has_stepped = True
        self._is_fetched = False
        if lr is not None:
            for optimizer in (self._own, self._given):
                if isinstance(optimizer, torch.optim.Optimizer):
                    set_rate(optimizer, lr)
            self._groups = [group | {"lr": lr} for group in self._groups]
        self._groups_of_this_step = self._read_groups()
        changed: Updates = {}
        if self._groups_of_this_step != self._groups:
            with internals.subclasses_ignored():  # This needs no fresh weights.
                self.updates = self._traced.updates()
                wanted = settings_by_parameter(self._given)
            if self._own:
                apply_settings(self._own, {p: self._without_counters(s) for p, s in wanted.items()})
            changed = {key: self._without_counters(s) for key, s in self.updates.items()}
        return changed

    def end_step(self) -> None:
        """Update the weights."""
        update(self._own)
        self._groups = self._groups_of_this_step

    def fetch(self, tail: RemoteTail) -> None:
        """Copy the state of both sides into the user's instance, unless its own is the newer."""
        if self._watch is None or self._is_fetched:
            return
        if self._watch.has_new_state() or not self._state_is_sent:
            return
        # A tensor that is made in inference mode can never be stepped.
        with HeldInterrupts() as interrupts, torch.inference_mode(False):
            state: Named = {}
            for _, tensors in tail.parts(Fetch(tail.key, optimizer=True), interrupts.waiting):
                state |= optimizer_state.without_settings(tensors, self._counters)
            optimizer_state.put_state(self._given, optimizer_state.unflatten(state, self._model))
            if self._own:
                own = optimizer_state.read_with_counters(self._own, self._counters)
                optimizer_state.put_state(self._given, own)
            self._watch.settle()
            self._is_fetched = True

    def _read_groups(self) -> list[dict[str, Any]]:
        groups = getattr(self._given, "param_groups", ())
        return [self._without_counters(group_settings(group)) for group in groups]

    def _without_counters(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if name not in self._counters}
