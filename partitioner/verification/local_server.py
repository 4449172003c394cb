"""A server in a process of its own on this machine, for `verify`."""

import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import msgspec

from partitioner.core.errors import PartitionerError
from partitioner.core.link import Link
from partitioner.core.profile import Machine
from partitioner.wire import PacedLink

MOST_CLIENTS = 32


class Recipe(msgspec.Struct):
    """The arguments of `workload`, and those of `Server`."""

    model: str
    options: dict[str, Any]
    codecs: list[str]
    server: dict[str, Any]


@contextmanager
def emulated(
    model: str,
    options: Mapping[str, Any],
    codecs: Sequence[str],
    machine: Machine,
    link: Link,
    token: str,
) -> Iterator[PacedLink]:
    """An emulated `link` to a new server that is set up like `machine`."""
    settings = {"device": machine.device, "threads": machine.threads, "max_message": "2GB"}
    settings["max_clients"] = MOST_CLIENTS
    with (
        tempfile.TemporaryDirectory() as folder,
        _started(model, options, codecs, save_to=folder, token=token, **settings) as address,
        closing(PacedLink(address, link)) as paced,
    ):
        yield paced


@contextmanager
def _started(
    model: str, options: Mapping[str, Any], codecs: Sequence[str], **server: Any
) -> Iterator[str]:
    """The address of a server on loopback, which ends with this block or with this process."""
    recipe = msgspec.json.encode(Recipe(model, dict(options), list(codecs), server), enc_hook=str)
    command = [sys.executable, "-m", __name__]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors
        ) as process,
    ):
        assert process.stdin and process.stdout
        try:
            process.stdin.write(recipe + b"\n")
            process.stdin.flush()
            if not (address := process.stdout.readline().decode().strip()):
                errors.seek(0)
                last = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise PartitionerError(f"The local server did not start. {last}")
            yield address
        finally:
            process.kill()


def _serve() -> None:
    # The model's own code may print, and this process's output is for the address alone.
    answer = sys.stdout
    sys.stdout = sys.stderr
    from partitioner.runtime import Server
    from partitioner.workloads import import_codec, workload

    recipe = msgspec.json.decode(sys.stdin.readline(), type=Recipe)
    work = workload(recipe.model, **recipe.options)
    with Server(work, codecs=map(import_codec, recipe.codecs), **recipe.server) as server:
        print(server.address, file=answer, flush=True)
        orphaned = threading.Event()

        def watch() -> None:
            sys.stdin.read()
            orphaned.set()

        threading.Thread(target=watch, daemon=True).start()
        server.compute_until(orphaned)


if __name__ == "__main__":
    _serve()
