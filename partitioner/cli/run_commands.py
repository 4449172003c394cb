"""The commands that run a split."""

import signal
import threading
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from partitioner.cli.option_groups import option
from partitioner.cli.options import (
    DeviceProfile,
    DownlinkRates,
    Every,
    Json,
    LinkOptions,
    MachineOptions,
    Model,
    ModelOptions,
    OptionalOutput,
    PlanningOptions,
    ServerProfile,
    parse_radio,
)
from partitioner.cli.terminal import say, say_json, showing_log
from partitioner.core.errors import PartitionerError
from partitioner.core.files import check_replaceable
from partitioner.core.link import Link
from partitioner.core.replay import Replay
from partitioner.core.verification import Verification

TlsAuthority = Annotated[
    Path | None, option("FILE", "The server's certificate, or its authority's.")
]
OwnCodecs = Annotated[
    list[str] | None, option("CODEC", "A codec of your own, as file.py:name.", "--codec")
]


def serve(
    model: Model,
    built: ModelOptions,
    machine: MachineOptions,
    listen: Annotated[
        str,
        option(
            "HOST:PORT",
            "Default: 127.0.0.1:50051. Any other host needs TLS, and a token in PARTITIONER_TOKEN.",
        ),
    ] = "127.0.0.1:50051",
    tls_cert: Annotated[Path | None, option("FILE", "The certificate, as PEM.")] = None,
    tls_key: Annotated[Path | None, option("FILE", "Its private key.")] = None,
    max_clients: Annotated[int, option("N", "Default: 8.")] = 8,
    max_message: Annotated[
        str, option("SIZE", "The largest message taken. Default: 256MB.")
    ] = "256MB",
    save_to: Annotated[
        Path, option("FOLDER", "Where trained tails go. Default: partitioner-tails.")
    ] = Path("partitioner-tails"),
    max_saved: Annotated[
        str | None,
        option("SIZE", "Refuse training that could pass this. Default: 10GB, or 2 tails a client."),
    ] = None,
    metrics: Annotated[
        str | None, option("[HOST:]PORT", "Answer Prometheus there. Default: nowhere.")
    ] = None,
    health: Annotated[
        str | None, option("[HOST:]PORT", "Also answer health checks there, without TLS.")
    ] = None,
    codec: OwnCodecs = None,
) -> None:
    """Run the tail of any cut of one model, until interrupted.

    Example: partitioner serve alexnet --listen 127.0.0.1:50051
    """
    from partitioner import wire

    wire.server_credentials(listen, wire.find_token(None), tls_cert, tls_key)
    from partitioner.runtime import Server
    from partitioner.workloads import import_codec

    with (
        showing_log(),
        Server(
            built.workload(model),
            codecs=map(import_codec, codec or ()),
            listen=listen,
            tls_cert=tls_cert,
            tls_key=tls_key,
            max_clients=max_clients,
            max_message=max_message,
            save_to=save_to,
            max_saved=max_saved,
            metrics=metrics,
            health=health,
            **vars(machine),
        ) as server,
    ):
        # These stay caught while tails are saved, so that a second Ctrl-C loses nothing.
        stopping = threading.Event()
        for number in signal.Signals:
            under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
            if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and not under_nohup:
                signal.signal(number, lambda *_: stopping.set())
        print(f"Serving {model} on {server.address}.", flush=True)
        server.compute_until(stopping)


def link(
    address: Annotated[str, Argument(metavar="HOST:PORT", help="A running server.")],
    tls_ca: TlsAuthority = None,
    output: OptionalOutput = None,
) -> None:
    """Measure the link to a running server.

    Example: partitioner link 127.0.0.1:50051 -o lab.json
    """
    from partitioner.wire import measure_link

    if output:
        check_replaceable(output, Link)
    result = measure_link(address, tls_ca=tls_ca)
    say(result.describe())
    if output:
        result.save(output)
        say(f"Wrote {output}. Plan with --link {output}.")


def verify(
    device: DeviceProfile,
    server: ServerProfile,
    model: Annotated[str, option("MODEL", "The model that was profiled.", "--model")],
    built: ModelOptions,
    link: LinkOptions,
    planning: PlanningOptions,
    remote: Annotated[
        str | None,
        option("HOST:PORT", "A running server. Default: start one here, and emulate the link."),
    ] = None,
    tls_ca: TlsAuthority = None,
    cuts: Annotated[
        int | None, option("N", "Cuts to run beside the best and the baselines. Default: 3.")
    ] = None,
    every: Every = False,
    repeats: Annotated[
        int | None, option("N", "Timed steps for each cut. Default: 3 to 15, by their length.")
    ] = None,
    data: Annotated[
        str | None, option("DATA", "Run on these samples, as calibrate takes them.", "--data")
    ] = None,
    codec: OwnCodecs = None,
    uplink_rates: Annotated[
        Path | None, option("FILE", "In place of a link: replay this uplink over time.", "--trace")
    ] = None,
    downlink_rates: DownlinkRates = None,
    start: Annotated[str | None, option("TIME", "Where in the trace to begin. Default: 0.")] = None,
    duration: Annotated[
        str | None, option("TIME", "How much of it to replay. Default: up to 60s.")
    ] = None,
    as_json: Json = False,
    output: OptionalOutput = None,
) -> None:
    """Run cuts for real, and check the prediction.

    Example: partitioner verify cpu.json cpu.json --uplink 100Mbps --model alexnet
    """
    if output:
        check_replaceable(output, Replay if uplink_rates else Verification)
    question: dict[str, Any] = planning.profiles(device, server) | planning.keywords()
    question |= {"model": model, "model_options": built.keywords(), "data": data}
    question |= {"codecs": codec or (), "remote": remote, "tls_ca": tls_ca, "progress": True}
    from partitioner import reporting

    result: Replay | Verification
    if uplink_rates:
        unused = (link.link, link.uplink, link.downlink, cuts, repeats)
        if every or any(given is not None for given in unused):
            raise PartitionerError(
                "--trace gives the rates, and runs its own three clients. It "
                "takes no other rate, and no --cuts, --all or --repeats."
            )
        from partitioner.importers import import_trace
        from partitioner.verification import verify_trace

        result = verify_trace(
            **question,
            uplink=import_trace(uplink_rates),
            downlink=import_trace(downlink_rates) if downlink_rates else None,
            rtt=link.rtt or 0,
            radio=parse_radio(link.radio),
            start=start or 0,
            duration=duration,
        )
        table = reporting.replay_table(result)
        lines = [reporting.replay_line(result)]
    else:
        if downlink_rates or start or duration:
            raise PartitionerError("--downlink-trace, --start and --duration need a --trace.")
        question |= {"link": link.one(), "repeats": repeats}
        if every or cuts is not None:
            question["cuts"] = None if every else cuts
        from partitioner import verification

        result = verification.verify(**question)
        table = reporting.verification_table(result)
        lines = reporting.verification_lines(result)
    if output:
        result.save(output)
    if as_json:
        return say_json(result)
    return say(table.caption, table, "", *lines)
