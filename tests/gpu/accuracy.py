"""Print how far a folder of GPU profiles of the built-in workloads can be trusted.

Each profile's node times are set against its plain step, and its heads and tails against the
halves from `split`, timed alone. Times prove nothing on a busy machine, so this is no test.
A profile that calls itself noisy is first measured again, as its own warning advises.
Of a profile's several batch sizes, the workload's own is the one that is judged.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch

import partitioner as pt
from tests.splitting import split_quietly

CUTS = 3
RETRIES = 3
WARMUP_STEPS = 3
STEPS = 7


def step_s(half, inputs, finish):
    """The median step, as a user would write it. `finish` runs backward, and is None without."""
    parameters = list(half.parameters())
    optimizer = parameters and torch.optim.SGD(parameters, lr=0.0, momentum=0.9)
    times_s = []
    for _ in range(WARMUP_STEPS + STEPS):
        torch.cuda.synchronize()
        start_s = time.perf_counter()
        with torch.set_grad_enabled(finish is not None):
            output = half(*inputs)
        if finish:
            finish(output)
        if finish and optimizer:
            optimizer.step()
            optimizer.zero_grad()
        del output
        for tensor in inputs:
            tensor.grad = None
        torch.cuda.synchronize()
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s[WARMUP_STEPS:])


def halves_s(work, at, training):
    """Two rounds of the head alone and the tail alone, as two rows."""
    args = tuple(tensor.cuda() for tensor in work.args)
    labels = work.labels.cuda()
    head, tail = split_quietly(work.model.train(training).cuda(), args, at=at)
    with torch.set_grad_enabled(training):
        crossing = [t.detach().requires_grad_(t.requires_grad) for t in head(*args)]
    gradients = [torch.ones_like(t) / t.numel() for t in crossing if t.requires_grad]

    def from_crossing(output):
        torch.autograd.backward([t for t in output if t.requires_grad], gradients)

    def from_loss(output):
        work.loss(output, labels).backward()

    sides = [(head, args, from_crossing), (tail, crossing, from_loss)]
    return np.array(
        [
            [step_s(half, inputs, finish if training else None) for half, inputs, finish in sides]
            for _ in range(2)
        ]
    )


def steadied(path, work):
    """The profile in the file, which is replaced by a new one a few times while it is noisy."""
    profile = pt.load(path)
    for _ in range(RETRIES):
        if any(own.quality.is_noisy for own in (profile, *profile.other_sizes)):
            print(f"{path.stem} is noisy, and is measured again.")
            profile = pt.profile(
                work,
                mode=profile.mode,
                batch_sizes=profile.batch_sizes or None,
                device="cuda",
                repeats=profile.method.samples,
            )
            profile.save(path)
    return profile


def errors(profile, work):
    """At evenly spaced cuts: each half's error, and the gap between its two timings."""
    points = profile.graph.cut_points
    found = []
    gaps = []
    for k in range(CUTS):
        at = points[(2 * k + 1) * (len(points) - 1) // (2 * CUTS)].name
        plan = pt.plan(profile, profile, "wifi", at=at)
        timed_s = halves_s(work, at, profile.mode == "training")
        found.append(np.array([plan.device_s, plan.server_s]) / timed_s.mean(axis=0) - 1)
        gaps.append(timed_s[1] / timed_s[0] - 1)
    return np.array(found), np.array(gaps)


def main(folder):
    print(f"{'Profile':42} Step, ms  Spread  Nodes  {'Heads':17} Tails")
    sums = []
    halves = []
    repeats = []
    for path in sorted(Path(folder).glob("*.json")):
        recorded = pt.load(path)
        work = pt.workload(recorded.model, batch=recorded.method.batch_size)
        profile = steadied(path, work)
        quality = profile.quality
        sums.append(quality.sum_error)
        found, gaps = errors(profile, work)
        halves.append(found)
        repeats.append(gaps)
        heads, tails = (" ".join(f"{e:+5.0%}" for e in column) for column in found.T)
        print(
            f"{path.stem:42} {1e3 * quality.plain_step_s:8.2f} {quality.spread:7.1%} "
            f"{quality.sum_error:+6.1%} {heads} {tails}",
            flush=True,
        )
    summaries = {
        "Sum of nodes against a plain step": sums,
        "Predicted against timed halves": halves,
        "One timing of a half against another": repeats,
    }
    for title, found in summaries.items():
        median, high, most = np.percentile(np.abs(found), [50, 95, 100])
        print(f"{title}: median {median:.1%}, 95th percentile {high:.1%}, most {most:.1%}.")


if __name__ == "__main__":
    main(sys.argv[1])
