"""Which codec each tensor and each gradient crosses with. Both sides work that out alike."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.fits import Fit
from partitioner.execution import encode
from partitioner.runtime.division import Division, Named
from partitioner.runtime.protocol import EVERY_TENSOR, Coding
from partitioner.wire import (
    FAMILIES,
    PLAIN,
    PRECISIONS,
    BuiltIn,
    Codec,
    Message,
    codec_named,
    family_of,
    precision_named,
)

LOSSLESS = "lossless"
# The autograd nodes of operations through which a zero is still a ReLU's zero.
_HANDING_ON_ZEROS = ("MaxPool", "ViewBackward", "PermuteBackward", "TransposeBackward")


def own_codecs(codecs: Iterable[object]) -> dict[str, Codec]:
    """The user's own codecs, by name."""
    found: dict[str, Codec] = {}
    for codec in codecs:
        if not isinstance(codec, Codec) or not isinstance(getattr(codec, "name", None), str):
            raise PartitionerError(
                f"{codec!r} is not a codec. Give an instance of a pt.Codec subclass with a name."
            )
        if family_of(codec.name) in FAMILIES or found.setdefault(codec.name, codec) is not codec:
            raise PartitionerError(f"Another codec has the name {codec.name!r}. Choose a new one.")
    return found


class Coder:
    """`known` has every codec of the `coding`, by the key that messages give for it."""

    def __init__(self, coding: Coding, own: Mapping[str, Codec] | None = None) -> None:
        self.coding = coding
        self.precision = precision_named(coding.precision)
        self._own = own or {}
        fits = coding.fits
        self._for_values = {t: self._find(n, fits.get(t)) for t, n in coding.codecs.items()}
        self._for_gradients = {t: self._find(n, None) for t, n in coding.gradient_codecs.items()}
        used = (*PRECISIONS.values(), *self._for_values.values(), *self._for_gradients.values())
        self.known = {codec.key: codec for codec in used}
        self.for_samples = self
        if coding.sample_codec:
            self.for_samples = Coder(Coding(codecs={EVERY_TENSOR: coding.sample_codec}))
            self.known |= self.for_samples.known
        self._chosen: WeakKeyDictionary[Division, tuple[dict[str, Codec], dict[str, Codec]]]
        self._chosen = WeakKeyDictionary()
        self._tried: WeakKeyDictionary[Division, dict[str, bool]] = WeakKeyDictionary()

    def _find(self, name: str, fit: Fit | None) -> Codec:
        if name in self._own:
            return self._own[name]
        if family_of(name) in FAMILIES:
            return codec_named(name, fit)
        raise PartitionerError(
            f"The codec {name!r} is not built in, and was not given. Start the server with it "
            "(codecs= or --codec), and pass it to connect as codec= or gradient_codec=."
        )

    def request(self, division: Division, header: object, tensors: Named) -> Message:
        """A client's message: what goes up, or the gradients of what came down."""
        return encode(header, tensors, self.codecs(division)[0])

    def reply(self, division: Division, header: object, tensors: Named) -> Message:
        """A server's message: what comes down, and the gradients of what went up."""
        return encode(header, tensors, self.codecs(division)[1])

    def codecs(self, division: Division) -> tuple[dict[str, Codec], dict[str, Codec]]:
        """The client's and the server's, by wire name."""
        if division not in self._chosen:

            def chosen(table: Mapping[str, Codec], names: Iterable[str]) -> dict[str, Codec]:
                return {name: self._choose(division, table, name) for name in names}

            self._chosen[division] = (
                chosen(self._for_values, division.up) | chosen(self._for_gradients, division.down),
                chosen(self._for_values, division.down) | chosen(self._for_gradients, division.up),
            )
        return self._chosen[division]

    def _choose(self, division: Division, table: Mapping[str, Codec], name: str) -> Codec:
        tensor = division.described(name)
        if name in division.up and tensor.name in table:
            return table[tensor.name]
        # On another path a plan's tensors may have other names, and the user's codec still applies.
        own = (c for c in table.values() if name in division.up and not isinstance(c, BuiltIn))
        codec = table.get(EVERY_TENSOR) or next(own, self.precision)
        if not codec.changes_values:
            return codec
        if isinstance(codec, BuiltIn):
            return PLAIN if name in division.exact else codec
        # The user's codec may be there for privacy, so no tensor goes up past it but the labels.
        is_result = name in division.down and int(name) in division.program.results
        return PLAIN if is_result or tensor.is_label else codec

    def sparse_gradients(self, division: Division, sent: Named) -> list[str]:
        """The tensors whose gradient is wanted only where they are not zero.

        A ReLU discards the rest. The server has to see the same zeros as the client does.
        """
        for_values, for_gradients = self.codecs(division)
        return [
            name
            for name, tensor in sent.items()
            if tensor.requires_grad
            and for_values[name].keeps_zeros
            and for_gradients[name].takes_sparse_gradients
            and self._has_a_relus_zeros(division, name, tensor)
        ]

    def _has_a_relus_zeros(self, division: Division, name: str, tensor: torch.Tensor) -> bool:
        """Trying that takes as long as a backward pass, so it is done once for each tensor."""
        if not (nodes := _nodes_back_to_a_relu(tensor)):
            return False
        tried = self._tried.setdefault(division, {})
        if name not in tried:
            tried[name] = _discards_at_zeros(nodes, tensor)
        return tried[name]


def _nodes_back_to_a_relu(tensor: torch.Tensor) -> list[Any]:
    """Autograd's nodes from the tensor to the ReLU that it comes from, or none if it does not."""
    nodes: list[Any] = [tensor.grad_fn]
    while nodes[-1] is not None and nodes[-1].name().startswith(_HANDING_ON_ZEROS):
        nodes.append(nodes[-1].next_functions[0][0])
    return nodes if nodes[-1] is not None and nodes[-1].name() == "ReluBackward0" else []


def _discards_at_zeros(nodes: list[Any], tensor: torch.Tensor) -> bool:
    """Whether nothing is left of a gradient of 1 at each zero, after those nodes.

    Autograd does not see a write such as `x.data.round_()`, which makes zeros of its own.
    """
    with torch.no_grad():
        gradient = (tensor == 0).to(tensor.dtype)
        for node in nodes:
            gradient = node(gradient)
    return not gradient.any()


def without_discarded(gradients: Named, tensors: Named, sparse: Collection[str]) -> Named:
    """The gradients of `tensors`. Of those in `sparse`, only the values that a ReLU lets pass."""
    return {n: g[tensors[n] != 0] if n in sparse else g for n, g in gradients.items()}


def with_discarded(gradients: Named, tensors: Named, sparse: Collection[str]) -> Named:
    """The reverse of `without_discarded`, with zeros in the place of what was left out."""
    whole = dict(gradients)
    for name in gradients.keys() & sparse:
        tensor = tensors[name].detach()
        whole[name] = torch.zeros_like(tensor)
        whole[name][tensor != 0] = gradients[name].to(tensor.device)
    return whole
