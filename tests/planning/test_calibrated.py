"""Laying a calibration over profiles of every origin, and refusing one that does not fit."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

import partitioner as pt
from partitioner.core.calibration import Basis, Choice, CodedTensor
from partitioner.core.fits import Packed
from partitioner.core.graph import Graph, Node, Tie
from partitioner.core.profile import CodecTime, Method, Packing, Profile, Timing, WireCost
from partitioner.importers import export_table
from tests.planning.graphs import floats
from tests.planning.random_calibrations import calibration_of, change, sending

# A byte takes a microsecond.
LINK = pt.Link(8e6)
FREE = dict.fromkeys(("fp32", "int8"), Packing((1,), (0.0,), (0.0,)))


def chain(batch=1, width=100_000, *, gradient=False):
    tensors = (
        floats("x", batch, width),
        floats("a", batch, 50_000, producer=0, gradient=gradient),
        floats("b", batch, 25_000, producer=1, gradient=gradient),
        floats("c", batch, 10, producer=2, gradient=gradient),
    )
    nodes = tuple(Node(name, "Linear", name, (k,), (), 400, True) for k, name in enumerate("abc"))
    return Graph(nodes, tensors, () if gradient else (3,))


def measured(graph=None, times_s=(0.01, 0.01, 0.08), *, codec_times=None, mode="inference"):
    graph = graph or chain()
    method = Method("", "", "float32", graph.tensors[0].shape[0], None, None, 1, 1, 0)
    return Profile(
        model="m",
        mode=mode,
        source="measured",
        method=method,
        wire=WireCost(0.0, FREE, codec_times or {}),
        graph=graph,
        timings=tuple(map(Timing, times_s)),
    )


def choice(cut, tensor, codec, size_bytes, bound=0.005, gradient=None):
    coded = CodedTensor(tensor, sending(codec, size_bytes, 0.002, 0.001), gradient)
    return Choice(cut, (coded,), change(bound))


CHOICES = (
    choice("input", "x", "jpeg:90", 40_000),
    choice("input", "x", "jpeg:50", 10_000, bound=0.05),
    choice("a", "a", "lossless", 100_000, bound=0),
    choice("a", "a", "step:1", 5_000),
)
PROBE = {"step": CodecTime(1.0, 1.0)}
CALIBRATION = calibration_of(chain(), "inference", CHOICES, step_s=0.1, codec_times=PROBE)
SERVER = measured()
DEVICE = SERVER.scaled(10)


def plan(device=DEVICE, server=SERVER, link=LINK, calibration=CALIBRATION, **options):
    return pt.plan(device, server, link, calibration=calibration, **options)


def estimates(result):
    return [note for note in result.notes if "no times for codecs" in note]


def table_of(profile, folder):
    export_table(profile, folder / "table.csv")
    return pt.import_profile(folder / "table.csv")


def test_a_price_worked_out_by_hand():
    device = measured(codec_times={"step": CodecTime(3.0, 9.0)}).scaled(10)
    server = measured(codec_times={"step": CodecTime(9.0, 0.5)})
    result = plan(device, server, at="a")
    assert (result.label, result.up_bytes, result.change) == ("after a, step:1", 5000, 0.0025)
    assert result.packing_s == pytest.approx(30 * 0.002 + 0.5 * 0.001)
    assert result.total_s == pytest.approx(0.1 + 0.005 + 0.09 + 40e-6 + result.packing_s)
    assert not estimates(result)


def test_another_batch_scales_bytes_and_times_and_says_so():
    server = measured(chain(batch=8), (0.08, 0.08, 0.64))
    result = plan(server.scaled(10), server, at="a")
    assert (result.up_bytes, result.packing_s) == (40_000, pytest.approx(8 * 0.021))
    assert any("a batch of 1, and the profiles have 8" in note for note in result.notes)


@pytest.mark.parametrize(
    ("device", "slowness"),
    [
        (DEVICE, 10),
        (measured(times_s=(0.03, 0.03, 0.24)), 3),
        # An accelerator is quick at the model, and not at codecs.
        (measured(times_s=(1e-4, 1e-4, 8e-4)), 1),
        (SERVER.scaled(0.5), 0.5),
    ],
)
def test_codec_times_that_a_profile_lacks_are_estimated_from_its_step(device, slowness):
    result = plan(device, at="a")
    assert result.packing_s == pytest.approx(slowness * 0.002 + 0.001)
    assert f"as {slowness} times" in estimates(result)[0]


def test_a_head_counts_for_its_share_of_the_time_and_gets_only_the_cuts_it_measured():
    whole = chain()
    head = measured(Graph(whole.nodes[:1], whole.tensors[:2], complete=False), (0.05,))
    late = replace(CALIBRATION, choices=(*CHOICES, choice("b", "b", "step:1", 1)))
    result = plan(head, link=pt.Link(1e4), calibration=late)
    assert (result.label, result.baselines.all_device_s) == ("after a, step:1", None)
    assert result.packing_s == pytest.approx(5 * 0.002 + 0.001)


def test_an_uncompressed_winner_says_that_its_rivals_were_estimated():
    result = plan(link=pt.Link(1e12))
    assert (result.compression, result.change, len(estimates(result))) == (None, 0, 2)


def test_an_estimate_from_an_accelerators_step_warns_that_it_is_high():
    machine = replace(CALIBRATION.machine, device="cuda", accelerator="H100")
    result = plan(calibration=replace(CALIBRATION, machine=machine, step_s=0.001))
    assert "likely too high" in estimates(result)[0]


@pytest.mark.parametrize(
    "name",
    [
        *sorted((Path(__file__).parent.parent / "stored").glob("profile-*.json")),
        "epyc-2-threads/alexnet-training-b8",
    ],
    ids=lambda name: Path(name).stem,
)
def test_profiles_of_earlier_releases_take_a_calibration(name):
    profile = pt.load(name)
    first = profile.graph.inputs[0].name
    calibration = calibration_of(
        profile.graph,
        profile.mode,
        [Choice("input", (CodedTensor(first, sending("step:1", 1, 1e-9, 1e-9)),), change(0))],
        batch_size=profile.method.batch_size,
    )
    result = plan(profile, profile, pt.Link(10), calibration, at="input")
    assert (result.codec, len(estimates(result))) == ("step:1", 2)


def test_tables_give_the_plan_of_the_profiles_that_they_were_exported_from(tmp_path):
    device = table_of(DEVICE, tmp_path)
    expected = plan()
    for server in (SERVER, table_of(SERVER, tmp_path)):
        result = plan(device, server)
        assert (result.label, result.total_s) == (expected.label, pytest.approx(expected.total_s))


def test_a_table_may_round_its_sizes():
    graph = chain()
    tensors = [
        replace(t, size_bytes=t.size_bytes + 100, shape=None, dtype=None) for t in graph.tensors
    ]
    table = replace(SERVER, source="imported", method=None, graph=Graph(graph.nodes, (*tensors,)))
    assert plan(table, table, at="a").up_bytes == 5000


def test_a_table_of_another_batch_needs_to_be_told_it(tmp_path):
    table = table_of(measured(chain(batch=4)), tmp_path)
    with pytest.raises(pt.PartitionerError, match="--batch-size"):
        plan(table, table)
    assert plan(table, table, at="a", batch_size=4).up_bytes == 20_000


def test_a_tables_own_input_size_is_a_compression_that_nobody_measured(tmp_path):
    table = table_of(measured(chain(width=1000)).scaled(10), tmp_path)
    assert pt.plan(table, SERVER, LINK, at="input").change is None
    assert pt.plan(table, SERVER, LINK, at="a").change == 0
    with pytest.raises(pt.PartitionerError, match="full size of 400000 bytes"):
        plan(table)


def test_a_gradient_without_a_codec_comes_back_whole():
    graph = chain(gradient=True)
    profile = measured(graph, mode="training")
    result = plan(profile, profile, LINK, calibration_of(graph, "training", CHOICES), at="a")
    assert (result.up_bytes, result.down_bytes) == (5000, 200_000)
    assert result.crossing[0].gradient_codec is None


def test_choices_at_a_cut_that_the_profiles_forbid_are_left_out_with_a_note():
    server = measured(replace(chain(), ties=(Tie((0, 1), "are tied"),)))
    result = plan(server.scaled(10), server, pt.Link(1e6))
    assert result.label == "all on the server, jpeg:90"
    assert any("measured after a are left out" in note for note in result.notes)


def test_a_choice_keeps_the_head_that_it_was_measured_with():
    """A table has no ties, so there the same name means a smaller head."""
    tied = replace(chain(), ties=(Tie((0, 1), "are tied"),))
    calibration = calibration_of(tied, "inference", [choice("a", "b", "step:1", 10)])
    assert plan(link=pt.Link(1e5), calibration=calibration).label == "after b, step:1"


def test_of_two_equally_good_choices_the_one_that_changes_less_is_taken():
    choices = [choice("a", "a", f"step:{n}", 5000, bound=n / 1000) for n in (9, 2, 5)]
    calibration = replace(CALIBRATION, choices=tuple(choices))
    assert {plan(calibration=calibration, at=at).codec for at in (None, "a")} == {"step:2"}


def renamed(graph):
    return replace(graph, nodes=(*graph.nodes[:2], replace(graph.nodes[2], name="d")))


def widened(graph):
    return replace(graph, nodes=(*graph.nodes[:2], replace(graph.nodes[2], parameter_bytes=8)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"graph": renamed(chain())}, "only one of them has the node 'c'"),
        ({"graph": widened(chain())}, "the parameters of c differ"),
        ({"graph": chain(width=999)}, "x as 1x999 float32"),
        ({"graph": chain(width=999), "choices": CHOICES[2:]}, "x as 1x999 float32"),
        ({"graph": chain(gradient=True)}, "a needs a gradient in only one"),
        ({"mode": "training"}, "Calibrate with --mode inference"),
        ({"pending": ("b",)}, "interrupted"),
        ({"basis": Basis("answers", 100, 100, 100, ())}, "at least 230"),
    ],
)
def test_a_calibration_that_does_not_fit_is_refused(changes, message):
    with pytest.raises(pt.PartitionerError, match=message):
        plan(calibration=replace(CALIBRATION, **changes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": "file.json"}, r"pt\.load\(path\)"),
        ({"calibration": SERVER}, "is a Profile"),
        ({"calibration": None, "max_change": "1%"}, "needs a --calibration"),
        ({"precision": "int8"}, "Leave out --precision"),
        ({"input_size": "1kB"}, "--input-size"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(pt.PartitionerError, match=message):
        plan(**options)


@pytest.fixture
def command(tmp_path):
    fit = {"range": Packed("<f4", (2,), bytes(8))}
    replace(CALIBRATION, fits={"x": fit, "b": fit}).save(tmp_path / "calibration.json")
    SERVER.save(profile := tmp_path / "profile.json")
    calibration = ["--calibration", tmp_path / "calibration.json"]
    return ["plan", profile, profile, "--device-scale=10", "--link=4g", *calibration]


@pytest.mark.parametrize(
    ("text", "codec"),
    [("1%", "jpeg:90"), ("0.01", "jpeg:90"), ("5%", "jpeg:50"), ("0", "lossless")],
)
def test_max_change(cli, command, text, codec):
    result = json.loads(cli(*command, f"--max-change={text}", "--json").out)
    assert result["crossing"][0]["codec"] == codec


@pytest.mark.parametrize("text", ["1", "-1", "-1%", "nan", "nan%", "inf%", "some", "1e-20"])
def test_a_max_change_that_is_unclear_or_too_small_is_refused(cli, command, text):
    result = cli(*command, f"--max-change={text}")
    assert result.status and ("too few" if text == "1e-20" else "like 1% or 0.01") in result.err


@pytest.mark.parametrize(
    ("name", "message"),
    [("many", "Name this model's file"), ("profile.json", "as a calibration"), ("no", "no file")],
)
def test_something_else_as_the_calibration(cli, command, tmp_path, name, message):
    (tmp_path / "many").mkdir()
    CALIBRATION.save(tmp_path / "many" / "m.json")
    result = cli(*command[:-1], tmp_path / name)
    assert result.status and message in " ".join(result.err.split())


def test_json_and_the_saved_plan(cli, command, tmp_path):
    flags = ["--pareto", "--all", "--range", "--runners-up=1", "--json", "-o", tmp_path / "p.json"]
    result = json.loads(cli(*command, *flags).out)
    assert "pareto" not in result
    front = [own["compression"]["tensors"][0]["value"]["codec"] for own in result["change_front"]]
    assert front == ["jpeg:50", "jpeg:90", "lossless"]
    assert [own["codec"] for own in result["cuts"]] == ["jpeg:90", "step:1", "", ""]
    saved = pt.load(tmp_path / "p.json")
    assert saved == plan(link="4g", calibration=pt.load(command[-1]))
    assert (saved.total_s, list(saved.fits)) == (result["total_s"], ["x"])


def test_pareto_gives_both_fronts_if_energy_is_known(cli, command):
    out = cli(*command, "--pareto", "--compute-power=5W", "--idle-power=1W").out
    assert "latency-change front" in out and "latency-energy front" in out
    assert "may change more than 1%" in out


def test_the_command_imports_nothing_slow(command):
    code = (
        "import atexit, sys; from partitioner.cli.app import main; "
        "atexit.register(lambda: print({'torch', 'grpc', 'PIL', 'scipy'} & set(sys.modules))); "
        "main()"
    )
    ran = subprocess.run([sys.executable, "-c", code, *command], capture_output=True, check=True)
    assert ran.stdout.splitlines()[-1] == b"set()"
