"""Returning named outputs, or a function's result, in the place of the whole output."""

import copy
import functools
from collections import namedtuple
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import partitioner as pt
from partitioner.workloads import as_workload, traced_on_cpu

Pair = namedtuple("Pair", "boxes maps")


@dataclass
class Found:
    boxes: torch.Tensor
    maps: list


class Detector(nn.Module):
    def __init__(self, pack=lambda boxes, maps: {"boxes": boxes, "maps": maps}):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.head = nn.Conv2d(8, 5, 1)
        self.pack = pack

    def forward(self, x):
        features = self.stem(x).relu()
        raw = self.head(features)
        y = raw.flatten(2).transpose(1, 2).sigmoid()
        boxes = torch.cat([y[..., :2], y[..., :2] + y[..., 2:4], y[..., 4:]], -1)
        return self.pack(boxes, [features, raw])


def suppress(boxes, overlap=0.5):
    confident = [row[row[:, 4] > 0.5] for row in boxes]
    return [row[torchvision.ops.nms(row[:, :4], row[:, 4], overlap)] for row in confident]


def best_by_numpy(boxes):
    return torch.from_numpy(boxes.numpy()[..., 4].argmax(1))


def in_place(boxes):
    boxes[..., :4] *= 16
    return {"best": boxes[:, 0]}


def detector(model=None, **options):
    torch.manual_seed(0)
    return pt.Workload((model or Detector()).eval(), torch.randn(2, 3, 16, 16), **options)


def graph_of(work, mode="inference"):
    with traced_on_cpu(as_workload(work), mode) as program:
        return program.graph


def names(graph):
    return [node.name for node in graph.nodes]


@contextmanager
def connected(work, served=None, at="relu", **options):
    with (
        pt.Server(served or copy.deepcopy(work), device="cpu") as server,
        pt.connect(server.address, work, at=at, **options) as remote,
    ):
        yield remote


@pytest.mark.parametrize(
    ("pack", "outputs", "expected"),
    [
        (None, "boxes", lambda output: output["boxes"]),
        (None, 0, lambda output: output["boxes"]),
        (None, ["maps.1", "boxes"], lambda output: (output["maps"][1], output["boxes"])),
        (lambda *parts: parts, "1", lambda output: output[1]),
        (Pair, ["boxes"], lambda output: output.boxes),
        (Found, "maps.0", lambda output: output.maps[0]),
    ],
)
def test_a_served_split_returns_the_named_outputs(pack, outputs, expected):
    work = detector(Detector(pack) if pack else None, outputs=outputs)
    x = torch.randn(2, 3, 16, 16)
    with connected(work) as remote:
        assert_close(remote(x), expected(work.model(x)))
    assert_close(work.returned(work.model(x)), expected(work.model(x)))


@pytest.mark.parametrize("at", ["relu", ("stem", "head")])
@pytest.mark.parametrize(
    "function", [suppress, functools.partial(suppress, overlap=0.9), best_by_numpy, in_place]
)
def test_a_served_postprocess_gives_what_it_gives_unsplit(function, at):
    work = detector(outputs="boxes", postprocess=function)
    batches = [torch.randn(2, 3, 16, 16) * 4, torch.zeros(2, 3, 16, 16), torch.randn(3, 3, 8, 16)]
    with connected(work, at=at) as remote, torch.no_grad():
        for x in batches:
            assert_close(remote(x), function(work.model(x)["boxes"]))


def test_the_data_decides_how_many_boxes_come_back():
    work = detector(outputs="boxes", postprocess=suppress)
    with connected(work) as remote:
        counts = {len(remote(torch.randn(2, 3, 16, 16) * scale)[0]) for scale in (0, 1, 9)}
    assert len(counts) == 3


def test_boxes_come_back_though_the_example_had_none():
    def confident(boxes):
        return boxes[boxes[..., 4] > 0.9]

    work = detector(outputs="boxes", postprocess=confident)
    x = torch.randn(2, 3, 16, 16) * 50
    with connected(work) as remote:
        assert len(remote(work.args)) == 0 < len(remote(x))
        assert_close(remote(x), work.returned(work.model(x)))


def test_a_postprocess_is_one_more_node_and_leaves_the_model_as_it_was():
    plain = detector()
    work = replace(plain, outputs="boxes", postprocess=suppress)
    graph = graph_of(work)
    assert names(graph) == [*names(graph_of(plain)), "postprocess"]
    assert graph.nodes[-1].kind == "suppress"
    with connected(work) as remote:
        assert list(remote.state_dict()) == list(Detector().state_dict())
        assert list(work.model(plain.args)) == ["boxes", "maps"]


def test_a_layer_that_is_called_postprocess_keeps_its_name():
    model = nn.Sequential()
    model.add_module("postprocess", nn.Linear(4, 4))
    work = pt.Workload(model, torch.randn(2, 4), postprocess=lambda scores: scores.argmax(1))
    assert names(graph_of(work)) == ["postprocess", "postprocess_op"]


def test_a_model_that_stays_whole_can_still_return_less():
    def pack(boxes, maps):
        return torch.tensor(boxes.tolist()), maps

    work = detector(Detector(pack), outputs=0, postprocess=suppress)
    assert names(graph_of(work)) == ["model", "postprocess"]


def test_a_plan_prices_only_what_is_returned():
    def down_bytes(**options):
        profile = pt.profile(detector(**options), mode="inference", repeats=1, warmup=0)
        return pt.plan(profile, profile, "4g", at="relu").down_bytes

    boxes_bytes = 2 * 256 * 5 * 4
    assert down_bytes() == 2 * boxes_bytes
    assert down_bytes(outputs="boxes") == boxes_bytes
    assert down_bytes(outputs="boxes", postprocess=best_by_numpy) == 2 * 8


def test_the_loss_gets_the_whole_output_and_calls_return_less():
    def loss(output):
        return output["maps"][1].square().mean()

    work = detector(loss=loss, outputs="boxes", postprocess=best_by_numpy)
    expected = loss(work.model(work.args)).item()
    with connected(work, mode="training") as remote:
        assert remote.step(work.args) == pytest.approx(expected)
        assert remote.eval()(work.args).shape == (2,)


def above(limit):
    return lambda boxes: boxes[..., 4] > limit


def above_by(boxes, limit):
    return boxes[..., 4] > limit


@pytest.mark.parametrize(
    ("client", "server", "message"),
    [
        ({"postprocess": suppress}, {}, r"client has \d+ nodes ending in postprocess"),
        ({}, {"postprocess": suppress}, r"server has \d+ nodes ending in postprocess"),
        ({"postprocess": suppress}, {"postprocess": in_place}, "postprocess = suppress.*in_place"),
        ({"postprocess": lambda y: y.amax(1)}, {"postprocess": lambda y: y.amin(1)}, "code of"),
        # No score of the example's is near these limits, so the results alone would agree.
        ({"postprocess": above(2.0)}, {"postprocess": above(3.0)}, "limit of postprocess"),
        (
            {"postprocess": functools.partial(above_by, limit=2.0)},
            {"postprocess": functools.partial(above_by, limit=3.0)},
            "limit of postprocess",
        ),
        ({"outputs": "maps"}, {}, "graph outputs"),
    ],
)
def test_sides_that_would_return_different_things_are_refused(client, server, message):
    works = [detector(**{"outputs": "boxes"} | side) for side in (client, server)]
    with pytest.raises(pt.PartitionerError, match=message), connected(*works):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "logits"}, "no part 'logits'. It has boxes, maps, 0, 1"),
        ({"outputs": "maps.2"}, "output 'maps' has no part '2'. It has 0, 1"),
        ({"outputs": "boxes.0"}, "It is one Tensor"),
        ({"postprocess": lambda output: output.sum()}, "rejects the output: AttributeError"),
        ({"outputs": 0, "postprocess": lambda y: y.sum().item()}, "must return tensors"),
        ({"outputs": 0, "postprocess": lambda y: (y, y.numpy())}, "must return tensors"),
        ({"postprocess": lambda output: None}, "must return tensors"),
        ({"postprocess": "net.py:nms"}, "not a function"),
    ],
)
def test_bad_choices_are_explained(options, message):
    with pytest.raises(pt.PartitionerError, match=message):
        pt.profile(detector(**options), mode="inference", repeats=1)


def test_the_command_line_profiles_and_verifies_what_is_returned(cli, tmp_path):
    (tmp_path / "two_heads.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(8, 8); self.out = torch.nn.Linear(8, 4)\n"
        "    def forward(self, x): y = super().forward(x); return dict(wide=y, top=self.out(y))\n"
        "def best(scores): return scores.argmax(1)\n"
    )
    options = ["--input", "2x8", "--outputs", "top", "--postprocess", "two_heads.py:best"]
    measure = ["--mode", "inference", "--repeats", 2, "--device", "cpu", "-o", "net.json"]
    assert cli("profile", "two_heads.py:Net", *options, *measure).status == 0
    graph = pt.load("net.json").graph
    assert [graph.tensors[tensor].shape for tensor in graph.outputs] == [(2,)]
    check = ["net.json", "net.json", "--model", "two_heads.py:Net", "--uplink", "1Gbps"]
    done = cli("verify", *check, *options, "--cuts", 1, "--repeats", 1)
    assert done.status == 0, done.err
    assert "Write file.py:name" in cli("profile", "siamese", "--postprocess", "nms", *measure).err
