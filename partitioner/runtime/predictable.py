"""Running a model so that two machines get the same, though each has its own random numbers."""

from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from partitioner.introspection.sandbox import RandomState

# In each of these, the only float among the positional arguments is a rate of dropout.
_WITH_DROPOUT = {
    *("multi_head_attention_forward", "scaled_dot_product_attention"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
}
_UNINITIALIZED = {"empty", "empty_like", "new_empty", "empty_strided"}
_DRAWS = {
    "rand",
    "rand_like",
    "randn",
    "randn_like",
    "uniform_",
    "normal_",
    "bernoulli_",
    "bernoulli",
}


class Predictable(TorchFunctionMode):
    """No dropout, zeros in new memory, and fixed numbers for the usual random draws.

    Rates of dropout are compared as settings. Other draws are left to torch, and so are noticed.
    """

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = dict(kwargs or {})
        if "dropout" in name and args:
            return args[0]
        if name in _WITH_DROPOUT:
            args = [0.0 if type(arg) is float else arg for arg in args]
            kwargs |= {"dropout_p": 0.0} if "dropout_p" in kwargs else {}
        if name not in _DRAWS:
            result = function(*args, **kwargs)
            return result.zero_() if name in _UNINITIALIZED else result
        before = RandomState()
        result = function(*args, **kwargs)
        before.restore()
        return result.copy_(_fixed_draw(name, result, args, kwargs))


def _fixed_draw(name: str, like: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
    """numpy promises the numbers of its old generator on every platform."""
    generator = np.random.RandomState(0)
    shape = tuple(like.shape)
    is_normal = name.startswith(("randn", "normal"))
    drawn = generator.standard_normal(shape) if is_normal else generator.random_sample(shape)
    unit = torch.tensor(drawn, dtype=torch.float32, device=like.device)

    def given(position: int, key: str, default: Any) -> Any:
        return args[position] if len(args) > position else kwargs.get(key, default)

    if name == "uniform_":
        low = given(1, "from", 0.0)
        high = given(2, "to", 1.0)
        return low + (high - low) * unit
    if name == "normal_":
        return given(1, "mean", 0.0) + given(2, "std", 1.0) * unit
    if name == "bernoulli_":
        return unit < given(1, "p", 0.5)
    if name == "bernoulli":
        return unit < given(1, "p", given(0, "input", 0.5))
    return unit
