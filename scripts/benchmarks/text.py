"""DistilGPT-2, calibrated on some windows of the shared text, and run on others."""

import numpy as np
import torch
from common import DATA, heading, row

import partitioner as pt
from partitioner.workloads import calls_in

CUTS = ["transformer.h.0", "transformer.h.3"]
# Of 128 tokens each.
WINDOWS = 32


def main():
    torch.set_num_threads(1)
    work = pt.workload("hf:distilbert/distilgpt2")
    windows = [call.kwargs for call in calls_in(work, DATA / "wikitext-2-test.txt")]
    seen, unseen = windows[:WINDOWS], windows[-WINDOWS:]
    calibration = pt.calibrate(work, seen, cuts=CUTS, samples=WINDOWS, device="cpu")
    print(calibration.to_frame().to_string())
    profile = pt.profile(work, mode="inference", repeats=3, device="cpu")
    with torch.no_grad():
        answers = [work.model(**window).logits.argmax(-1) for window in unseen]
    columns = ["Cut after", "Codec", "Sent, kB", "Times smaller", "Calibrated change", "Unseen"]
    heading("Next tokens changed", *columns)
    with pt.Server(work, device="cpu") as server:
        for cut in CUTS:
            plan = pt.plan(profile, profile, "3g", calibration=calibration, at=cut)
            plain_bytes = pt.plan(profile, profile, "3g", at=cut).up_bytes
            results = []
            with pt.connect(
                server.address, pt.workload("hf:distilbert/distilgpt2"), at=plan
            ) as remote:
                for window, expected in zip(unseen, answers, strict=True):
                    changed = remote(**window).logits.argmax(-1) != expected
                    results.append((changed.double().mean(), remote.last_call.up_bytes))
            change, sent_bytes = np.mean(results, axis=0)
            sizes = (f"{sent_bytes / 1e3:.0f}", f"{plain_bytes / sent_bytes:.1f}")
            row(cut, plan.codec, *sizes, f"{plan.change:.2%}", f"{change:.2%}")


if __name__ == "__main__":
    main()
