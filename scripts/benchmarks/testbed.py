"""A device and a server on one machine: two processes, or two network namespaces under `tc tbf`.

Each has one thread, so that two cores are enough. Namespaces need root, iproute2 and openssl,
and pretrained models that an earlier run has downloaded.
"""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch
from common import OUTPUT

import partitioner as pt
from partitioner.wire import PacedLink

DEVICE_SPACE, SERVER_SPACE, SERVER_HOST = "partitioner-device", "partitioner-server", "192.0.2.2"
IN_NAMESPACE = "BENCHMARK_FOLDER" in os.environ
FOLDER = Path(os.environ.get("BENCHMARK_FOLDER", "."))
ACCESS = {"tls_ca": FOLDER / "cert.pem"} if IN_NAMESPACE else {}
WEAK = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
}
STRONG = {name: value for name, value in os.environ.items() if name not in WEAK}
# A queue holds 50 ms or, as on a slow cellular link, at least this much.
_QUEUE_BYTES = 30_000
_MEASURED = {}
PARTITIONER = [sys.executable, "-m", "partitioner"]
SERVER_MACHINE = ["--device=cpu", *["--threads=1"] * ("crowded" not in sys.argv)]


def weaken():
    """Make this process a device that really is the slower one: its libraries may not use AVX."""
    if not WEAK.keys() <= os.environ.keys():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | WEAK)


def run(command, **options):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True, **options)


@contextmanager
def background(*command):
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=STRONG
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serving(model, *options, port=0):
    folder = tempfile.TemporaryDirectory()
    command = [*PARTITIONER, "serve", model, *options, *SERVER_MACHINE, f"--save-to={folder.name}"]
    command.append(f"--listen={SERVER_HOST if IN_NAMESPACE else '127.0.0.1'}:{port}")
    if IN_NAMESPACE:
        tls = [f"--tls-cert={FOLDER}/cert.pem", f"--tls-key={FOLDER}/key.pem"]
        command = ["ip", "netns", "exec", SERVER_SPACE, *command, *tls]
    with folder, background(*command) as process:
        yield process.stdout.readline().split()[-1].rstrip("."), process.pid


def shaping(way, rate_mbps):
    """The namespace that sends up (0) or down (1), and the `tc` command that sets its rate."""
    burst = max(3100, round(rate_mbps * 125))
    limit = burst + max(_QUEUE_BYTES, round(rate_mbps * 1e6 / 8 * 0.05))
    command = f"qdisc replace dev wire root tbf rate {rate_mbps}mbit burst {burst} limit {limit}"
    return (DEVICE_SPACE, SERVER_SPACE)[way], command


def shape(up_mbps, down_mbps=None):
    for way, rate_mbps in enumerate((up_mbps, down_mbps or up_mbps)):
        run("tc -n {} {}".format(*shaping(way, rate_mbps)))


@contextmanager
def linked(address, link):
    """An address that leads to the server over `link`, and the link to plan with.

    Between namespaces that is the one that `partitioner link` measures, and it has no delay.
    """
    if IN_NAMESPACE:
        shape(link.uplink_bps / 1e6, link.downlink_bps / 1e6)
        if link not in _MEASURED:
            _MEASURED[link] = pt.measure_link(address, **ACCESS)
        yield address, _MEASURED[link]
    else:
        with closing(PacedLink(address, link)) as paced:
            yield paced.address, link


def both_profiles(name, batch, mode, smaller=()):
    """This process's, and the server's. `smaller` are further batch sizes."""
    work = pt.workload(name, batch=batch)
    sizes = [*smaller, batch]
    several = sizes if smaller else None
    device = pt.profile(work, mode=mode, batch_sizes=several, device="cpu", threads=1, budget=3)
    with tempfile.TemporaryDirectory() as folder:
        options = [
            f"--batch={','.join(map(str, sizes))}",
            f"--mode={mode}",
            "--budget=3s",
            *SERVER_MACHINE,
        ]
        command = [*PARTITIONER, "profile", name, *options, "-o", path := f"{folder}/server.json"]
        subprocess.run(command, env=STRONG, check=True, capture_output=True)
        return device, pt.load(path)


def in_namespaces(arguments, environment):
    """Run this benchmark again, in the device's namespace."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        run(
            "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj "
            f"/CN=server -addext subjectAltName=IP:{SERVER_HOST}",
            cwd=folder,
        )
        for space in (DEVICE_SPACE, SERVER_SPACE):
            run(f"ip netns add {space}")
            stack.callback(run, f"ip netns delete {space}")
        run(f"ip -n {DEVICE_SPACE} link add wire type veth peer name wire netns {SERVER_SPACE}")
        for space, host in ((DEVICE_SPACE, "192.0.2.1"), (SERVER_SPACE, SERVER_HOST)):
            for command in (
                f"address add {host}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                run(f"ip -n {space} {command}")
        settings = {"BENCHMARK_FOLDER": folder, "PARTITIONER_TOKEN": secrets.token_hex(16)}
        settings["HF_HUB_OFFLINE"] = "1"  # The namespaces reach only each other.
        command = ["ip", "netns", "exec", DEVICE_SPACE, sys.executable, sys.argv[0], *arguments]
        subprocess.run(command, env=os.environ | settings | environment, check=True)


def start(sections):
    """Run the section that the arguments name. Each is a function, with whether it has no AVX."""
    section = next((own for own in sections if own.__name__ in sys.argv), None)
    if section is None:
        sys.exit(f"Name one of: {', '.join(own.__name__ for own in sections)}.")
    if sys.argv[1] == "namespaces":
        return in_namespaces(sys.argv[2:], WEAK if sections[section] else {})
    if sections[section]:
        weaken()
    torch.set_num_threads(1)
    OUTPUT.mkdir(exist_ok=True)
    return section()
