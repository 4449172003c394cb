"""Split training on CIFAR-10, with a calibrated plan's codecs and with none.

Each seed gives both runs the same weights and batches. An argument gives the change allowed.
"""

import copy
import io
import statistics
import sys
import zipfile

import numpy as np
import torch
import torch.nn.functional as F
from common import DATA, heading, row
from PIL import Image
from torch import nn

import partitioner as pt

SEEDS = 3
EPOCHS = 8
BATCH = 100
CUT = "1"


def read(part):
    with zipfile.ZipFile(DATA / "cifar10.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.startswith(f"{part}/"))
        pixels = np.stack([Image.open(io.BytesIO(archive.read(name))) for name in names])
    labels = np.unique([name.split("/")[1] for name in names], return_inverse=True)[1]
    images = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.47) / 0.25
    return images.contiguous(), torch.from_numpy(labels)


def build(seed):
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    torch.manual_seed(seed)
    model = nn.Sequential(
        *(block(3, 24), nn.MaxPool2d(2), block(24, 48), nn.MaxPool2d(2), block(48, 64)),
        *(block(64, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )
    example = torch.zeros(BATCH, 3, 32, 32).normal_()
    return pt.Workload(
        model, (example,), {}, torch.zeros(BATCH, dtype=torch.int64), F.cross_entropy
    )


def batches(data, generator):
    images, labels = data
    for chosen in torch.randperm(len(images), generator=generator).split(BATCH):
        flipped = torch.rand(len(chosen), 1, 1, 1, generator=generator) < 0.5
        yield torch.where(flipped, images[chosen].flip(3), images[chosen]), labels[chosen]


def train(seed, at, data, test):
    """The unsplit accuracy of the trained weights, and the bytes of a step in both directions."""
    work = build(seed)
    generator = torch.Generator().manual_seed(seed)
    steps = EPOCHS * len(data[0]) // BATCH
    sizes_bytes = []
    with pt.Server(build(seed)) as server, pt.connect(server.address, work, at=at) as remote:
        for _ in range(EPOCHS):
            for images, labels in batches(data, generator):
                done = (len(sizes_bytes) + 0.5) / steps
                remote.step(images, labels=labels, lr=0.15 * min(done / 0.2, (1 - done) / 0.8))
                sizes_bytes.append(remote.last_call.up_bytes + remote.last_call.down_bytes)
        state = copy.deepcopy(remote.state_dict())
    model = build(seed).model.eval()
    model.load_state_dict(state)
    with torch.no_grad():
        answers = torch.cat([model(images).argmax(1) for images in test[0].split(BATCH)])
    return (answers == test[1]).double().mean().item(), statistics.mean(sizes_bytes)


def main():
    torch.set_num_threads(1)
    max_change = sys.argv[1] if len(sys.argv) > 1 else "1%"
    data, test = read("train"), read("test")
    sample = batches(data, torch.Generator().manual_seed(0))
    options = {"max_change": max_change, "cuts": [CUT], "samples": 16 * BATCH, "device": "cpu"}
    calibration = pt.calibrate(build(0), sample, mode="training", **options)
    print(calibration.to_frame().to_string())
    profile = pt.profile(build(0), repeats=3, device="cpu")
    options = {"calibration": calibration, "max_change": max_change, "at": CUT}
    plan = pt.plan(profile.scaled(20), profile, "4g", **options)
    predicted_kb = (plan.up_bytes + plan.down_bytes) / 1e3
    print(f"\n{plan.label}: {predicted_kb:.0f} kB a step predicted, change {plan.change:.2%}")
    heading("Test accuracy", "Seed", "Uncompressed", "Compressed", "kB a step", "Fewer bytes")
    for seed in range(SEEDS):
        plain, plain_bytes = train(seed, CUT, data, test)
        coded, coded_bytes = train(seed, plan, data, test)
        sizes = (f"{coded_bytes / 1e3:.0f}", f"{plain_bytes / coded_bytes:.1f}×")
        row(seed, f"{plain:.1%}", f"{coded:.1%}", *sizes)


if __name__ == "__main__":
    main()
