"""Options that several commands take, each defined once."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from partitioner.cli.option_groups import option
from partitioner.core.errors import PartitionerError
from partitioner.core.files import kind_of, read_document
from partitioner.core.library import load_profile
from partitioner.core.link import PRESETS, Link, Radio
from partitioner.core.profile import Profile

if TYPE_CHECKING:
    from partitioner.workloads.workload import Workload


DeviceProfile = Annotated[
    str, Argument(metavar="DEVICE", help="The device's profile: a file, or a shipped name.")
]
ServerProfile = Annotated[str, Argument(metavar="SERVER", help="The server's profile.")]
Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A built-in workload, a torchvision classifier, file.py:name or package.module:name.",
    ),
]
Json = Annotated[bool, option(None, "Print JSON.", "--json")]
Every = Annotated[bool, option(None, "Take in every cut point.", "--all")]
Output = Annotated[Path, option("FILE", "The file to write.", "--output", "-o")]
OptionalOutput = Annotated[Path | None, option("FILE", "Also save the result.", "--output", "-o")]
OutputFolder = Annotated[Path, option("FOLDER", "The folder to write into.", "--output", "-o")]
Rtt = Annotated[str | None, option("TIME", "The round trip, such as 30ms. Default: 0.")]
SweepStart = Annotated[str, option("RATE", "The lowest uplink. Default: 100kbps.", "--from")]
SweepStop = Annotated[str, option("RATE", "The highest uplink. Default: 1Gbps.", "--to")]
RadioName = Annotated[
    str | None,
    option(
        "RADIO", "For energy: 3g, 4g, wifi, or ALPHA_UP,ALPHA_DOWN,BETA in mW per Mbit/s and mW."
    ),
]
InputSizes = Annotated[
    list[str] | None,
    option("[NAME=]SIZE", "What a batch of an input really takes, such as 110kB as JPEG."),
]


def pairs(
    texts: Iterable[str] | None, flag: str, default_name: str | None = None
) -> dict[str, Any]:
    """`NAME=VALUE` options as a dict."""
    found: dict[str, str] = {}
    for text in texts or ():
        name, _, value = text.rpartition("=")
        if not (key := name or default_name) or found.setdefault(key, value) != value:
            raise PartitionerError(
                f"Cannot use {flag} {text}. Write NAME=VALUE, once for each name."
            )
    return found


def parse_radio(text: str | None) -> Radio | None:
    """A preset's radio, or three numbers."""
    if text is None or text.lower() in PRESETS:
        return PRESETS[text.lower()].radio if text else None
    try:
        return Radio(*map(float, text.split(",")))
    except (ValueError, TypeError):
        raise PartitionerError(
            f"Cannot read the radio {text!r}. Write 4g, or 438,52,1288."
        ) from None


def named_link(name: str) -> Link:
    """A preset, a saved link, the output of iperf3, or `UP[,DOWN[,RTT]]`."""
    if name.lower() in PRESETS:
        return PRESETS[name.lower()]
    if Path(name).exists():
        from partitioner.importers.api import import_link

        return read_document(name, Link) if kind_of(name) else import_link(name)
    if not name[:1].isdigit() or name.count(",") > 2 or name[1:].lower() == "g":
        raise PartitionerError(
            f"There is no link preset or file {name!r}. Use 3g, 4g, wifi or 20Mbps,50Mbps,30ms."
        )
    return Link(*name.split(","))


@dataclass(frozen=True)
class LinkOptions:
    link: Annotated[
        list[str] | None,
        option("LINK", "3g, 4g, wifi, a saved link, iperf3's JSON, or UP[,DOWN[,RTT]].", "--link"),
    ] = None
    uplink: Annotated[str | None, option("RATE", "Such as 20Mbps or 2.5MB/s.")] = None
    downlink: Annotated[str | None, option("RATE", "Default: the uplink.")] = None
    rtt: Rtt = None
    radio: RadioName = None

    def links(self) -> list[Link]:
        """Each link named, with whichever of its figures the other options replace."""
        if not self.link and not self.uplink:
            raise PartitionerError("Give a link: --link 4g, or --uplink 20Mbps.")
        bases = [named_link(name) for name in self.link or ()] or [Link(self.uplink or 0)]
        changed = self.uplink or self.downlink or self.rtt
        return [
            Link(
                self.uplink or base.uplink_bps,
                self.downlink or base.downlink_bps,
                self.rtt or base.rtt_s,
                radio=parse_radio(self.radio) or base.radio,
                name=None if changed else base.name,
            )
            for base in bases
        ]

    def one(self) -> Link:
        """The link, for a command that takes only one."""
        if len(links := self.links()) > 1:
            raise PartitionerError("Give one --link. Only report takes several.")
        return links[0]


@dataclass(frozen=True)
class PlanningOptions:
    device_scale: Annotated[float, option("K", "Multiply the device's times, as a what-if.")] = 1.0
    server_scale: Annotated[float, option("K", "Multiply the server's times.")] = 1.0
    objective: Annotated[str, option("AIM", "latency (the default), energy or throughput.")] = (
        "latency"
    )
    clients: Annotated[int, option("N", "For throughput: devices that share the server.")] = 1
    compute_power: Annotated[
        str | None, option("POWER", "For energy: the device while it computes, such as 5W.")
    ] = None
    idle_power: Annotated[str | None, option("POWER", "For energy: the device while it waits.")] = (
        None
    )
    deadline: Annotated[str | None, option("TIME", "The longest latency allowed.")] = None
    memory_limit: Annotated[
        str | None, option("SIZE", "The device's memory for tensors, such as 512MB.")
    ] = None
    pin: Annotated[
        list[str] | None,
        option("NAME=SIDE", "Keep a node or module on the device, edge or server."),
    ] = None
    single_tensor: Annotated[
        bool, option(None, "Allow only cuts at which one tensor crosses.", "--single-tensor")
    ] = False
    private: Annotated[
        list[str] | None,
        option("NAME", "Keep this input on the device. 'labels' gives the U shape."),
    ] = None
    input_size: InputSizes = None
    precision: Annotated[
        str, option("FORMAT", "Send tensors as fp32 (as they are), fp16 or int8.")
    ] = "fp32"
    edge: Annotated[str | None, option("PROFILE", "A third tier, between device and server.")] = (
        None
    )
    edge_link: Annotated[str | None, option("LINK", "The link from the edge to the server.")] = None
    edge_scale: Annotated[float, option("K", "Multiply the edge's times.")] = 1.0
    samples: Annotated[int | None, option("N", "Also give the time for an epoch of N samples.")] = (
        None
    )
    batch_size: Annotated[
        int | None, option("N", "For --samples: the batch of an imported profile.")
    ] = None
    time_limit: Annotated[
        str, option("TIME", "Stop a hard search, and give the gap. Default: 60s.")
    ] = "60s"

    def profiles(self, device: str, server: str) -> tuple[Profile, Profile]:
        """Both profiles, scaled."""
        loaded = {name: load_profile(name) for name in dict.fromkeys((device, server))}
        return loaded[device].scaled(self.device_scale), loaded[server].scaled(self.server_scale)

    def keywords(self) -> dict[str, Any]:
        """The options as the Python functions take them."""
        return {
            name: value for name, value in vars(self).items() if not name.endswith("_scale")
        } | {
            "pin": pairs(self.pin, "--pin"),
            "private": self.private or (),
            "input_size": pairs(self.input_size, "--input-size", "input"),
            "edge": load_profile(self.edge).scaled(self.edge_scale) if self.edge else None,
            "edge_link": named_link(self.edge_link) if self.edge_link else None,
        }


@dataclass(frozen=True)
class ModelOptions:
    input: Annotated[
        list[str] | None,
        option("SHAPE", "Such as 8x3x224x224 or ids=8x128:int64:30000, once for each input."),
    ] = None
    batch: Annotated[int | None, option("N", "Change only the example's batch size.")] = None
    weights: Annotated[
        Path | None, option("FILE", "A state_dict. Default: random weights from a fixed seed.")
    ] = None
    labels: Annotated[
        str | None, option("SHAPE", "Such as 8:int64:10, for eight of ten classes.")
    ] = None
    loss: Annotated[str | None, option("LOSS", "cross-entropy, mse or file.py:name.", "--loss")] = (
        None
    )
    optimizer: Annotated[
        str | None, option("NAME", "sgd (the default), adam, adamw, rmsprop or file.py:name.")
    ] = None

    def keywords(self) -> dict[str, Any]:
        """The options as `workload` takes them."""
        return {name: v for name, v in vars(self).items() if name != "input"} | {
            "inputs": self.input or ()
        }

    def workload(self, model: str) -> "Workload":
        """The model, built with these options."""
        from partitioner.workloads.api import workload

        return workload(model, **self.keywords())


@dataclass(frozen=True)
class MachineOptions:
    device: Annotated[
        str | None, option("KIND", "cpu, cuda or mps. Default: the best one present.")
    ] = None
    threads: Annotated[int | None, option("N", "CPU threads. Default: torch's.")] = None
