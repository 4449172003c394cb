"""A session's own copy of the server's model."""

import copy
from typing import Any

import torch

from partitioner.introspection import internals
from partitioner.introspection.modules import is_scripted, own_tensors


def copy_of(model: torch.nn.Module, copies: dict[int, Any]) -> torch.nn.Module:
    """`deepcopy`, which on its own refuses pruned weights and drops hooks on parameters.

    `copies` maps the id of each tensor that is to be shared to that tensor.
    """
    for module in model.modules():
        # An RNN also lists its weights.
        held = (*vars(module).values(), *getattr(module, internals.RNN_WEIGHTS, ()))
        computed = (value for value in held if torch.is_tensor(value) and not value.is_leaf)
        copies |= {id(tensor): tensor.detach() for tensor in computed}
    twin = copy.deepcopy(model, copies)
    _mend_scripted(model, twin, copies)
    shared = set(map(id, model.parameters()))
    for original, own in zip(model.parameters(), twin.parameters(), strict=True):
        if own is not original:
            before, after = internals.gradient_hooks(original)
            for hook in before:
                own.register_hook(hook)
            for hook in after:
                own.register_post_accumulate_grad_hook(hook)
    for module in twin.modules():
        # cuDNN wants an RNN's weights in one block, which copying takes apart.
        if isinstance(module, torch.nn.RNNBase) and id(next(module.parameters())) not in shared:
            module.flatten_parameters()
    return twin


def _mend_scripted(model: torch.nn.Module, twin: torch.nn.Module, copies: dict[int, Any]) -> None:
    """TorchScript copies in its own way, which shares nothing and leaves no parameter a leaf."""
    for original, own in zip(model.modules(), twin.modules(), strict=True):
        if is_scripted(original):
            for name, tensor in own_tensors(original).items():
                setattr(own, name, copy.deepcopy(tensor, copies))
