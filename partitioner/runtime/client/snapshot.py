"""Noticing any change that a user makes to a model, on either side of the cut."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from partitioner.introspection import internals
from partitioner.introspection.looks import Look, Watch
from partitioner.introspection.modules import TORCHS_OWN, is_scripted, unwrap
from partitioner.introspection.places import LOSS, Place
from partitioner.runtime.client.changes import stamp
from partitioner.tracing import Recording


class Snapshot:
    """All that a recording read, and each module's attributes, hooks and tensors.

    `count_steps` says how often the client has trained, which also changes the server's weights.
    """

    def __init__(self, recording: Recording, count_steps: Callable[[], int]) -> None:
        self._recording = recording
        self._count_steps = count_steps
        self._take()

    def renew(self) -> bool:
        """Take the model as it now is. Returns whether it had changed."""
        if not self._watch.changes() and self._stamps == self._read_stamps():
            return False
        self._take()
        return True

    def _take(self) -> None:
        self._watch = Watch(present_looks(self._recording))
        held = [value for look in self._watch.looks for value in look.entries.values()]
        held += (value.source for value in self._recording.values)
        self._tensors = list({id(t): t for t in held if isinstance(t, torch.Tensor)}.values())
        self._stamps = self._read_stamps()

    def _read_stamps(self) -> list[object]:
        with internals.subclasses_ignored():
            return [self._count_steps(), *map(stamp, self._tensors)]


def present_looks(recording: Recording, loss: Any = None) -> list[Look]:
    """A look, as things are now, at what the recording read and at every module."""
    read = (*recording.premises, *(look for own in recording.settings.values() for look in own))
    looks = [Look.at(own.place, own.holder, None if own.complete else own.entries) for own in read]
    named = unwrap(recording.model).named_modules()
    modules = [(Place.of_module(filter(None, path.split("."))), own) for path, own in named]
    if isinstance(loss, nn.Module):
        modules += [
            (Place(LOSS, (path,) if path else ()), own) for path, own in loss.named_modules()
        ]
    for place, module in modules:
        if not is_scripted(module):
            tables = (*internals.HOOK_TABLES, internals.PARAMETERS, internals.BUFFERS)
            looks.append(whole := Look.at(place, module))
            whole.ignored.update(TORCHS_OWN)
            looks += (Look.at(place.child(name), vars(module)[name]) for name in tables)
    return looks
