"""Streams and micro-batches, run for real. Every input is private, and only true splits count.

`streams` and `steps` have a device without AVX. `codecs` has that of `slow_device`. With
`namespaces` first, the link is two network namespaces. Further arguments choose the models.
"""

import csv
import functools
import itertools
import math
import statistics
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import compression
import numpy as np
import torch
import training
from common import DATA, OUTPUT, heading, in_turns, row
from slow_device import SLOWNESS, slowed
from testbed import (
    ACCESS,
    both_profiles,
    linked,
    serving,
    start,
)

import partitioner as pt

MODELS = Path(__file__).with_name("overlap_models.py")
# Each one's batch, and the smaller sizes that are profiled.
TRAINED = {"cifar": (128, [8, 32]), "resnet18": (16, [1, 2, 4]), "vit_tiny": (8, [1, 2])}
# A layer in the middle, which stays on the server so that every plan is a true split.
PINNED = {"cifar": "4", "resnet18": "layer3", "vit_tiny": "blocks.6"}
RADIOS = [pt.Link.preset("4g"), pt.Link.preset("wifi")]
STREAM_S = 3.0


def chosen(names):
    return [name for name in names if name in sys.argv] or list(names)


def frame_s(remote, frames, plan):
    """The mean time between outputs once the pipeline is full, and the busier machine's time."""
    filling = 4 + round(plan.total_s / plan.step_s)
    count = max(10, round(STREAM_S / plan.step_s))
    with closing(remote.map(itertools.cycle(frames))) as outputs:
        wanted = itertools.islice(outputs, filling + count + 1)
        times_s, calls = zip(
            *[(time.perf_counter(), remote.last_call) for _ in wanted], strict=True
        )
    computing_s = np.mean([(own.device_s + own.packing_s, own.server_s) for own in calls], axis=0)
    return (times_s[-1] - times_s[filling]) / count, computing_s.max()


@contextmanager
def clients(address, source, batch, plans):
    with ExitStack() as stack:
        remotes = []
        for plan in plans:
            work = pt.workload(source, batch=batch)
            remotes.append(stack.enter_context(pt.connect(address, work, at=plan, **ACCESS)))
        yield remotes


def pretrained(name):
    """The model's name, its calibration, and some frames that the calibration has not seen."""
    source, normalization = compression.MODELS[name]
    work = pt.workload(source, batch=1)
    work.model.eval()
    seen = list(compression.photos(range(250), *normalization))
    calibration, _ = compression.calibrated(name, work, seen)
    photos = compression.photos(range(250, 270), *normalization)
    return source, calibration, [dict.fromkeys(work.kwargs, x) or x for x in photos]


def call(remote, frames):
    frame = next(frames)
    return remote(**frame) if isinstance(frame, dict) else remote(frame)


def streams():
    columns = ["Model", "Link", "Plan", "Slowest part", "Planned, ms", "Stream, ms", "Error"]
    heading("A stream's time for each frame", *columns, "Busier machine, ms", "Loop, ms")
    errors = []
    for name in chosen(compression.MODELS):
        source, calibration, frames = pretrained(name)
        with serving(source, "--batch=1") as (address, _):
            profiles = both_profiles(source, 1, "inference")
            fast = [pt.Link(rate, rtt="10ms") for rate in ("50Mbps", "300Mbps")]
            for wanted in (*RADIOS, *fast):
                with linked(address, wanted) as (target, link):
                    options = {} if wanted in fast else {"calibration": calibration}
                    plan = pt.plan(
                        *profiles, link, objective="throughput", private="input", **options
                    )
                    if not plan.is_split:
                        continue
                    with clients(target, source, 1, [plan]) as (remote,):
                        measured_s, busier_s = frame_s(remote, frames, plan)
                        (loop_s,) = in_turns([functools.partial(call, remote, iter(frames))], 5)
                errors.append(abs(plan.step_s / measured_s - 1))
                parts = {"device": plan.device_s, "link": plan.up_s, "server": plan.server_s}
                row(
                    *(name, describe(wanted), plan.label, max(parts, key=parts.get)),
                    *(f"{1e3 * plan.step_s:.1f}", f"{1e3 * measured_s:.1f}"),
                    *(f"{plan.step_s / measured_s - 1:+.1%}", f"{1e3 * busier_s:.1f}"),
                    f"{1e3 * loop_s:.0f}",
                )
    summarize(errors)


def describe(link):
    return link.name or f"{link.uplink_bps / 1e6:.0f} Mbit/s"


def summarize(errors):
    median = statistics.median(errors)
    over = sum(error > 0.1 for error in errors)
    print(
        f"\nError: median {median:.1%}, worst {max(errors):.1%}; {over} of {len(errors)} over 10%."
    )


def steps_s(remotes, batches, rounds):
    """Each client's median step. The weights stay as they are."""

    def step(remote, own):
        images, labels = next(own)
        remote.step(images, labels=labels, lr=0.0)

    return in_turns([functools.partial(step, r, itertools.cycle(batches)) for r in remotes], rounds)


def comparable_link(planner):
    """The one at which the best sequential plan's transfer is nearest to its computing."""

    def imbalance(link):
        plan = planner.plan(link)
        return abs(math.log(plan.transfer_s / (plan.device_s + plan.server_s)))

    rates_mbps = (round(10 * 1.1**step) for step in range(50))
    return min((pt.Link(rate * 1e6, rtt="10ms") for rate in rates_mbps), key=imbalance)


def steps():
    columns = ["Model", "Private", "Link", "Plan", "Planned, ms", "Measured, ms", "Error"]
    heading("A training step", *columns, "Best sequential, ms", "Speed-up", "Device, ms")
    errors, gains = [], []
    for name in chosen(TRAINED):
        source = f"{MODELS}:{name}"
        batch, smaller = (8, [1, 2]) if name == "resnet18" else TRAINED[name]
        work = pt.workload(source, batch=batch)
        with serving(source, f"--batch={batch}") as (address, _):
            profiles = both_profiles(source, batch, "training", smaller)
            shared = {"batch_size": batch, "pin": {PINNED[name]: "server"}}
            wanted = comparable_link(pt.Planner(*profiles, private="input", **shared))
            for private in (["input"], ["input", "labels"]):
                with linked(address, wanted) as (target, link):
                    options = {"private": private, **shared}
                    plans = [
                        pt.plan(*profiles, link, micro_batches=n, **options) for n in ("auto", 1)
                    ]
                    assert all(plan.is_split for plan in plans)
                    with clients(target, source, batch, plans) as remotes:
                        own_s, plain_s = steps_s(remotes, [(*work.args, work.labels)], 3)
                errors.append(abs(plans[0].total_s / own_s - 1))
                gains.append(plain_s / own_s)
                row(
                    *(name, " and ".join(private), describe(wanted), plans[0].label),
                    *(f"{1e3 * plans[0].total_s:.0f}", f"{1e3 * own_s:.0f}"),
                    f"{plans[0].total_s / own_s - 1:+.1%}",
                    *(
                        f"{1e3 * plain_s:.0f} ({plans[1].total_s / plain_s - 1:+.1%})",
                        f"{gains[-1]:.2f}×",
                        f"{1e3 * plans[1].baselines.all_device_s:.0f}",
                    ),
                )
    summarize(errors)
    print(f"Speed-up, geometric mean: {statistics.geometric_mean(gains):.2f}×")


def training_data(name, batch):
    if name == "cifar":
        images, labels = training.read("train")
        chosen = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[
            : 18 * batch
        ]
        images, labels = images[chosen], labels[chosen]
    else:
        images = torch.cat(list(compression.photos(range(17 * batch), *compression.IMAGENET)))
        with (DATA / "photos/photos.csv").open(encoding="utf-8") as table:
            labels = torch.tensor([int(own["label"]) for own in csv.DictReader(table)])
    return list(zip(images.split(batch), labels.split(batch), strict=False))


def calibrated_for_training(name, work, batches):
    path = OUTPUT / f"{name}-training.json"
    if not path.exists():
        cuts = {"cifar": ["1", "3"], "resnet18": ["maxpool"]}[name]
        pt.calibrate(work, batches, mode="training", cuts=cuts, device="cpu", save_to=path)
    return pt.load(path)


def codecs():
    columns = ["Model", "Mode", "Link", "Plan", "Planned, ms", "Measured, ms"]
    heading("Codecs and overlap together", *columns, "Uncompressed and sequential, ms", "Speed-up")
    gains = {"stream": [], "training": []}

    def add(name, mode, wanted, plan, own_s, plain_s):
        assert plan.is_split
        gains[mode].append(plain_s / own_s)
        times = (f"{1e3 * time_s:.0f}" for time_s in (plan.value, own_s, plain_s))
        row(name, mode, describe(wanted), plan.label, *times, f"{plain_s / own_s:.2f}×")

    for name in chosen(compression.MODELS):
        source, calibration, frames = pretrained(name)
        with serving(source, "--batch=1") as (address, _):
            server = pt.profile(pt.workload(source, batch=1), mode="inference", budget=3)
            for wanted in RADIOS:
                with linked(address, wanted) as (target, link):
                    ask = functools.partial(pt.plan, server.scaled(SLOWNESS), server, link)
                    plan = ask(private="input", objective="throughput", calibration=calibration)
                    with (
                        clients(target, source, 1, [plan, ask(private="input")]) as (own, plain),
                        slowed(),
                    ):
                        own_s, _ = frame_s(own, frames, plan)
                        (plain_s,) = in_turns([functools.partial(call, plain, iter(frames))], 3)
                add(name, "stream", wanted, plan, own_s, plain_s)
    for name in chosen(["cifar", "resnet18"]):
        source = f"{MODELS}:{name}"
        batch, smaller = TRAINED[name]
        *seen, unseen = training_data(name, batch)
        calibration = calibrated_for_training(name, pt.workload(source), seen)
        with serving(source) as (address, _):
            server = pt.profile(pt.workload(source), batch_sizes=[*smaller, batch], budget=3)
            for wanted in RADIOS:
                with linked(address, wanted) as (target, link):
                    ask = functools.partial(pt.plan, server.scaled(SLOWNESS), server, link)
                    options = {"private": "input", "batch_size": batch}
                    plan = ask(micro_batches="auto", calibration=calibration, **options)
                    with (
                        clients(target, source, batch, [plan, ask(**options)]) as remotes,
                        slowed(),
                    ):
                        own_s, plain_s = steps_s(remotes, [unseen], 1)
                add(name, "training", wanted, plan, own_s, plain_s)
    print()
    for mode, own in (*gains.items(), ("both", [*gains["stream"], *gains["training"]])):
        print(f"Speed-up, geometric mean, {mode}: {statistics.geometric_mean(own):.2f}×")


if __name__ == "__main__":
    start({streams: True, steps: True, codecs: False})
