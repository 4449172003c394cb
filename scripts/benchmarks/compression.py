"""Pretrained models, calibrated on half of the shared photos, and run on the other half.

Calibrations are kept in `benchmark-output`, and used again; `calibrate` makes only those. Further
arguments choose the models.
"""

import itertools
import json
import statistics
import sys
import time
from contextlib import ExitStack

import numpy as np
import torch
from common import DATA, OUTPUT, heading, row, seconds
from msgspec import structs
from PIL import Image
from testbed import serving

import partitioner as pt

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
MODELS = {
    "resnet18": ("timm:resnet18.a1_in1k", IMAGENET),
    "resnet50": ("timm:resnet50.a1_in1k", IMAGENET),
    "vit": ("hf:google/vit-base-patch16-224", ((0.5,) * 3, (0.5,) * 3)),
}
LATE_CUTS = ["layer3", "layer4.0", "layer4"]
SLOWNESS = 20
TIMED_PHOTOS = 12


def photos(numbers, mean, deviation):
    """Each as a batch of one, resized with no crop, as the set's makers ask."""
    for number in numbers:
        with Image.open(DATA / f"photos/{number:03}.jpg") as image:
            pixels = np.array(image.convert("RGB").resize((224, 224), Image.BICUBIC))
        normalized = (torch.from_numpy(pixels) / 255 - torch.tensor(mean)) / torch.tensor(deviation)
        yield normalized.permute(2, 0, 1).contiguous()[None]


def call(model, work, photo):
    """Hugging Face's models take their example by keyword, and return the scores by name."""
    with torch.no_grad():
        output = model(**dict.fromkeys(work.kwargs, photo)) if work.kwargs else model(photo)
    return getattr(output, "logits", output)


def cpu_seconds(action):
    start_s = time.process_time()
    action()
    return time.process_time() - start_s


def calibrated(name, work, seen, **options):
    """The calibration, and how many plain passes over its data it took."""
    path = OUTPUT / f"{name}.json"
    cost = OUTPUT / f"{name}-passes.json"
    if not cost.exists():

        def pass_s():
            return 10 * cpu_seconds(lambda: [call(work.model, work, x) for x in seen[::10]])

        passes_s = [pass_s() for _ in range(3)][1:]
        path.unlink(missing_ok=True)
        spent_s = cpu_seconds(
            lambda: pt.calibrate(work, seen, save_to=path, device="cpu", **options)
        )
        passes_s += [pass_s() for _ in range(2)]
        cost.write_text(json.dumps(spent_s / statistics.median(passes_s)))
    return pt.load(path), json.loads(cost.read_text())


class Served:
    """One model with its server, and the photos that its calibration has not seen."""

    def __init__(self, source, work, address, unseen):
        self.source = source
        self.work = work
        self.address = address
        self.unseen = unseen
        self.answers = [int(call(work.model, work, photo).argmax()) for photo in unseen]
        self.tested = {}

    def test(self, plan):
        """The share of answers that changed, and the mean bytes sent."""
        if plan.label not in self.tested:
            with pt.connect(self.address, self.work, at=plan) as remote:
                results = [
                    (
                        int(call(remote, self.work, photo).argmax()) != answer,
                        remote.last_call.up_bytes,
                    )
                    for photo, answer in zip(self.unseen, self.answers, strict=True)
                ]
            self.tested[plan.label] = tuple(np.mean(results, axis=0))
        return self.tested[plan.label]

    def latencies_s(self, plans):
        """Each plan's median as it ran, and with the client's CPU time counted `SLOWNESS` times."""
        times_s = [[] for _ in plans]
        with ExitStack() as stack:
            remotes = []
            for plan in plans:
                work = pt.workload(self.source, batch=1) if remotes else self.work
                remote = pt.connect(self.address, work, at=plan, emulate=plan.link)
                remotes.append(stack.enter_context(remote))
            for photo in self.unseen[:: len(self.unseen) // (TIMED_PHOTOS + 1)]:
                for remote, own in zip(remotes, times_s, strict=True):
                    start_s = time.process_time()
                    wall_s = seconds(lambda r=remote, x=photo: call(r, self.work, x))
                    own.append((wall_s, wall_s + (SLOWNESS - 1) * (time.process_time() - start_s)))
        return np.median(np.array(times_s)[:, 1:], axis=1).T


def jpeg_plan(device, server, link, calibration):
    """The fastest JPEG within 1%, or else the one that changes least."""
    jpegs = [choice for choice in calibration.choices if choice.codec.startswith("jpeg")]
    least = min(choice.change.bound for choice in jpegs)
    only = structs.replace(calibration, choices=tuple(jpegs))
    planner = pt.Planner(device, server, calibration=only, max_change=max(0.01, least))
    return planner.plan(link, at="input")


def compare(name, served, profile, calibration):
    """One row for each link, with and without a private input."""
    device = profile.scaled(SLOWNESS)
    here = pt.Planner(profile, profile, calibration=calibration).problem
    for private, link in itertools.product(((), "input"), ("4g", "wifi")):
        plan = pt.plan(device, profile, link, calibration=calibration, private=private)
        plans = [plan, pt.plan(device, profile, link, private=private)]
        if not private:
            plans.append(jpeg_plan(device, profile, link, calibration))
        (as_run_s, *_), (own_s, plain_s, *jpeg_s) = served.latencies_s(plans)
        unscaled_s = here.price(here.candidate_of(plan), plan.link).total_s
        change, sent_bytes = served.test(plan) if plan.compression else (0.0, 0.0)
        floor_s = own_s - plan.up_s - plan.packing_s
        cells = [name, link, "yes" if private else "no", plan.label, f"{sent_bytes / 1e3:.0f}"]
        cells += [f"{1e3 * own_s:.0f}", f"{1e3 * plain_s:.0f}", f"{plain_s / own_s:.2f}×"]
        if jpeg_s:
            jpeg_change = served.test(plans[2])[0]
            within = "" if plans[2].compression.change.bound <= 0.01 else ", over 1%"
            cells.append(f"{1e3 * jpeg_s[0]:.0f} ({plans[2].codec}{within}; {jpeg_change:.1%})")
        else:
            cells.append("–")
        row(*cells, f"{change:.1%}")
        yield {
            "speedup": plain_s / own_s,
            "most": plain_s / floor_s,
            "change": change,
            "step as it ran": abs(unscaled_s / as_run_s - 1),
            "step on the slower device": abs(plan.total_s / own_s - 1),
            "predicted": plans[1].total_s / plan.total_s,
            "bytes": abs(plan.up_bytes / sent_bytes - 1) if sent_bytes else 0.0,
        }


def late_cuts(name, served, profile, calibration):
    for cut in LATE_CUTS:
        plan = pt.plan(profile, profile, pt.Link("1Mbps"), calibration=calibration, at=cut)
        change, sent_bytes = served.test(plan)
        (tensor,) = (t for t in profile.graph.tensors if t.name == plan.crossing[0].tensor)
        bits = 8 * sent_bytes / np.prod(tensor.shape)
        yield name, cut, plan.codec, f"{sent_bytes / 1e3:.1f}", f"{bits:.2f}", f"{change:.1%}"


def main():
    torch.set_num_threads(1)
    OUTPUT.mkdir(exist_ok=True)
    results = []
    late = []
    costs = []
    columns = ["Model", "Link", "Private", "Plan", "Sent, kB", "Plan, ms", "Uncompressed, ms"]
    heading("Latency", *columns, "Speed-up", "JPEG, ms", "Changed")
    for name in [name for name in MODELS if name in sys.argv] or MODELS:
        source, normalization = MODELS[name]
        work = pt.workload(source, batch=1)
        work.model.eval()
        seen = list(photos(range(250), *normalization))
        calibration, passes = calibrated(name, work, seen)
        costs.append((name, len(calibration.choices), f"{passes:.1f}"))
        if name != "vit":
            at_late, _ = calibrated(f"{name}-late", work, seen, cuts=LATE_CUTS, codecs=["step"])
        if "calibrate" in sys.argv:
            continue
        with serving(source, "--batch=1") as (address, _):
            served = Served(source, work, address, list(photos(range(250, 500), *normalization)))
            profile = pt.profile(work, mode="inference", repeats=20, device="cpu")
            profile.save(OUTPUT / f"{name}-profile.json")
            results += compare(name, served, profile, calibration)
            if name != "vit":
                late += late_cuts(name, served, profile, at_late)
    heading("Calibrating", "Model", "Choices", "Plain passes")
    for cells in costs:
        row(*cells)
    if not results:
        return
    heading("Late cuts", "Model", "Cut", "Codec", "Sent, kB", "Bits a value", "Changed")
    for cells in late:
        row(*cells)
    every = {key: [own[key] for own in results] for key in results[0]}
    print(f"\nSpeed-up, geometric mean: {statistics.geometric_mean(every['speedup']):.2f}×")
    print(f"Predicted: {statistics.geometric_mean(every['predicted']):.2f}×")
    print(f"With no bytes to send and no codec: {statistics.geometric_mean(every['most']):.2f}×")
    print(f"Changed: mean {statistics.mean(every['change']):.2%}, most {max(every['change']):.1%}")
    for key in ("bytes", "step as it ran", "step on the slower device"):
        errors = every[key]
        print(f"Error of the {key}: median {statistics.median(errors):.1%}, most {max(errors):.1%}")


if __name__ == "__main__":
    main()
