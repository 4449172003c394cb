"""Keeping a half's own modules like the model's, for as long as that exists."""

import weakref
from typing import Any

from torch import nn

from partitioner.introspection import internals


class Twin:
    """Passes the model's modes, and buffers that `.to()` replaced, on to a half's own modules.

    If the model `is_copied_along` with the half, the copy goes on taking the buffers of its own.
    """

    def __init__(
        self,
        half: nn.Module | None = None,
        model: nn.Module | None = None,
        *,
        is_copied_along: bool = False,
    ) -> None:
        self.is_copied_along = is_copied_along
        self._pairs: list[tuple[str, Any]] = []
        self._followed: list[tuple[str, str, Any, Any]] = []
        if half is None or model is None:
            return
        originals = dict(model.named_modules(remove_duplicate=False))
        own = dict(half.named_modules())
        self._pairs = [
            (p, weakref.ref(originals[p])) for p, m in own.items() if m is not originals[p]
        ]
        for path, reference in self._pairs:
            buffers = internals.buffers(own[path]).items()
            self._followed += [
                (path, n, reference, weakref.ref(b)) for n, b in buffers if b is not None
            ]
        # `model.train()` shows in the model's own flag or, if that stays, in a shared layer.
        shared = [module for path, module in own.items() if module is originals[path]]
        self._telltales = [weakref.ref(module) for module in (model, *shared[:1])]
        self.settle()

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.is_copied_along:
            return Twin, ()
        buffers = [(path, name, module(), known()) for path, name, module, known in self._followed]
        return Twin, (), {"buffers": buffers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.is_copied_along = True
        self._followed = [
            (path, name, _weakly(module), _weakly(known))
            for path, name, module, known in state["buffers"]
        ]

    def impose(self, half: nn.Module) -> None:
        """The other way round: give the model the half's modes and buffers, to trace it."""
        for path, reference in self._pairs:
            own = half.get_submodule(path)
            original = reference()
            original.training = own.training
            if internals.buffers(own):
                internals.buffers(original).update(internals.buffers(own))

    def settle(self) -> None:
        """Take the present modes as known."""
        self._modes = self._read_modes() if self._pairs else []

    def follow(self, half: nn.Module) -> None:
        """Catch up with the model."""
        if self._pairs and self._modes != self._read_modes():
            self.settle()
            for path, reference in self._pairs:
                if (original := reference()) is not None:
                    half.get_submodule(path).training = original.training
        self.follow_buffers(half)

    def follow_buffers(self, half: nn.Module) -> None:
        """Take each buffer that the model has replaced."""
        for k, (path, name, reference, known) in enumerate(self._followed):
            if (original := reference()) is None:
                continue
            if (now := internals.buffers(original).get(name)) is None or now is not known():
                internals.buffers(half.get_submodule(path))[name] = now
                self._followed[k] = (path, name, reference, _weakly(now))

    def _read_modes(self) -> list[bool | None]:
        return [getattr(reference(), "training", None) for reference in self._telltales]


def _weakly(value: Any) -> Any:
    return (lambda: None) if value is None else weakref.ref(value)
