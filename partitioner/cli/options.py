"""Options that several commands take, each defined once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from inspect import Parameter, Signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from partitioner.cli.option_groups import OptionGroup, option
from partitioner.core.errors import PartitionerError
from partitioner.core.files import kind_of, read_document
from partitioner.core.library import load_calibration, load_profile
from partitioner.core.link import PRESETS, Link, Radio
from partitioner.core.options import OPTIONS, Option
from partitioner.wire import PRECISIONS

if TYPE_CHECKING:
    from partitioner.workloads import Workload


DeviceProfile = Annotated[
    str, Argument(metavar="DEVICE", help="The device's profile: a file, or a shipped name.")
]
ServerProfile = Annotated[str, Argument(metavar="SERVER", help="The server's profile.")]
Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A built-in workload, a torchvision classifier, timm:NAME, hf:NAME, file.py:name or "
        "package.module:name.",
    ),
]
Json = Annotated[bool, option(None, "Print JSON.", "--json")]
DownlinkRates = Annotated[
    Path | None,
    option("FILE", "The downlink over time. Default: the uplink's.", "--downlink-trace"),
]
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
_INPUT_SIZE = OPTIONS["input_bytes"]
InputSizes = Annotated[list[str] | None, option(_INPUT_SIZE.metavar, _INPUT_SIZE.help)]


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
        from partitioner.importers import import_link

        return read_document(name, Link) if kind_of(name) else import_link(name)
    if not name[:1].isdigit() or name.count(",") > 2 or name[1:].lower() == "g":
        raise PartitionerError(
            f"There is no link preset or file {name!r}. Use 3g, 4g, wifi or 20Mbps,50Mbps,30ms."
        )
    return Link(*name.split(","))


@dataclass(frozen=True)
class LinkOptions(OptionGroup):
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


def _planning_flags() -> Iterator[Parameter]:
    """A flag for each of `OPTIONS`, and those that name or scale profiles, in the help's order."""
    yield _scale_flag("device", "Multiply the device's times, as a what-if.")
    yield _scale_flag("server", "Multiply the server's times.")
    for field, declared in OPTIONS.items():
        if field == "edge_link":
            yield _flag(Option("edge", "PROFILE", "A third tier, between device and server."))
            yield _flag(declared)
            yield _scale_flag("edge", "Multiply the edge's times.")
        elif field == "max_change":
            text = "What calibrate wrote, or a shipped name. Choose the compression too."
            yield _flag(Option("calibration", "FILE", text))
            yield _flag(declared)
        else:
            yield _flag(declared)


def _scale_flag(machine: str, text: str) -> Parameter:
    return _flag(Option(f"{machine}_scale", "K", text, flag_type=float)).replace(default=1.0)


def _flag(declared: Option) -> Parameter:
    *codecs, last = (n if c.changes_values else f"{n} (as they are)" for n, c in PRECISIONS.items())
    text = declared.help.format(codecs=f"{', '.join(codecs)} or {last}")
    flag = option(declared.metavar, text, f"--{declared.keyword.replace('_', '-')}")
    annotation = Annotated[declared.flag_type | None, flag]  # type: ignore[name-defined]
    return Parameter(declared.keyword, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


class PlanningOptions(OptionGroup):
    __signature__ = Signature(list(_planning_flags()))

    def __init__(self, edge: str | None, **flags: Any) -> None:
        self.scales = {side: flags.pop(f"{side}_scale") for side in ("device", "edge", "server")}
        self._edge = edge
        self._flags = flags

    def profiles(self, device: str, server: str) -> dict[str, Any]:
        """Each machine's profile, scaled."""
        names = self.profile_names(device, server)
        loaded = {name: load_profile(name) for name in dict.fromkeys(names.values())}
        return {side: loaded[name].scaled(self.scales[side]) for side, name in names.items()}

    def profile_names(self, device: str, server: str) -> dict[str, str]:
        """What was given for each machine."""
        return {"device": device, "server": server} | ({"edge": self._edge} if self._edge else {})

    def keywords(self) -> dict[str, Any]:
        """The other options, as the Python functions take them."""
        flags = self._flags
        return flags | {
            "calibration": flags["calibration"] and load_calibration(flags["calibration"]),
            "pin": pairs(flags["pin"], "--pin"),
            "input_size": pairs(flags["input_size"], "--input-size", "input"),
            "edge_link": named_link(flags["edge_link"]) if flags["edge_link"] else None,
        }


@dataclass(frozen=True)
class ModelOptions(OptionGroup):
    input: Annotated[
        list[str] | None,
        option("SHAPE", "Such as 8x3x224x224 or ids=8x128:int64:30000, once for each input."),
    ] = None
    batch: Annotated[int | None, option("N", "Change only the example's batch size.")] = None
    weights: Annotated[
        Path | None, option("FILE", "A state_dict. Default: pretrained, or from a fixed seed.")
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
    outputs: Annotated[
        list[str] | None,
        option("KEY", "In inference, return only this key or position of the output. Repeatable."),
    ] = None
    postprocess: Annotated[
        str | None, option("FUNCTION", "file.py:name, applied to the output in inference.")
    ] = None

    def keywords(self) -> dict[str, Any]:
        """The options as `workload` takes them."""
        return {name: v for name, v in vars(self).items() if name != "input"} | {
            "inputs": self.input or ()
        }

    def workload(self, model: str) -> "Workload":
        """The model, built with these options."""
        from partitioner.workloads import workload

        return workload(model, **self.keywords())


@dataclass(frozen=True)
class MachineOptions(OptionGroup):
    device: Annotated[
        str | None, option("KIND", "cpu, cuda or mps. Default: the best one present.")
    ] = None
    threads: Annotated[int | None, option("N", "CPU threads. Default: torch's.")] = None
