"""Reports with a calibration. The model is small enough to price every plan by hand."""

import csv
import html
import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from scipy import stats

import partitioner as pt
from partitioner.calibration import intervals
from partitioner.core.calibration import Basis, Calibration, Change, Choice, CodedTensor, Sending
from partitioner.core.units import format_seconds
from partitioner.reporting.api import remake
from partitioner.reporting.letters import Letters
from partitioner.reporting.table import format_value
from tests.reporting.conftest import POWERS
from tests.reporting.test_report import assert_legible, json_in_body, needs, run

STORED = Path(__file__).parents[1] / "stored"
# A kilobyte takes a millisecond.
LINK = pt.Link("8Mbps", name="lab", radio=pt.Link.preset("wifi").radio)
OWN = r"=my$_<script>\input{x}%&"
TABLE = """layer,forward_ms,output_bytes,parameter_bytes
x,0,600000,0
a,1,400000,400
b,4,200000,400
c,25,0,400
"""
# The cut, codec, kilobytes and change. Each takes 0.1 ms to encode and to decode on the server.
CHOICES = [
    ("input", "jpeg:90", 50, Change(0.004, 0.001, 0.012, 0.008)),
    ("input", "jpeg:20", 10, Change(0.2, 0.15, 0.25, 0.24)),
    ("a", "lossless", 200, Change(0.0, 0.0, 0.0, 0.0)),
    ("a", "step:0.125", 60, Change(0.0003, 0.0001, 0.004, 0.002)),
    ("a", "step:0.5", 20, Change(0.02, 0.01, 0.03, 0.028)),
    ("b", OWN, 30, Change(0.0, 0.0, 0.004, 0.001)),
]
# The device is ten times slower. So a codec takes 1.1 ms, and each plan, in ms:
JPEG_MS = 1.1 + 50 + 30
STEP_MS = 10 + 1.1 + 60 + 29
UNCOMPRESSED_MS = 50 + 200 + 25


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    (path := tmp_path_factory.mktemp("table") / "tiny.csv").write_text(TABLE)
    server = pt.import_profile(path)
    return server.scaled(10), server


@pytest.fixture(scope="module")
def calibration(pair):
    server = pair[1]
    graph = server.graph
    choices = []
    for cut, codec, size_kb, change in CHOICES:
        sending = Sending(codec, *[1e3 * size_kb] * 3, 1e-4, 1e-4)
        choices.append(Choice(cut, (CodedTensor("x" if cut == "input" else cut, sending),), change))
    return Calibration(
        model=server.model,
        mode=server.mode,
        date="2026-01-01",
        basis=Basis("answers", 1000, 125, 1000, ()),
        batch_size=None,
        machine=pt.load(STORED / "profile-2.json").machine,
        step_s=0.03,
        codec_times={},
        digest="",
        choices=tuple(choices),
        graph=graph,
    )


@pytest.fixture(scope="module")
def private(pair, calibration):
    links = [LINK, "wifi"]
    return pt.report(*pair, links, calibration=calibration, private="input", **POWERS)


@pytest.fixture(scope="module")
def files(private):
    return private.files()


def rows_of(content):
    return list(csv.DictReader(io.StringIO(content.decode())))


def captions_of(files):
    found = re.findall(r"<figcaption>(.*?)</figcaption>", files["index.html"].decode())
    names = re.findall(r"label\{fig:(.*?)\}", files["report.tex"].decode())
    return dict(zip(names, map(html.unescape, found), strict=True))


def line_of(axes, name):
    return next(line for line in axes.lines if line.get_label() == name)


def test_the_best_plan_is_set_against_the_strongest_baselines(private):
    row = private.tables["best"].rows()[0]
    assert row == {
        "link": "lab",
        "cut": "after a",
        "codec": "step:0.125",
        "change": 0.0003,
        "change_bound": 0.002,
        "total_s": pytest.approx(STEP_MS / 1e3),
        "over_uncompressed": pytest.approx(UNCOMPRESSED_MS / STEP_MS),
        "over_compressed_input": pytest.approx(JPEG_MS / STEP_MS),
        "compressed_input_remark": "not allowed",
    }
    assert "| step:0.125 | 0.03% | 0.2% |" in private.tables["best"].to_markdown()
    others = [r for r in private.tables["baselines"].rows() if r["link"] == "lab"]
    assert [(r["cut"], r["codec"], round(1e3 * r["total_s"], 6), r["remark"]) for r in others] == [
        ("all on the device", "", 300, ""),
        ("all on the server", "", 630, "not allowed"),
        ("after a", "step:0.125", STEP_MS, ""),
        ("after b", "", UNCOMPRESSED_MS, ""),
        ("all on the server", "jpeg:90", JPEG_MS, "not allowed"),
    ]
    axes = private.figures["speedups"].axes[0]
    assert line_of(axes, "Best uncompressed cut").get_xdata()[0] == row["over_uncompressed"]
    assert row["over_compressed_input"] in line_of(axes, "Not allowed").get_xdata()


def test_macros_give_the_codec_the_change_and_the_gains(files):
    text = files["macros.tex"].decode()
    macros = dict(re.findall(r"\\newcommand\{\\pt(\w+)\}\{(.*)\}", text))
    expected = {
        "BestCut": "after a, step:0.125",
        "Cut": "after a",
        "Codec": "step:0.125",
        "Sent": "60.0~kB",
        "Change": r"0.03\%",
        "ChangeLow": r"0.01\%",
        "ChangeHigh": r"0.4\%",
        "ChangeBound": r"0.2\%",
        "MaxChange": r"1\%",
        "CalibrationSamples": "1000",
        "AllServer": "630~ms",
        "Uncompressed": "275~ms",
        "UncompressedCut": "after b",
        "OverUncompressed": r"2.75\ensuremath{\times}",
        "CompressedInput": "81.1~ms",
        "CompressedInputCodec": "jpeg:90",
        "CompressedInputChange": r"0.4\%",
        "CompressedInputAllowed": "not allowed",
        "OverCompressedInput": r"0.810\ensuremath{\times}",
    }
    assert {name: macros[name] for name in expected} == expected


def test_each_compressed_bar_is_hatched_and_its_letter_names_it(private, files):
    axes = private.figures["cuts"].axes[0]
    assert axes.get_title("left").endswith("after a\nstep:0.125 (measured change 0.03%)")
    hatched = {round(b.get_center()[0]): b.get_height() for b in axes.patches if b.get_hatch()}
    assert hatched == pytest.approx({0: 51.1, 1: 61.1, 2: 31.1})
    assert [(text.get_text(), text.xy[0]) for text in axes.texts] == [("a", 0), ("b", 1), ("c", 2)]
    assert (
        "(a) all on the server, jpeg:90 (measured change 0.4%); (b) after a, step:0.125 (measured "
        f"change 0.03%); (c) after b, {OWN} (measured change 0%)"
    ) in captions_of(files)["cuts"]
    assert line_of(axes, "Best uncompressed").get_ydata()[0] == pytest.approx(UNCOMPRESSED_MS)


def test_the_drawing_gives_the_bytes_after_compression(private, files):
    texts = [text.get_text() for text in private.figures["graph"].axes[0].texts]
    assert "cut: 1 tensor, 60.0 kB as step:0.125" in texts
    assert "after a, step:0.125 (measured change 0.03%)" in captions_of(files)["graph"]


def test_the_curve_is_the_least_of_all_plans_and_tells_codecs_at_one_cut_apart(pair, calibration):
    # The milliseconds that no link changes, and the kilobytes sent.
    plans = {
        ("all on the device", ""): (300, 0),
        ("after b", f"'{OWN}"): (76.1, 30),
        ("after b", ""): (75, 200),
        ("after a", "step:0.125"): (40.1, 60),
        ("after a", ""): (39, 400),
    }
    report = pt.report(*pair, LINK, calibration=calibration, private="input", stop="100Gbps")
    files = report.files()
    rows = rows_of(files["data/bandwidth.csv"])
    for row in rows:
        ms_per_kb = 8e6 / float(row["uplink_bps"])
        times_s = {key: (ms + kb * ms_per_kb) / 1e3 for key, (ms, kb) in plans.items()}
        assert float(row["total_s"]) == pytest.approx(min(times_s.values()))
        assert float(row["total_s"]) == pytest.approx(times_s[row["cut"], row["codec"]])
        plain_s = min(time_s for (_, codec), time_s in times_s.items() if not codec)
        assert float(row["uncompressed_s"]) == pytest.approx(plain_s)
        assert float(row["compressed_input_s"]) == pytest.approx((31.1 + 50 * ms_per_kb) / 1e3)
    regions = [(row["cut"], row["codec"]) for row in report.tables["sweep"].rows()]
    assert regions[-2:] == [("after a", "step:0.125"), ("after a", "")]
    assert captions_of(files)["bandwidth"].endswith(
        "(c) after a, step:0.125 (measured change 0.03%); (d) after a, uncompressed."
    )
    legend = [text.get_text() for text in report.figures["bandwidth"].legends[0].get_texts()]
    assert "Server, compressed input (not allowed)" in legend


def test_latency_against_change(private):
    rows = private.tables["change-lab"].rows()
    assert [(r["codec"], round(1e3 * r["total_s"], 6), r["remark"]) for r in rows] == [
        ("step:0.5", 60.1, "over the budget"),
        ("step:0.125", STEP_MS, "chosen"),
        (OWN, 106.1, ""),
        ("lossless", 240.1, ""),
        ("", UNCOMPRESSED_MS, "best uncompressed"),
    ]
    axes = private.figures["change-lab"].axes[0]
    assert line_of(axes, "Chosen").get_xydata()[0] == pytest.approx([0.2, STEP_MS])
    assert line_of(axes, "Not allowed").get_xydata()[0] == pytest.approx([2.8, 60.1])
    assert line_of(axes, "Measured, 95% interval").get_xdata() == pytest.approx([2, 0.03, 0, 0, 0])
    assert axes.collections[0].get_segments()[0][:, 0] == pytest.approx([1, 3])
    assert line_of(axes, "Budget, 1%").get_xdata()[0] == 1
    assert "change-wifi" in private.figures


def test_a_plan_far_over_the_budget_is_only_in_the_table(pair, calibration):
    report = pt.report(*pair, LINK, calibration=calibration)
    assert report.tables["change-lab"].rows()[0]["codec"] == "jpeg:20"
    assert max(line_of(report.figures["change-lab"].axes[0], "Bound").get_xdata()) < 10
    assert "Bounds over 10% are left out." in captions_of(report.files())["change-lab"]


def test_the_energy_front_names_its_codecs(private):
    assert private.tables["front"].rows()[0]["codec"] == "step:0.125"
    ring = line_of(private.figures["front"].axes[0], "Compressed")
    assert ring.get_xdata()[0] == pytest.approx(STEP_MS)


def test_the_methods_say_how_the_change_was_measured(private):
    for words in (
        "bound on its change was at most 1%",
        "on 1000 samples in 125 calls",
        "was 0.03% on 1000 samples (95% interval 0.01% to 0.4%), and its bound is 0.2%",
        "Clopper-Pearson",
        "jpeg (JPEG",
        OWN,
        "estimated as 10 times",
    ):
        assert words in private.methods
    assert private.methods.count("estimated as 10 times") == 1


def test_the_methods_describe_the_statistics_that_calibrate_uses(pair, calibration, private):
    """If this fails, correct the words in calibration_methods.py."""
    reaches = np.arange(1, 501) / 3.5
    change = intervals.change_of_answers(list(reaches[:, None]))
    exact = stats.binomtest(3, 500).proportion_ci(0.95)
    assert (change.low, change.high) == pytest.approx(exact)
    assert change.bound == pytest.approx(stats.beta.ppf(0.95, 50, 451) / reaches[49])
    assert "one-sided 95% upper limit" in private.methods and "nearest tenth" in private.methods

    values = np.linspace(0, 0.01, 20)
    bound = values.mean() + stats.t.ppf(0.99, 19) * stats.sem(values)
    assert intervals.change_of_means(list(values[:, None])).bound == pytest.approx(bound)
    means = replace(calibration, basis=replace(calibration.basis, measure="error"))
    methods = pt.report(*pair, LINK, calibration=means).methods
    assert "one-sided 99% upper limit" in methods and "Clopper" not in methods


def test_an_uncompressed_winner_says_so_and_the_estimates_are_still_told(pair, calibration):
    report = pt.report(*pair, pt.Link("100Gbps"), calibration=calibration, private="input")
    assert "the best plan is after a, uncompressed." in report.methods
    assert "estimated as 10 times" in report.methods
    texts = [text.get_text() for text in report.figures["graph"].axes[0].texts]
    assert "cut: 1 tensor, 400 kB uncompressed" in texts


def test_a_deadline_that_only_compression_meets(pair, calibration):
    report = pt.report(*pair, LINK, calibration=calibration, deadline="90ms")
    (row,) = report.tables["best"].rows()
    assert (row["codec"], row["over_uncompressed"]) == ("jpeg:90", None)
    assert rb"\newcommand{\ptUncompressed}{--}" in report.files()["macros.tex"]


def test_a_users_codec_name_stays_text(files):
    page = files["index.html"].decode()
    assert page.count("<script>") == 1 and html.escape(OWN) in page
    assert f"'{OWN}" in [row["codec"] for row in rows_of(files["tables/change-lab.csv"])]
    assert not any(rb"\input{x}" in text for name, text in files.items() if name.endswith(".tex"))


@pytest.mark.parametrize("width", ["single", "double"])
def test_figures_are_legible(pair, calibration, width):
    options = {"style": "acm", "width": width, "private": "input", "objective": "energy", **POWERS}
    report = pt.report(*pair, [LINK, "3g"], calibration=calibration, **options)
    for figure in report.figures.values():
        assert_legible(figure)


@needs("pdflatex", "pdftotext")
@pytest.mark.parametrize("case", ["six links", "folders"])
def test_latex_compiles_with_no_overfull_box(pair, calibration, tmp_path, case):
    links = [LINK, "wifi", "3g", "4g", LINK.at(2e6), LINK.at(1e9)]
    if case == "folders":
        pair = [{"first-workload": side, "other": side} for side in pair]
        calibration = {"first-workload": calibration}
        links = links[:2]
    options = {"style": "acm", "private": "input", "objective": "energy", **POWERS}
    pt.report(*pair, links, calibration=calibration, **options).save(tmp_path)
    log = run("pdflatex", "-interaction=nonstopmode", "-halt-on-error", "report.tex", cwd=tmp_path)
    assert log.returncode == 0, log.stdout[-2000:]
    assert "Overfull" not in log.stdout and "too large" not in log.stdout, log.stdout[-3000:]
    text = "".join(run("pdftotext", tmp_path / "report.pdf", "-").stdout.split())
    assert OWN in text and "withtheinputasjpeg:90:81.1ms(notallowed)" in text


@needs("chromium")
def test_the_slider_agrees_with_plan(pair, calibration, files, tmp_path):
    drag = """<script>
    const seen = [];
    for (let k = 0; k <= +slider.max; k++) {
      slider.value = k;
      slider.dispatchEvent(new Event("input"));
      const shown = ["cut", "total", "against"].map(id => document.getElementById(id).textContent);
      seen.push([sliders[0].stops[k].uplink_bps, ...shown]);
    }
    document.body.textContent = JSON.stringify(seen);
    </script>"""
    (page := tmp_path / "page.html").write_bytes(files["index.html"] + drag.encode())
    seen = json_in_body(page)
    assert f"after b, {OWN} (measured change 0%)" in {cut for _, cut, _, _ in seen}
    planner = pt.Planner(*pair, calibration=calibration, private="input")
    for rate, cut, total, against in seen:
        plan = planner.plan(LINK.at(rate * (1 + 1e-12)))
        assert cut.startswith(plan.label) and total == format_seconds(plan.total_s)
        assert against.startswith("Best uncompressed cut") and against.endswith("(not allowed).")


def test_a_verification_keeps_its_codecs_and_is_known_for_the_reports_own(pair, calibration):
    stored = pt.load(STORED / "verification-1.json")
    cut = replace(stored.cuts[0], device_nodes=("a",), measured_s=0.1)
    cuts = (
        replace(cut, name="after a, step:0.125", chosen=True, predicted_s=STEP_MS / 1e3),
        replace(cut, name="after a", chosen=False, predicted_s=0.439),
    )
    result = replace(stored, model=pair[0].model, mode=pair[0].mode, link=LINK, cuts=cuts)
    options = {"verifications": [result], "private": "input"}
    table = pt.report(*pair, LINK, calibration=calibration, **options).tables["verification"]
    assert [row["cut"] for row in table.rows()] == ["after a, step:0.125 (chosen)", "after a"]
    assert "Chosen: after a, step:0.125." in table.caption and "other prof" not in table.caption
    assert "other profiles" in pt.report(*pair, LINK, **options).tables["verification"].caption


def test_it_is_made_again_byte_for_byte(files, tmp_path):
    (tmp_path / "inputs.json").write_bytes(files["inputs.json"])
    assert remake(tmp_path).files() == files


def test_folders_pair_by_name_on_the_command_line_without_torch(pair, calibration, tmp_path):
    for folder in ("profiles", "calibrations"):
        (tmp_path / folder).mkdir()
    for name in ("one", "two"):
        pair[1].save(tmp_path / f"profiles/{name}.json")
    calibration.save(tmp_path / "calibrations/two.json")
    script = """
import sys
from partitioner.cli.app import app
words = "report profiles profiles --device-scale 10 --link 8Mbps --calibration calibrations -o r"
app(words.split(), standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    rows = rows_of((tmp_path / "r/tables/best.csv").read_bytes())
    assert [(r["workload"], r["codec"], r["change"]) for r in rows] == [
        ("one", "", ""),
        ("two", "jpeg:90", "0.004"),
    ]
    assert [float(r["total_s"]) for r in rows] == pytest.approx([0.275, JPEG_MS / 1e3])
    assert "no calibration for one" in (tmp_path / "r/methods.md").read_text(encoding="utf-8")
    assert [p.name for p in tmp_path.glob("r/figures/change*.pdf")] == ["change-two-8-mbit-s.pdf"]


def test_a_calibration_is_an_object_or_a_path_alone_or_by_name(pair, calibration, tmp_path):
    calibration.save(path := tmp_path / "c.json")
    both = [{"one": side, "two": side} for side in pair]
    for sides, given in ((pair, path), (pair, {pair[0].model: str(path)}), (both, calibration)):
        rows = pt.report(*sides, LINK, calibration=given).tables["best"].rows()
        assert {row["codec"] for row in rows} == {"jpeg:90"}


def test_a_calibration_is_never_ignored(pair, calibration, hostile, tmp_path):
    renamed = [{"one": side, "two": replace(side, model="other")} for side in pair]
    unlike = [{"one": own, "two": other} for own, other in zip(pair, hostile, strict=True)]
    for sides, options, message in (
        (pair, {"max_change": "2%"}, "needs a --calibration"),
        (pair, {"calibration": {"typo": calibration}}, "name of the calibration typo"),
        (pair, {"calibration": tmp_path}, "is empty"),
        (pair, {"calibration": pair[0]}, "is a Profile"),
        (pair, {"calibration": tmp_path / "gone.json"}, "no file"),
        (renamed, {"calibration": calibration}, "One calibration cannot serve"),
        (unlike, {"calibration": {"two": calibration}}, "^two: The calibration"),
    ):
        with pytest.raises(pt.PartitionerError, match=message):
            pt.report(*sides, LINK, **options)


def test_a_tiny_share_is_printed_as_neither_zero_nor_an_exponent():
    shares = [format_value(share, "share") for share in (0, 2.6e-7, -2.6e-7, 3e-4)]
    assert shares == ["0%", "<0.0001%", ">-0.0001%", "0.03%"]


def test_letters_go_on_past_z(pair):
    plan = pt.plan(*pair, LINK)
    letters = Letters()
    plans = [replace(plan, stages=plan.stages * count) for count in range(1, 29)]
    assert [letters.of(own) for own in plans][-3:] == ["z", "aa", "ab"]
    assert letters.of(plans[1]) == "b"
