"""The commands that run a split."""

import signal
import threading
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from partitioner.cli.option_groups import option
from partitioner.cli.options import (
    DeviceProfile,
    Every,
    Json,
    LinkOptions,
    MachineOptions,
    Model,
    ModelOptions,
    OptionalOutput,
    PlanningOptions,
    ServerProfile,
)
from partitioner.cli.terminal import say, say_json, showing_log
from partitioner.core.files import check_replaceable
from partitioner.core.link import Link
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
        int, option("N", "Cuts to run beside the best and the baselines. Default: 3.")
    ] = 3,
    every: Every = False,
    repeats: Annotated[
        int | None, option("N", "Timed steps for each cut. Default: 3 to 15, by their length.")
    ] = None,
    data: Annotated[
        str | None, option("DATA", "Run on these samples, as calibrate takes them.", "--data")
    ] = None,
    codec: OwnCodecs = None,
    as_json: Json = False,
    output: OptionalOutput = None,
) -> None:
    """Run cuts for real, and check the prediction.

    Example: partitioner verify cpu.json cpu.json --uplink 100Mbps --model alexnet
    """
    if output:
        check_replaceable(output, Verification)
    question: dict[str, Any] = dict(planning.profiles(device, server), link=link.one())
    from partitioner import reporting, verification

    result = verification.verify(
        **question,
        model=model,
        model_options=built.keywords(),
        remote=remote,
        tls_ca=tls_ca,
        cuts=None if every else cuts,
        repeats=repeats,
        data=data,
        codecs=codec or (),
        progress=True,
        **planning.keywords(),
    )
    if output:
        result.save(output)
    if as_json:
        return say_json(result)
    table = reporting.verification_table(result)
    return say(table.caption, table, "", *reporting.verification_lines(result))
