"""The planner against networkx, on hard options, on huge graphs, and as a whole process."""

import math
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import networkx as nx
from common import DATA, heading, in_turns, median_s, row, seconds
from scipy.stats import gmean

import partitioner as pt
from partitioner.core.graph import Graph, Node, Tensor
from partitioner.core.profile import Timing

POWERS = {"compute_power": "5W", "idle_power": "2W"}
LINKS_IN_A_ROW = 20
rng = random.Random(0)


def random_link():
    uplink = 10 ** rng.uniform(6, 10)
    return pt.Link(uplink, uplink * rng.uniform(1, 4), "30ms")


def device_for(server, slowdown):
    """Slower by a different factor at each node, as a real device is."""
    timings = tuple(t.scaled(slowdown * rng.uniform(0.5, 1.5)) for t in server.timings)
    return pt.Profile(
        model=server.model,
        mode=server.mode,
        source=server.source,
        graph=server.graph,
        timings=timings,
    )


def flow_network(device, server, link):
    """The same problem for networkx, in whole nanoseconds. Building it is not timed."""
    graph, network = server.graph, nx.DiGraph()
    extra_s = [0.0] * len(graph.nodes)
    for index, tensor in enumerate(graph.tensors):
        bits, readers = 8 * tensor.size_bytes, graph.consumers[index]
        if index in graph.outputs and server.mode == "inference":
            extra_s[tensor.producer] += bits / link.downlink_bps
        if readers:
            price_s = bits / link.uplink_bps + tensor.needs_gradient * bits / link.downlink_bps
            source = "device" if tensor.producer is None else tensor.producer
            end = readers[0] if len(readers) == 1 else tensor.name
            earlier = network.get_edge_data(source, end, {"capacity": 0})["capacity"]
            network.add_edge(source, end, capacity=earlier + round(1e9 * price_s))
            network.add_edges_from((end, reader) for reader in readers if reader != end)
    for node, earlier_nodes in enumerate(graph.predecessors):
        paid = network.get_edge_data("device", node, {"capacity": 0})["capacity"]
        network.add_edge(
            "device",
            node,
            capacity=paid + round(1e9 * (server.timings[node].in_tail_s + extra_s[node])),
        )
        network.add_edge(node, "server", capacity=round(1e9 * device.timings[node].in_head_s))
        network.add_edges_from((node, earlier) for earlier in earlier_nodes)
    return network


def plan_each(planner, links):
    return [planner.plan(link) for link in links]


def against_networkx(name, server):
    device = device_for(server, 20)
    first_s = seconds(lambda: pt.plan(device, server, random_link()))
    planner = pt.Planner(device, server)
    planner.plan(random_link())
    plans_s, solves_s = [], []
    for _ in range(5):
        links = [random_link() for _ in range(LINKS_IN_A_ROW)]
        network = flow_network(device, server, links[0])
        solves_s.append(seconds(partial(nx.minimum_cut, network, "device", "server")))
        plans_s.append(seconds(partial(plan_each, planner, links)) / len(links))
    plan = planner.plan(links[0])
    flow_s = nx.minimum_cut_value(network, "device", "server") / 1e9
    expected_s = min(flow_s + links[0].rtt_s, plan.baselines.all_device_s)
    assert math.isclose(
        plan.total_s - plan.packing_s, expected_s, rel_tol=0.02 if server.wire else 1e-5
    )
    ratios = [solve_s / plan_s for solve_s, plan_s in zip(solves_s, plans_s, strict=True)]
    sweep = partial(pt.sweep, device, server, "1kbps", "100Gbps")
    sweep_s = median_s(sweep, runs=3, warmup=0)
    figures = (gmean(solves_s), gmean(plans_s), first_s, sweep_s)
    row(
        name,
        len(server.graph.nodes),
        *(f"{1e3 * s:.2f}" for s in figures),
        f"{gmean(ratios):.0f}×",
        f"{sweep_s / gmean(solves_s):.2f}",
    )
    return gmean(ratios)


def hard_options():
    heading(
        "NASNet-Large: the slowest of 6 settings (device ×5 and ×50, three links)",
        "Question",
        "Inference, s",
        "Training, s",
        "Largest gap",
    )
    servers = [
        pt.import_profile(DATA / "pipedream/nasnetalarge.txt", mode=mode)
        for mode in ("inference", "training")
    ]
    radio = pt.Link.preset("wifi").radio
    results = {}
    for server in servers:
        for slowdown, rate in [(k, r) for k in (5, 50) for r in (2e7, 1e9, 2e10)]:
            device, link = device_for(server, slowdown), pt.Link(rate, rate, "10ms", radio=radio)
            fastest = pt.plan(device, server, link, **POWERS)
            frugal = pt.plan(device, server, link, objective="energy", **POWERS)
            whole = pt.plan(device, server, link, at=server.graph.nodes[-1].name)
            edge = {"edge": device_for(server, slowdown**0.5), "edge_link": pt.Link(rate / 3)}
            questions = {
                "energy": {"objective": "energy", **POWERS},
                "energy under a deadline": {
                    "objective": "energy",
                    **POWERS,
                    "deadline": (fastest.total_s + frugal.total_s) / 2 * 1.0001,
                },
                "throughput": {"objective": "throughput"},
                "throughput, 8 clients": {"objective": "throughput", "clients": 8},
                "memory limit": {"memory_limit": 0.6 * whole.device_memory_bytes},
                "pin": {"pin": {server.graph.nodes[600].name: "device"}},
                "single tensor": {"single_tensor": True},
                "private input": {"private": "input"},
                "three tiers": edge,
                **({"U shape": {"private": "labels"}} if server.mode == "training" else {}),
            }
            for question, options in questions.items():
                plans = []
                time_s = seconds(lambda: plans.append(pt.plan(device, server, link, **options)))  # noqa: B023
                results.setdefault(question, []).append((server.mode, time_s, plans[0].gap))
    for question, runs in results.items():
        slowest = (max((s for mode, s, _ in runs if mode == p.mode), default=None) for p in servers)
        row(
            question,
            *("–" if s is None else f"{s:.2f}" for s in slowest),
            f"{max(g for *_, g in runs):.3%}",
        )


def synthetic(count, reach):
    """Each node reads the one before it or, at times, others from up to `reach` back."""
    tensors, nodes = [Tensor("x", 600_000)], []
    for index in range(count):
        inputs = {max(0, index - rng.randrange(reach)) for _ in range(2)}
        nodes.append(Node(f"n{index}", "Conv2d", "", tuple(inputs), (), 1000, True))
        tensors.append(Tensor(f"n{index}", rng.randrange(10**3, 10**6), index, True))
    timings = tuple(Timing(rng.uniform(0, 1e-4), rng.uniform(0, 1e-4)) for _ in nodes)
    return pt.Profile(
        model="synthetic",
        mode="training",
        source="imported",
        graph=Graph(tuple(nodes), tuple(tensors)),
        timings=timings,
    )


def huge(folder):
    heading(
        "Loading two profiles and planning, in a new process",
        "Graph",
        "Nodes",
        "Seconds",
        "Peak MB",
    )
    for kind, reach in (("chain", 1), ("wide", 8)):
        for count in (2000, 20_000):
            server = synthetic(count, reach)
            server.save(folder / "server.json")
            device_for(server, 1.5).save(folder / "device.json")
            measured = subprocess.check_output([sys.executable, __file__, folder], text=True)
            row(kind, count, *measured.split())


def whole_process(folder):
    heading("`partitioner plan` as a process", "Graph", "Seconds", "Of `import torch`")
    for name in ("alexnet", "resnet50", "nasnetalarge"):
        pt.import_profile(DATA / f"pipedream/{name}.txt").save(path := folder / "graph.json")
        commands = (
            ["-m", "partitioner", "plan", path, path, "--device-scale=20", "--link=wifi"],
            ["-c", "import torch"],
        )
        plan_s, torch_s = in_turns(
            [partial(subprocess.check_output, [sys.executable, *c]) for c in commands], 3
        )
        row(name, f"{plan_s:.2f}", f"{plan_s / torch_s:.2f}")


def load_and_plan(folder):
    time_s = seconds(
        lambda: pt.plan(
            *(pt.load(folder / f"{side}.json") for side in ("device", "server")), "wifi"
        )
    )
    status = Path("/proc/self/status").read_text()
    print(f"{time_s:.2f}", int(status.partition("VmHWM:")[2].split()[0]) // 1000)


def main():
    heading(
        "Against `networkx.minimum_cut`",
        "Graph",
        "Nodes",
        "networkx, ms",
        "plan, ms",
        "First plan, ms",
        "Sweep, ms",
        "Speed-up",
        "Sweep / networkx",
    )
    profiles = {
        path.stem: pt.import_profile(path, mode="inference" if k % 2 else "training")
        for k, path in enumerate(sorted((DATA / "pipedream").glob("*.txt")))
        if "gnmt" not in path.stem
    }
    for name in ("resnet50", "densenet121", "swin_t", "googlenet"):
        work = pt.workload(name, batch=1)
        profiles[f"{name} (traced)"] = pt.profile(work, mode="inference", repeats=3, device="cpu")
    large = {name: p for name, p in profiles.items() if len(p.graph.nodes) >= 150}
    pt.plan(*[profiles["nasnetamobile"]] * 2, "4g")  # Imports scipy.
    print(f"\nGeometric mean: {gmean([against_networkx(*item) for item in large.items()]):.0f}×")
    hard_options()
    with tempfile.TemporaryDirectory() as folder:
        huge(Path(folder))
        whole_process(Path(folder))


if __name__ == "__main__":
    load_and_plan(Path(sys.argv[1])) if sys.argv[1:] else main()
