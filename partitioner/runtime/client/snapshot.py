"""Noticing any change that a user makes to a model between two outputs of a stream."""

from collections.abc import Callable

from partitioner.introspection import internals
from partitioner.introspection.looks import Look, Watch
from partitioner.introspection.modules import is_scripted
from partitioner.introspection.places import Place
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
        recording = self._recording
        read = (*recording.premises, *(look for own in recording.settings.values() for look in own))
        looks = [Look.at(k.place, k.holder, None if k.complete else k.entries) for k in read]
        for path, module in recording.model.named_modules():
            if not is_scripted(module):
                place = Place.of_module(filter(None, path.split(".")))
                tables = (*internals.HOOK_TABLES, *internals.REGISTRIES)
                looks.append(Look.at(place, module))
                looks += (Look.at(place.child(name), vars(module)[name]) for name in tables)
        self._watch = Watch(looks)
        self._tensors = [*recording.model.parameters(), *recording.model.buffers()]
        self._stamps = self._read_stamps()

    def _read_stamps(self) -> list[object]:
        with internals.subclasses_ignored():
            return [self._count_steps(), *map(stamp, self._tensors)]
