"""Running operators without their random draws, so that runs of any batch size can be compared."""

from typing import Any

from partitioner.introspection import internals
from partitioner.introspection.operators import Operation

_RATES = ("dropout_p", "dropout")
# What each kind of draw always gives. Dropout then keeps everything.
_VALUES = {
    "bernoulli": 1,
    **dict.fromkeys(("rand", "rand_like", "uniform", "randn", "randn_like", "exponential"), 0.5),
}


def run_without_draws(operation: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result. A draw that is not known here stays, and makes the runs differ."""
    function = operation.function
    if not operation.has_tag("nondeterministic_seeded"):
        return function(*args, **kwargs)
    arguments = operation.arguments
    rates = ("p",) if operation.name == "native_dropout" else _RATES
    if any(arguments.get(name) for name in rates):
        return function(**arguments | {name: 0.0 for name in rates if name in arguments})
    result = function(*args, **kwargs)
    if operation.name in _VALUES:
        result.fill_(_VALUES[operation.name])
    elif operation.name == "normal":
        result.zero_().add_(arguments["mean"]).add_(arguments["std"])
    elif operation.name in ("randint", "randint_like"):
        result.fill_(arguments["high"] - 1)
    return result


class NoDraws(internals.DispatchMode):
    """Does only that."""

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return run_without_draws(Operation.of(function, args, kwargs), args, kwargs)
