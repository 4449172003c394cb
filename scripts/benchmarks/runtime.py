"""Splits run for real: predictions, throughput, the cost of a call, and the server's memory.

The device and the server have one thread each, so that two cores are enough. The device is really
the slower one: its libraries may not use AVX. With `crowded` the server takes every core.

With `namespaces` the link is two network namespaces joined under `tc tbf`. That needs root,
iproute2, iperf3 and openssl. Further arguments choose the workloads, or `wire` for none.
"""

import itertools
import json
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import torch
from common import MODES, WORKLOADS, heading, in_turns, median_s, row
from testbed import (
    ACCESS,
    IN_NAMESPACE,
    SERVER_HOST,
    SERVER_SPACE,
    WEAK,
    background,
    both_profiles,
    in_namespaces,
    run,
    serving,
    shape,
    weaken,
)
from torch import nn

import partitioner as pt
from partitioner.wire import PacedLink

RATES_MBPS = (5, 50, 500)


def tiny():
    return pt.Workload(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).eval(), torch.ones(1, 8))


def large():
    """16 MB go up, and next to nothing is computed or comes back."""

    class First(nn.Module):
        def forward(self, x):
            return x[:, :1] + 1

    return pt.Workload(nn.Sequential(nn.Identity(), First()).eval(), torch.randn(1, 4_000_000))


def predictions(names):
    heading(
        "Predicted against measured step",
        "Model",
        "Mode",
        "Mbit/s",
        "Median error",
        "Worst error",
        "All on the device",
        "Chosen cut",
        "Slower than fastest",
    )
    errors, regrets, links = [], [], {}
    for name in names:
        options = {"batch": 2 if name.startswith("preact") else 1}
        with ExitStack() as stack:
            address, _ = stack.enter_context(serving(name, f"--batch={options['batch']}"))
            for mode, rate in itertools.product(MODES, RATES_MBPS):
                if rate == RATES_MBPS[0]:
                    profiles = both_profiles(name, options["batch"], mode)
                if IN_NAMESPACE:
                    shape(rate)
                    remote = address
                    link = links[rate] = links.get(rate) or pt.measure_link(remote, **ACCESS)
                else:
                    link = pt.Link(rate * 1e6, rtt="10ms")
                    remote = stack.enter_context(
                        closing(PacedLink(int(address.split(":")[1]), link))
                    ).address
                effort = {"cuts": 1, "repeats": 3} if rate == RATES_MBPS[0] else {"cuts": 2}
                result = pt.verify(
                    *profiles,
                    link,
                    model=name,
                    model_options=options,
                    remote=remote,
                    **effort,
                    **ACCESS,
                )
                errors += [abs(cut.error) for cut in result.cuts]
                regrets.append(result.regret)
                worst = max(result.cuts, key=lambda cut: abs(cut.error))
                chosen = next(cut.name for cut in result.cuts if cut.chosen)
                row(
                    name,
                    mode,
                    rate,
                    f"{result.median_error:.1%}",
                    f"{worst.error:+.1%} ({worst.name})",
                    f"{result.cuts[-1].error:+.1%}",
                    chosen,
                    f"{result.regret:.1%}",
                )
    if errors:
        print(
            f"\n{len(errors)} cuts: median {np.median(errors):.1%}, worst {max(errors):.1%}, "
            f"{sum(e > 0.15 for e in errors)} over 15%. Chosen cut: at most {max(regrets):.1%} "
            f"slower, {sum(r > 0.02 for r in regrets)} of {len(regrets)} over 2%."
        )


def iperf_bps():
    command = f"ip netns exec {SERVER_SPACE} iperf3 --server --one-off --bind {SERVER_HOST}"
    with background(*command.split()):
        time.sleep(0.5)
        result = json.loads(run(f"iperf3 --client {SERVER_HOST} --time 4 --json").stdout)
    return result["end"]["sum_received"]["bits_per_second"]


def throughput():
    heading(
        "A call with a 16 MB tensor",
        "Link, Mbit/s",
        "Tensor, Mbit/s",
        "Of iperf3" if IN_NAMESPACE else "Of the paced rate",
    )
    work = pt.workload(f"{__file__}:large")
    with serving(f"{__file__}:large") as (address, _):
        for rate in (50, 200, 500):
            with ExitStack() as stack:
                if IN_NAMESPACE:
                    shape(rate)
                    reference_bps, target = iperf_bps(), address
                else:
                    paced = PacedLink(
                        int(address.split(":")[1]), pt.Link(reference_bps := rate * 1e6)
                    )
                    target = stack.enter_context(closing(paced)).address
                remote = stack.enter_context(pt.connect(target, work, at="0", **ACCESS))
                rate_bps = 8 * work.args[0].nbytes / median_s(lambda r=remote: r(*work.args), 3, 1)
                row(rate, f"{rate_bps / 1e6:.0f}", f"{rate_bps / reference_bps:.1%}")


def calls():
    work = pt.workload(f"{__file__}:tiny")
    with (
        serving(f"{__file__}:tiny") as (address, process),
        pt.connect(address, work, at="0") as remote,
    ):
        with torch.no_grad():
            remote_s, local_s = in_turns(
                [lambda: remote(*work.args), lambda: work.model(*work.args)], 1000
            )
        print(f"\nA tiny call on loopback: {1e3 * (remote_s - local_s):.2f} ms over the compute.")
        with pt.connect(
            address, pt.workload(f"{__file__}:tiny"), at="0", mode="training"
        ) as trainer:
            sizes_mb = []
            for _ in range(6):
                for _ in range(1000):
                    remote(*work.args), trainer.step(*work.args)
                status = Path(f"/proc/{process}/status").read_text()
                sizes_mb.append(int(status.partition("VmRSS:")[2].split()[0]) / 1e3)
            trainer.fetch()
    print("The server's memory every 2,000 requests, MB:", *(f"{size:.1f}" for size in sizes_mb))


if __name__ == "__main__":
    if sys.argv[1:2] == ["namespaces"]:
        in_namespaces(sys.argv[2:], WEAK)
    else:
        weaken()
        chosen = [word for word in sys.argv[1:] if word != "crowded"]
        if chosen in ([], ["wire"]):
            throughput()
            if not IN_NAMESPACE:
                calls()
        predictions([name for name in chosen or WORKLOADS if name != "wire"])
