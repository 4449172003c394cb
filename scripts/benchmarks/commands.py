"""Each command and each public function, from a 3-node model to a 48-layer transformer.

One of 480 layers is included too, unless the argument is `quick`.
"""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from common import DATA, heading, row, seconds
from runtime import serving
from torch import nn

import partitioner as pt
from partitioner.planning.problem import MAX_CUT_POINTS

POWERS = {"compute_power": 5, "idle_power": 1}


def three_nodes():
    return pt.Workload(
        nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)), torch.randn(4, 64)
    )


def pooled_loss(output, targets):
    return nn.functional.mse_loss(output.pooler_output, targets)


def transformer(layers=48):
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=999,
        hidden_size=64,
        num_hidden_layers=layers,
        num_attention_heads=4,
        intermediate_size=256,
    )
    ids, targets = torch.randint(999, (2, 32)), torch.randn(2, 64)
    return pt.Workload(BertModel(config), (ids,), {}, targets, pooled_loss, name=f"bert-{layers}")


def transformer_ten_times():
    return transformer(480)


def command(*words):
    return partial(
        subprocess.run,
        [sys.executable, "-m", "partitioner", *map(str, words)],
        check=True,
        capture_output=True,
    )


def times_s(name, folder):
    path, table, report = folder / "p.json", folder / "t.csv", folder / "r"
    sampling, pair = ["--repeats=10", "--device=cpu"], [path, path, "--device-scale=10"]
    found = {"`profile`": seconds(command("profile", name, *sampling, "-o", path))}
    server, work = pt.load(path), pt.workload(name)
    device, middle = server.scaled(10), server.graph.nodes[len(server.graph.nodes) // 2].name
    rate_trace = pt.import_trace(DATA / "links/ATT-LTE-driving-2016.up")
    planner = pt.Planner(device, server)
    planner.plan("wifi")
    actions = {
        "`profile-all`, inference": command(
            "profile-all", name, *sampling, "--mode=inference", "-o", folder / "all"
        ),
        "`show`": command("show", path),
        "`plan`": command("plan", *pair, "--link=wifi"),
        "`plan --all`": command("plan", *pair, "--link=wifi", "--all"),
        "`sweep`": command("sweep", *pair),
        "`export`": command("export", path, "-o", table),
        "`import`": command("import", table, "-o", folder / "i.json"),
        "`report`": command("report", *pair, "--link=wifi", "-o", report),
        "`remake`": command("remake", report, "-o", folder / "again"),
        "`verify --cuts 1`": command(
            "verify", path, path, "--uplink=1Gbps", "--model", name, "--cuts=1"
        ),
        "`pt.workload`": partial(pt.workload, name),
        "`pt.trace`": partial(pt.trace, work.model, work.args),
        "`pt.split`": partial(pt.split, work.model, work.args, at=middle),
        "`pt.profile`": partial(pt.profile, work, repeats=10, device="cpu"),
        "`pt.load`": partial(pt.load, path),
        "`pt.plan`": partial(pt.plan, device, server, "wifi"),
        "`planner.plan`, another link": partial(planner.plan, "4g"),
        "`planner.plan_all`": partial(planner.plan_all, "wifi"),
        "`planner.sweep`": planner.sweep,
        "`planner.holding_range`": partial(planner.holding_range, "wifi"),
        "`planner.runners_up`": partial(planner.runners_up, "wifi"),
        "`pt.pareto_front`": partial(pt.pareto_front, device, server, "wifi", **POWERS),
        "`planner.plan_trace`": partial(planner.plan_trace, rate_trace),
        "`pt.export_table`": partial(pt.export_table, server, table),
        "`pt.import_profile`": partial(pt.import_profile, table),
        "`pt.report`, saved": lambda: pt.report(device, server, "wifi").save(report),
    }
    if len(server.graph.nodes) > MAX_CUT_POINTS:
        del actions["`plan --all`"], actions["`planner.plan_all`"]
    found |= {key: seconds(action) for key, action in actions.items()}
    with ExitStack() as stack:
        addresses = []
        found["`serve`, until it listens"] = seconds(
            lambda: addresses.append(stack.enter_context(serving(name))[0])
        )
        found["`link`"] = seconds(command("link", *addresses))
        found["`pt.connect`"] = seconds(lambda: pt.connect(*addresses, work, at=middle).close())
    found["`pt.Server`"] = seconds(lambda: pt.Server(work, device="cpu").stop())
    return {"Nodes": len(server.graph.nodes), "One training step": f"{server.total_s:.3f}"} | {
        key: f"{s:.3f}" if s < 0.1 else f"{s:.2f}" for key, s in found.items()
    }


if __name__ == "__main__":
    models = {"3 nodes": f"{__file__}:three_nodes", "ResNet-18": "resnet18"}
    models |= {
        "48 layers": f"{__file__}:transformer",
        "480 layers": f"{__file__}:transformer_ten_times",
    }
    if "quick" in sys.argv:
        del models["480 layers"]
    for reader, file in (
        (pt.import_link, "iperf3.json"),
        (pt.import_trace, "ATT-LTE-driving-2016.down"),
    ):
        reader_s = seconds(partial(reader, DATA / "links" / file))
        print(f"\n`pt.{reader.__name__}` of {file}: {reader_s:.3f} s")
    with tempfile.TemporaryDirectory() as scratch:
        columns = [times_s(name, Path(tempfile.mkdtemp(dir=scratch))) for name in models.values()]
        heading("Seconds", "", *models)
        for key in columns[0]:
            row(key, *(column.get(key, "refused") for column in columns))
        pt.import_profile(DATA / "pipedream/nasnetalarge.txt").save(
            path := Path(scratch) / "nasnet.json"
        )
        for name, profile in (("AlexNet", "epyc-2-threads/alexnet-training-b8"), ("NASNet", path)):
            words = [
                profile,
                profile,
                "--device-scale=20",
                "--link=wifi",
                "--compute-power=5W",
                "--idle-power=1W",
            ]
            report_s = seconds(command("report", *words, "-o", f"{scratch}/{name}"))
            print(f"\nA report on {name}, with energy: {report_s:.1f} s")
