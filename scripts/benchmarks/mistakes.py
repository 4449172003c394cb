"""Five ways to mistime a model, each beside the right figure."""

import subprocess
import sys
import time

import numpy as np
import torch
from common import heading, in_turns, row, seconds, whole_step
from torch import nn

import partitioner as pt
from partitioner.reporting.breakdown import cut_table
from partitioner.reporting.findings import findings_of

TICK_S = 0.0156
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def ms(duration_s):
    return f"{1e3 * duration_s:.1f}"


def phases_s(profile):
    return profile.to_frame()[["forward_s", "backward_s", "update_s"]].sum().tolist()


def alexnet():
    """No warm-up, a random gradient made inside the timed region, and a clock that ticks."""
    work = pt.workload("alexnet")
    model = work.model
    layers = [*model.features, model.avgpool, nn.Flatten(), *model.classifier]
    ends = (2, 3, 5, 6, 8, 10, 12, 13, 14, 15, 16, 18, 19, 21, 22)
    naive_s = []
    for end in ends:
        prefix = nn.Sequential(*layers[:end])
        optimizer = torch.optim.SGD(prefix.parameters(), lr=0.0, momentum=0.9)
        start = time.perf_counter() // TICK_S
        output = prefix(*work.args)
        output.backward(torch.randn(output.shape))
        optimizer.step()
        optimizer.zero_grad()
        naive_s.append((time.perf_counter() // TICK_S - start) * TICK_S)
    rows = cut_table(pt.profile(work, device="cpu")).data
    heading("alexnet", "Cut after", "Each prefix once, ms", "`show`, ms", "Spread, ms")
    for end, time_s in zip(ends, naive_s, strict=True):
        row(
            rows[end - 1]["cut"],
            ms(time_s),
            ms(rows[end - 1]["head_s"]),
            ms(rows[end - 1]["spread_s"]),
        )


def residual_learning():
    work = pt.workload("residual-learning")
    step = whole_step(work, True)
    epoch_s = seconds(lambda: [step() for _ in range(50)])
    profile = pt.profile(work, device="cpu")
    heading("residual-learning", "A loop of 50 batches, ms", "Forward", "Backward", "Update")
    row(ms(epoch_s), *map(ms, phases_s(profile)))
    for at in ("units.0.add", "units.1.conv3"):
        plan = pt.plan(profile, profile, "wifi", at=at)
        print(f"At {at}: {', '.join(f'{c.tensor} {c.size_bytes} B' for c in plan.crossing)}")


def siamese():
    """The host's clock with no synchronization, around a first call."""
    work = pt.workload("siamese")
    model, images = work.model.to(DEVICE), [image.to(DEVICE) for image in work.args]
    losses = []
    forward_s = seconds(lambda: losses.append(work.loss(model(*images), work.labels.to(DEVICE))))
    backward_s = seconds(lambda: losses[0].backward() or losses[0].item())
    steady = phases_s(pt.profile(work, device=DEVICE))
    heading(f"siamese, on {DEVICE}", "Method", "Forward, ms", "Backward, ms", "Ratio")
    for name, (forward, backward) in (
        ("First call, host clock", (forward_s, backward_s)),
        ("`profile`", steady[:2]),
    ):
        row(name, ms(forward), ms(backward), f"{backward / forward:.1f}")


def mlp_resnet():
    profile = pt.profile(pt.workload("mlp-resnet"), mode="inference", device=DEVICE)
    heading(f"mlp-resnet, on {DEVICE}", "Node", "First run, ms", "Steady, ms")
    for own in [own for own in profile.rows() if own["kind"] == "Linear"][:3]:
        row(own["node"], ms(own["first_s"]), ms(own["forward_s"]))


def preact_resnet56():
    works = [pt.workload(f"preact-resnet56{v}", batch=16) for v in ("", "-masked", "-multiply")]
    steps_s = in_turns([whole_step(work, True) for work in works], 5)
    heading(
        "preact-resnet56, batch 16", "ReLU", "Step, ms", "ReLU forward, ms", "ReLU backward, ms"
    )
    remarks = []
    for work, step_s in zip(works, steps_s, strict=True):
        profile = pt.profile(work, repeats=5, device="cpu")
        relus = [
            (own["forward_s"], own["backward_s"]) for own in profile.rows() if "relu" in own["node"]
        ]
        row(work.name, ms(step_s), *map(ms, np.sum(relus, axis=0)))
        remarks += [f"{work.name}: {line}" for line in findings_of(profile) if "proportion" in line]
    print(*remarks, sep="\n")


CASES = {f.__name__: f for f in (alexnet, residual_learning, siamese, mlp_resnet, preact_resnet56)}
if sys.argv[1:]:
    CASES[sys.argv[1]]()
else:
    # A first run is only a first run in a new process.
    for case in CASES:
        subprocess.run([sys.executable, __file__, case], check=True)
