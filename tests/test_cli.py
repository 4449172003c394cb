import contextlib
import json
import operator
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import partitioner as pt
from partitioner.cli.app import app
from partitioner.core.units import format_rate

PI, GPU = "epyc-1-thread/alexnet-training-b8", "epyc-2-threads/alexnet-training-b8"
NET = """
from torch import nn
import torch

def build():
    return nn.Sequential(nn.Embedding(50, 4), nn.Flatten(), nn.Linear(12, 5))

def broken():
    raise ValueError("no such luck")

def adagrad(parameters):
    return torch.optim.Adagrad(parameters, lr=0.5)
"""
OWN = ["profile", "net.py:build", "--input=2x3:int64:50", "--repeats=1", "--device=cpu"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(NET)
    Path("old.json").write_text("precious")
    Path("up.json").write_text('{"start": {}, "end": {"sum_received": {"bits_per_second": 5}}}')


def test_plan_json_has_the_documented_keys(cli):
    done = cli(
        "plan",
        GPU,
        GPU,
        "--device-scale=20",
        "--uplink=2.5MB/s",
        "--rtt=30ms",
        "--json",
        "--all",
        "--range",
        "--runners-up=2",
        "-o",
        "plan.json",
    )
    plan = json.loads(done.out)
    expected = pt.plan(pt.load(GPU).scaled(20), pt.load(GPU), pt.Link("20Mbps", rtt="30ms"))
    assert pt.load("plan.json") == expected
    assert (plan["total_s"], plan["device_s"], plan["server_s"]) == (
        expected.total_s,
        expected.device_s,
        expected.server_s,
    )
    assert plan["stages"][0] == {"machine": "device", "nodes": plan["device_nodes"]}
    assert (
        plan["total_s"]
        == min(cut["total_s"] for cut in plan["cuts"])
        < min(plan["baselines"]["all_device_s"], plan["baselines"]["all_server_s"])
    )
    assert plan["range"]["from_bps"] < 2e7 < plan["range"]["to_bps"]
    assert "scaled ×20" in plan["sources"]["device"]


def test_a_range_says_that_the_downlink_changes_too(cli):
    words = ("plan", GPU, GPU, "--device-scale=20", "--uplink=20Mbps", "--downlink=60Mbps")
    found = json.loads(cli(*words, "--range", "--json").out)["range"]
    low, high = (format_rate(3 * found[end]) for end in ("from_bps", "to_bps"))
    assert found["downlink_ratio"] == 3
    assert f"downlink changes with it from {low} up to {high} (3×" in cli(*words, "--range").out


def test_sweep_json_is_a_rising_list(cli):
    done = cli("sweep", PI, GPU, "--device-scale=20", "--from=1kbps", "--to=1Gbps", "--json")
    regions = json.loads(done.out)["regions"]
    assert [r["from_bps"] for r in regions] == [1e3] + [r["to_bps"] for r in regions[:-1]]
    assert regions[0]["device_nodes"][-1] == "loss" and regions[-1]["device_nodes"] == []


def test_text_says_what_matters(cli):
    assert "do not split: all on the device" in cli("plan", PI, GPU, "--link=3g").out
    fast = cli("plan", PI, GPU, "--uplink=100Gbps", "--server-scale=0.01", "--samples=80").out
    assert "The raw input (x) leaves the device" in fast and "One epoch of 80 samples" in fast
    siamese = "epyc-2-threads/siamese-training"
    assert "grew to take in" in cli("plan", siamese, siamese, "--link=4g", "--at=tower.conv1").out
    shown = cli("show", siamese, "--memory").out
    assert all(word in shown for word in ("tower.conv1#2", "Cumulative", "Optimizer", "first run"))


def test_a_terminal_without_unicode_gets_the_result():
    command = [sys.executable, "-m", "partitioner", "show", PI]
    done = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert done.returncode == 0 and b"One step takes" in done.stdout


def test_a_new_codec_is_in_the_help_and_plan_starts_without_networkx():
    script = f"""
import sys
from partitioner.wire.codecs.table import PRECISIONS
PRECISIONS["zstd"] = PRECISIONS["int8"]
from partitioner.cli.app import app
app("plan {PI} {GPU} --link 4g".split(), standalone_mode=False)
assert "networkx" not in sys.modules
app(["plan", "--help"])
"""
    words = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "Send tensors as fp32 (as they are), fp16, int8 or zstd." in " ".join(words)


def test_planning_and_reporting_never_import_torch():
    script = f"""
import sys
from partitioner.cli.app import app
for words in ("plan {PI} {GPU} --link 4g --all", "show {PI}", "sweep {PI} {GPU}",
              "export {PI} -o t.csv", "import t.csv -o t.json", "report {PI} {GPU} --link 4g -o r"):
    app(words.split(), standalone_mode=False)
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["profile", "alexnett"], "Did you mean 'alexnet'"),
        (["profile", "residual-learning", "--input=2x3x8x8"], "rejects its input (x 2x3x8x8)"),
        (["profile", "siamese", "--device=cuda:99"], "no device 'cuda:99'"),
        (["profile", "siamese", "--input=3x0"], "from 1 to"),
        (["profile", "siamese", "--input=big"], "Cannot read the shape"),
        (["profile", "siamese", "--mode=eval"], "training or inference"),
        (["profile", "siamese", "--repeats=0"], "Cannot take 0 samples"),
        (["profile", "siamese", "--until=tower.conv9"], "Did you mean 'tower.conv"),
        (["profile", "net.py"], "net.py:name"),
        (["profile", "net.py:build"], "--input"),
        (["profile", "net.py:biuld"], "Did you mean 'build'"),
        (["profile", "net.py:broken"], "ValueError: no such luck"),
        ([*OWN, "--loss=mse"], "loss rejects"),
        ([*OWN, "--labels=2:int64"], "no loss"),
        ([*OWN, "--optimizer=fast"], "No optimizer is named"),
        ([*OWN, "--weights=old.json"], "Cannot read tensors"),
        (["plan", "old.json", GPU, "--link=4g"], "damaged"),
        (["plan", "absent.json", GPU, "--link=4g"], "no file absent.json"),
        (["plan", PI, GPU], "Give a link"),
        (["plan", PI, GPU, "--link=5g"], "no link preset or file '5g'"),
        (["plan", PI, GPU, "--uplink=20"], "no unit"),
        (["plan", PI, GPU, "--uplink=0Mbps"], "zero"),
        (["plan", PI, GPU, "--link=4g", "--device-scale=nan"], "positive and finite"),
        (["plan", PI, GPU, "--link=4g", "--at=features.55"], "Did you mean 'features.5'"),
        (["plan", PI, GPU.replace("b8", "b1"), "--link=4g"], "batch size"),
        (["import", "net.py"], "No row has the column"),
        (["import", "net.py", "--rtt=9ms"], "--rtt is for iperf3"),
        (["import", "up.json", "--mode=inference"], "not for a link"),
    ],
)
def test_bad_input_gets_one_message_and_loses_nothing(cli, arguments, cause):
    earlier = pt.plan(pt.load(PI), pt.load(GPU), "4g") if arguments[0] == "plan" else pt.load(PI)
    earlier.save("earlier.json")
    done = cli(*arguments, "-o", "earlier.json")
    assert (done.status, done.out) == (2, "")
    assert cause in done.err.splitlines()[-1] and "Traceback" not in done.err
    assert pt.load("earlier.json") == earlier


@pytest.mark.parametrize("name", ["net.py", "up.json"])
@pytest.mark.parametrize(
    "arguments",
    [
        OWN,
        ["import", "up.json"],
        ["plan", PI, GPU, "--link=up.json"],
        ["link", "127.0.0.1:1"],
        ["verify", PI, GPU, "--link=4g", "--model=alexnet"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_no_command_replaces_a_users_file(cli, arguments, name):
    content = Path(name).read_bytes()
    assert f"{name} is in the way" in cli(*arguments, "-o", name).err
    assert Path(name).read_bytes() == content


def test_commands_run_again_over_their_own_output(cli):
    Path("up.txt").write_bytes(Path("up.json").read_bytes())
    for command in 2 * [
        f"export {PI} -o t.csv",
        "import t.csv -o t.json",
        "import up.txt -o link.json",
        "plan t.json t.json --link link.json -o plan.json",
    ]:
        assert cli(*command.split()).status == 0


def test_a_plan_never_takes_a_profiles_place(cli):
    pt.load(PI).save("pi.json")
    assert "holds a profile" in cli("plan", "pi.json", GPU, "--link=4g", "-o", "pi.json").err
    assert pt.load("pi.json") == pt.load(PI)


def changed_weights():
    return {k: v + 1 for k, v in pt.workload("net.py:build", inputs="1").model.state_dict().items()}


@pytest.mark.skipif(torch.__version__ < "2.10", reason="this torch cannot read pickles safely")
def test_weights_from_a_training_checkpoint():
    state = changed_weights()
    torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}, "w.pt")
    loaded = pt.workload("net.py:build", inputs="1", weights="w.pt").model
    torch.testing.assert_close(loaded.state_dict(), state)


@pytest.mark.parametrize("version", ["2.3.0a0+40ec155e58.nv24.03", "2.9.1+cpu", "2.10.0a0+b558c98"])
def test_a_torch_whose_pickles_can_run_code_opens_none(monkeypatch, version):
    model = pt.workload("net.py:build", inputs="1").model
    model.load_state_dict(changed_weights())
    torch.save(model.state_dict(), "w.pt")
    safetensors.torch.save_model(model, "w.safetensors")
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("The pickle was opened."))
    with pytest.raises(pt.PartitionerError, match=r"save_model\(model, 'w.safetensors'\)"):
        pt.workload("net.py:build", inputs="1", weights="w.pt")
    converted = pt.workload("net.py:build", inputs="1", weights="w.safetensors").model
    torch.testing.assert_close(converted.state_dict(), model.state_dict())


def test_a_model_from_a_file_with_its_weights_loss_and_optimizer(cli):
    state = changed_weights()
    safetensors.torch.save_file(state, "w.safetensors")
    options = [
        "--weights=w.safetensors",
        "--labels=2:int64:5",
        "--loss=cross-entropy",
        "--optimizer=net.py:adagrad",
    ]
    assert cli(*OWN, *options, "-o", "p.json").status == 0
    assert pt.load("p.json").method.optimizer == "Adagrad (lr 0.5)"
    del state["2.bias"]
    safetensors.torch.save_file(state, "w.safetensors")
    assert "lacks 2.bias" in cli(*OWN, "--weights=w.safetensors", "-o", "p.json").err


EDITABLE = """
import torch, partitioner as pt
from torch import nn

def slope(gradient):
    return gradient * 1

class Clamp(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clamp(min=0)

    @staticmethod
    def backward(context, gradient):
        return slope(gradient)

class Leaf(nn.Module):
    def forward(self, x):
        return Clamp.apply(x.sin())

def build():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), Leaf())
    return pt.Workload(model, torch.ones(2, 4), optimizer="sgd")
"""


@pytest.mark.parametrize(
    ("old", "new", "repeats", "is_stale"),
    [
        ("class Leaf", "# A comment.\nclass Leaf", 1, False),
        ("", "", 2, True),
        ("Linear(4, 4)", "Linear(4, 8)", 1, True),
        ("Dropout(0.1)", "Dropout(0.0)", 1, True),
        ("x.sin()", "x.sin().cos()", 1, True),
        ("ones(2, 4)", "ones(2, 3, 4)", 1, True),
        ('"sgd"', '"adam"', 1, True),
        ("ones(2, 4)", "ones(4, 2).T", 1, True),
        ("clamp(min=0)", "exp().log1p()", 1, True),
        ("return slope(gradient)", "return slope(gradient).sin()", 1, True),
        ("gradient * 1", "gradient.cos()", 1, True),
        ("def build", "def unused():\n    pass\ndef build", 1, False),
    ],
)
def test_profile_all_never_passes_off_a_stale_profile(cli, old, new, repeats, is_stale):
    def run(folder, source, repeats):
        Path(folder).mkdir()
        Path(folder, "net.py").write_text(source)
        options = ["--mode=training", "--warmup=0", "--device=cpu", f"--repeats={repeats}"]
        return cli("profile-all", f"{folder}/net.py:build", *options, "-o", "out")

    assert run("first", EDITABLE, 1).status == 0
    (path,) = Path("out").iterdir()
    measured, again = path.read_bytes(), run("second", EDITABLE.replace(old, new), repeats)
    assert ("before the model or the options changed" in again.err) == is_stale
    assert ("already there" in again.out) != is_stale
    assert path.read_bytes() == measured


@pytest.mark.parametrize(
    "switch",
    [
        "mkldnn.enabled",
        "cudnn.benchmark",
        "cuda.matmul.allow_fp16_reduced_precision_reduction",
    ],
)
def test_profile_all_sees_a_switch_that_the_models_file_sets(cli, request, switch):
    owner, _, name = switch.rpartition(".")
    backend = operator.attrgetter(owner)(torch.backends)
    before = getattr(backend, name)
    request.addfinalizer(lambda: setattr(backend, name, before))
    Path("plain.py").write_text(EDITABLE)
    Path("switched").mkdir()
    Path("switched/plain.py").write_text(f"{EDITABLE}\ntorch.backends.{switch} = {not before}")
    options = ["--mode=inference", "--warmup=0", "--device=cpu", "--repeats=1", "-o", "out"]
    assert cli("profile-all", "plain.py:build", *options).status == 0
    assert "new folder" in cli("profile-all", "switched/plain.py:build", *options).err


def test_profile_all_resumes_and_outlives_a_bad_model(cli):
    command = [
        "profile-all",
        "nonesuch",
        "residual-learning",
        "--batch=1",
        "--repeats=1",
        "--device=cpu",
        "-o",
        "pi",
    ]
    first = cli(*command, "--mode=inference", "--threads=1")
    assert first.status == 2 and "nonesuch" in first.err
    kept = Path("pi/residual-learning-inference-b1.json").read_bytes()
    assert cli(*command, "--threads=1").out.splitlines() == [
        "pi/residual-learning-training-b1.json: measured",
        "pi/residual-learning-inference-b1.json: already there",
    ]
    assert "another machine or set-up" in cli(*command, "--threads=2").err
    assert Path("pi/residual-learning-inference-b1.json").read_bytes() == kept


@pytest.mark.parametrize("name", [command.name for command in app.registered_commands])
def test_help_has_an_example(cli, name):
    assert f"Example: partitioner {name} " in cli(name, "--help").out


def on_a_terminal(arguments, columns):
    """The lines that a command leaves on a terminal of that width."""
    pty = pytest.importorskip("pty")
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "partitioner", *arguments]
    settings = os.environ | {"COLUMNS": str(columns), "TERM": "xterm"}
    written = b""
    with subprocess.Popen(command, stdout=writer, stderr=writer, env=settings) as process:
        os.close(writer)
        with os.fdopen(reader, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while more := terminal.read(65536):
                written += more
    assert process.returncode == 0
    return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", written.decode()).splitlines()


def test_a_table_fits_the_terminal_and_keeps_its_names_as_text(cli, tmp_path):
    name = "[bold]" + "x" * 90
    table = tmp_path / "layers.csv"
    table.write_text(f"layer,forward_ms,output_bytes\ninput,0,8\n{name},1234,8\nlast,1,8\n")
    assert cli("import", table, "-o", tmp_path / "p.json").status == 0
    assert name in cli("show", tmp_path / "p.json").out
    lines = on_a_terminal(["show", str(tmp_path / "p.json")], columns=80)
    rows = [line for line in lines if "xx" in line and "." not in line[-1]]
    assert any("[bold]" in row and "1.23 s" in row for row in rows)
    assert max(map(len, rows)) <= 80
