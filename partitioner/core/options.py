"""What a plan aims at, and what it must respect."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec

from partitioner.core.errors import PartitionerError, suggest
from partitioner.core.link import Link, as_link
from partitioner.core.units import parse_bytes, parse_quantity, parse_seconds

Objective = Literal["latency", "energy", "throughput"]
MachineName = Literal["device", "edge", "server"]


class Options(msgspec.Struct, frozen=True):
    """Planning options in their stored form. `parse_options` reads them as users write them."""

    objective: Objective = "latency"
    clients: int = 1
    compute_w: float | None = None
    idle_w: float | None = None
    deadline_s: float | None = None
    memory_limit_bytes: int | None = None
    pins: tuple[tuple[str, MachineName], ...] = ()
    single_tensor: bool = False
    private: tuple[str, ...] = ()
    input_bytes: tuple[tuple[str, int], ...] = ()
    precision: str = "fp32"
    edge_link: Link | None = None
    epoch_samples: int | None = None
    batch_size: int | None = None
    time_limit_s: float = 60.0

    def __post_init__(self) -> None:
        if self.objective not in ("latency", "energy", "throughput"):
            raise PartitionerError(
                f"The objective {self.objective!r} is unknown. Use latency, energy or throughput."
            )
        for name in ("clients", "epoch_samples", "batch_size"):
            count = getattr(self, name)
            if count is not None and not (1 <= count < math.inf and count == int(count)):
                raise PartitionerError(f"{name} is {count}. Give a whole number, at least 1.")
        if self.clients > 1 and self.objective != "throughput":
            raise PartitionerError("Clients count for throughput only. Add --objective throughput.")
        powers = (self.compute_w, self.idle_w)
        if None in powers and (self.objective == "energy" or powers != (None, None)):
            raise PartitionerError("Energy needs both --compute-power and --idle-power.")
        for name, machine in self.pins:
            if machine not in ("device", "edge", "server"):
                raise PartitionerError(
                    f"Cannot pin {name!r} to {machine!r}. Use device, edge or server."
                )


def parse_options(
    *,
    objective: Objective = "latency",
    clients: int = 1,
    compute_power: str | float | None = None,
    idle_power: str | float | None = None,
    deadline: str | float | None = None,
    memory_limit: str | float | None = None,
    pin: Mapping[str, MachineName] | None = None,
    single_tensor: bool = False,
    private: str | Iterable[str] = (),
    input_size: str | float | Mapping[str, str | float] | None = None,
    precision: str = "fp32",
    edge_link: Link | str | None = None,
    samples: int | None = None,
    batch_size: int | None = None,
    time_limit: str | float = 60.0,
    **unknown: Any,
) -> Options:
    """The options that `plan`, `sweep`, `report` and `verify` share. docs/planning.md has each."""
    for name in unknown:
        known = parse_options.__kwdefaults__ or ()
        raise PartitionerError(f"There is no option {name!r}.{suggest(name, known)}")
    return Options(
        objective=objective,
        clients=clients,
        compute_w=_parse_watts(compute_power),
        idle_w=_parse_watts(idle_power),
        deadline_s=None if deadline is None else parse_seconds(deadline),
        memory_limit_bytes=None if memory_limit is None else parse_bytes(memory_limit),
        pins=tuple((pin or {}).items()),
        single_tensor=single_tensor,
        private=(private,) if isinstance(private, str) else tuple(private),
        input_bytes=tuple(parse_sizes(input_size).items()),
        precision=precision,
        edge_link=None if edge_link is None else as_link(edge_link),
        epoch_samples=samples,
        batch_size=batch_size,
        time_limit_s=parse_seconds(time_limit),
    )


def parse_sizes(sizes: str | float | Mapping[str, str | float] | None) -> dict[str, int]:
    """Bytes by input name. A lone size is for `input`."""
    by_name = {"input": sizes} if isinstance(sizes, str | int | float) else sizes or {}
    return {name: parse_bytes(size) for name, size in by_name.items()}


def _parse_watts(power: str | float | None) -> float | None:
    if power is None:
        return None
    return parse_quantity(power, "power", {"w": 1.0, "mw": 1e-3}, "5W or 800mW")
