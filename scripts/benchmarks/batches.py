"""How well a profile of a few batch sizes prices the sizes between them.

The held-out sizes are measured in the same turns as the kept ones, and then taken out of the
profile. So the error is the interpolation's, and not the drift between two runs of the machine.
With models as arguments, only those are run.
"""

import statistics
import sys

import numpy as np
from common import MODES, heading, row

import partitioner as pt
from partitioner.core.profile import combine

# Each model's kept sizes, and its held-out ones.
CASES = [
    ("alexnet", [1, 8, 32], [4, 16]),
    ("mlp-resnet", [1, 8, 32], [4, 16]),
    ("residual-learning", [1, 4, 12], [2, 8]),
    ("preact-resnet56", [1, 8, 32], [4, 16]),
    ("resnet18", [1, 4, 12], [2, 8]),
]
SAMPLES = 5
# A head that takes less than this share of the step is mostly noise, and decides no plan.
LEAST_SHARE = 0.05


def heads_s(profile):
    return np.cumsum([timing.in_head_s for timing in profile.timings])


def peak_bytes(profile):
    everything = profile.graph.nodes[-1].name
    return pt.plan(profile, profile, "wifi", at=everything).device_memory_bytes


heading(
    "A batch size that was not profiled, predicted against measured",
    *("Model", "Mode", "Profiled", "Batch", "Measured, ms", "Step", "Heads, median", "Memory"),
)
step_errors = []
head_errors = []
for name, kept, held_out in (case for case in CASES if case[0] in sys.argv or not sys.argv[1:]):
    work = pt.workload(name)
    for mode in MODES:
        measured = pt.profile(
            work,
            mode=mode,
            batch_sizes=kept + held_out,
            repeats=SAMPLES,
            warmup=1,
            device="cpu",
            threads=1,
            progress=False,
        )
        profile = combine([measured.at_batch(size) for size in kept], kept[-1])
        for size in held_out:
            real = measured.at_batch(size)
            predicted = profile.at_batch(size)
            assert predicted.graph.tensors == real.graph.tensors
            real_s = heads_s(real)
            errors = (heads_s(predicted) / real_s - 1)[real_s > LEAST_SHARE * real_s[-1]]
            step_errors.append(predicted.total_s / real.total_s - 1)
            head_errors.append(np.median(np.abs(errors)))
            row(
                name,
                mode,
                ", ".join(map(str, kept)),
                size,
                f"{1e3 * real.total_s:.1f}",
                f"{step_errors[-1]:+.1%}",
                f"{head_errors[-1]:.1%}",
                f"{peak_bytes(predicted) / peak_bytes(real) - 1:+.1%}",
            )
sizes = np.abs(step_errors)
print(f"\nA step: median error {statistics.median(sizes):.1%}, and at worst {sizes.max():.1%}.")
print(f"The heads at every node: median error {statistics.median(head_errors):.1%}.")
