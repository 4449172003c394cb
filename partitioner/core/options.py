"""What a plan aims at, and what it must respect.

Each option is declared once, as a field of `Options`. The keywords of the Python functions and the
flags of the commands are derived from that declaration.
"""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, Final, Literal, NamedTuple, get_args

import msgspec

from partitioner.core.errors import PartitionerError, suggest
from partitioner.core.link import Link, as_link
from partitioner.core.units import parse_bytes, parse_seconds, parse_share, parse_watts

Objective = Literal["latency", "energy", "throughput"]
MachineName = Literal["device", "edge", "server"]
AUTO: Final = "auto"


class Option(NamedTuple):
    """How users give a field of `Options`. The flag is the `keyword` with hyphens.

    `parse` turns what Python callers give into the stored value. `flag_type` is what the command
    line reads, where a list means that the flag can be repeated.
    """

    keyword: str
    metavar: str | None
    help: str
    parse: Callable[[Any], Any] = lambda given: given
    flag_type: Any = str

    def field(self, default: Any = None) -> Any:
        """Declare the next field of `Options` as this option, with that default."""
        _declared.append(self)
        return default


_declared: list[Option] = []


def parse_sizes(sizes: str | float | Mapping[str, str | float] | None) -> dict[str, int]:
    """Bytes by input name. A lone size is for `input`."""
    by_name = {"input": sizes} if isinstance(sizes, str | int | float) else sizes or {}
    return {name: parse_bytes(size) for name, size in by_name.items()}


def _parse_count(given: Any) -> Any:
    """A number, also if it is written as text. `Options` judges the rest."""
    if isinstance(given, str):
        return int(given) if given.strip().isdecimal() else given
    return int(given) if isinstance(given, Real) and float(given).is_integer() else given  # type: ignore[call-overload]


class Options(msgspec.Struct, frozen=True):
    """Planning options in their stored form. `parse_options` reads them as users write them."""

    objective: Objective = Option(
        "objective", "AIM", "latency (the default), energy or throughput."
    ).field("latency")
    clients: int = Option(
        "clients", "N", "For throughput: devices that share the server.", flag_type=int
    ).field(1)
    compute_w: float | None = Option(
        "compute_power",
        "POWER",
        "For energy: the device while it computes, such as 5W.",
        parse_watts,
    ).field()
    idle_w: float | None = Option(
        "idle_power", "POWER", "For energy: the device while it waits.", parse_watts
    ).field()
    deadline_s: float | None = Option(
        "deadline", "TIME", "The longest latency allowed.", parse_seconds
    ).field()
    memory_limit_bytes: int | None = Option(
        "memory_limit", "SIZE", "The device's memory for tensors, such as 512MB.", parse_bytes
    ).field()
    pins: tuple[tuple[str, MachineName], ...] = Option(
        "pin",
        "NAME=SIDE",
        "Keep a node or module on the device, edge or server.",
        lambda pins: tuple(dict(pins).items()),
        list[str],
    ).field(())
    single_tensor: bool = Option(
        "single_tensor", None, "Allow only cuts at which one tensor crosses.", flag_type=bool
    ).field(False)
    private: tuple[str, ...] = Option(
        "private",
        "NAME",
        "Keep this input on the device. 'labels' gives the U shape.",
        lambda names: (names,) if isinstance(names, str) else tuple(names),
        list[str],
    ).field(())
    input_bytes: tuple[tuple[str, int], ...] = Option(
        "input_size",
        "[NAME=]SIZE",
        "What a batch of an input really takes, such as 110kB as JPEG.",
        lambda sizes: tuple(parse_sizes(sizes).items()),
        list[str],
    ).field(())
    precision: str = Option("precision", "FORMAT", "Send tensors as {codecs}.").field("fp32")
    max_change: float | None = Option(
        "max_change",
        "SHARE",
        "With a calibration: how far answers may change. Default: 1%.",
        parse_share,
    ).field()
    edge_link: Link | None = Option(
        "edge_link", "LINK", "The link from the edge to the server.", as_link
    ).field()
    epoch_samples: int | None = Option(
        "samples", "N", "Also give the time for an epoch of N samples.", flag_type=int
    ).field()
    batch_size: int | Literal["auto"] | None = Option(
        "batch_size",
        "N|auto",
        "The batch to plan for, or the one with the most samples a second. For an imported "
        "profile: the batch that it has.",
        _parse_count,
    ).field()
    micro_batches: int | Literal["auto"] = Option(
        "micro_batches",
        "N|auto",
        "Overlap a step's computing and transfers, in N equal parts. Default: 1.",
        _parse_count,
    ).field(1)
    time_limit_s: float = Option(
        "time_limit", "TIME", "Stop a hard search, and give the gap. Default: 60s.", parse_seconds
    ).field(60.0)

    def __post_init__(self) -> None:
        if self.objective not in get_args(Objective):
            raise PartitionerError(
                f"The objective {self.objective!r} is unknown. Use latency, energy or throughput."
            )
        for name in ("batch_size", "micro_batches"):
            count = getattr(self, name)
            if count not in (None, AUTO) and not (isinstance(count, int) and count >= 1):
                raise PartitionerError(
                    f"{name} is {count}. Give a whole number, at least 1, or auto."
                )
        for name in ("clients", "epoch_samples"):
            count = getattr(self, name)
            if count is not None and not (1 <= count < math.inf and count == int(count)):
                raise PartitionerError(f"{name} is {count}. Give a whole number, at least 1.")
        if self.clients > 1 and self.objective != "throughput":
            raise PartitionerError("Clients count for throughput only. Add --objective throughput.")
        powers = (self.compute_w, self.idle_w)
        if None in powers and (self.objective == "energy" or powers != (None, None)):
            raise PartitionerError("Energy needs both --compute-power and --idle-power.")
        if self.micro_batches != 1 and self.compute_w is not None:
            raise PartitionerError(
                "Energy is modelled only for steps whose parts do not overlap. Leave out "
                "--micro-batches, or the powers."
            )
        if self.micro_batches != 1 and self.edge_link:
            raise PartitionerError(
                "Micro-batches run between two machines. Leave out --micro-batches, or --edge."
            )
        for name, machine in self.pins:
            if machine not in get_args(MachineName):
                raise PartitionerError(
                    f"Cannot pin {name!r} to {machine!r}. Use device, edge or server."
                )

    @property
    def has_auto(self) -> bool:
        """Whether the batch size or the count of micro-batches is left to the planner."""
        return AUTO in (self.batch_size, self.micro_batches)


# How users give each field of `Options`, by the field's name.
OPTIONS = dict(zip(Options.__struct_fields__, _declared, strict=True))


def parse_options(given: Mapping[str, Any]) -> Options:
    """The stored form of keyword arguments. One that is None keeps its default."""
    fields = {option.keyword: field for field, option in OPTIONS.items()}
    parsed = {}
    for keyword, value in given.items():
        if keyword not in fields:
            raise PartitionerError(f"There is no option {keyword!r}.{suggest(keyword, fields)}")
        if value is not None:
            parsed[fields[keyword]] = OPTIONS[fields[keyword]].parse(value)
    return Options(**parsed)
