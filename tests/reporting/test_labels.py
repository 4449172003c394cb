"""Each figure, table and sentence is about what it says it is about."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

import partitioner as pt
from partitioner.core.units import format_bytes
from partitioner.reporting.api import remake
from partitioner.reporting.study import link_names
from partitioner.reporting.summaries import sweep_lines
from partitioner.reporting.verifications import verification_lines

STORED = Path(__file__).parents[1] / "stored"
ALEXNET = "epyc-2-threads/alexnet-training-b8"


def test_a_links_name_has_no_exponent():
    links = tuple(map(pt.Link, ["100kbps", "5.854Mbps", "20Mbps", "1Gbps", "25Gbps"]))
    assert link_names(links) == [f"{n} Mbit/s" for n in ("0.1", "5.85", "20", "1000", "25000")]


def crosses(axes):
    (line,) = (line for line in axes.lines if line.get_label() == "Not allowed")
    return line.get_xdata().tolist()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("preact-resnet56-training-b128", {}),
        ("preact-resnet56-training-b128", {"private": "labels"}),
        ("siamese-training", {}),
    ],
)
def test_each_bar_is_the_cut_after_the_layer_that_it_names(name, options):
    server = pt.load(f"epyc-2-threads/{name}")
    pair, links = (
        (server.scaled(4), server),
        [pt.Link("1Mbps"), pt.Link("30Mbps"), pt.Link("1Gbps")],
    )
    panels = pt.report(*pair, links, **options).figures["cuts"].axes
    names = [text.get_text() for text in panels[-1].get_xticklabels()]
    assert names[0] == "(none)" and "loss" in names and len(names) <= 26
    for axes, link in zip(panels, links, strict=True):
        unit_s = 1e-3 if "(ms)" in axes.get_ylabel() else 1.0
        best_s = pt.plan(*pair, link, **options).total_s
        heights_s = dict.fromkeys(names, 0.0)
        for bar in axes.patches:
            heights_s[names[round(bar.get_center()[0])]] += unit_s * bar.get_height()
        heights_s.pop("(best)", None)
        for label, height_s in heights_s.items():
            plan = pt.plan(*pair, link, at=label.replace("(none)", "input"), **options)
            assert height_s == pytest.approx(min(plan.total_s, 12 * best_s)), label


@pytest.mark.parametrize("private", ["input", "labels"])
def test_a_forbidden_baseline_is_marked_wherever_it_shows(private):
    server = pt.load(ALEXNET)
    report = pt.report(server.scaled(20), server, "wifi", private=private, objective="throughput")
    (row,) = report.tables["best"].rows()
    assert row["forbidden"] == "server"
    assert crosses(report.figures["speedups"].axes[0]) == [row["over_all_server"]]
    legend = [text.get_text() for text in report.figures["bandwidth"].legends[0].get_texts()]
    assert legend == [
        "Best cut for throughput",
        "All on the device",
        "All on the server (not allowed)",
    ]


def test_the_drawing_counts_what_returns_to_the_device_by_way_of_an_edge():
    server = pt.load(ALEXNET)
    options = {"edge": server.scaled(9), "edge_link": pt.Link("1Gbps"), "private": ["x", "labels"]}
    figure = pt.report(server.scaled(30), server, "wifi", **options).figures["graph"]
    cuts = [text.get_text() for text in figure.axes[0].texts if text.get_text().startswith("cut:")]
    assert cuts[-1] == f"cut: 1 tensor, {format_bytes(8 * 4096 * 4)}"


@pytest.mark.parametrize(
    ("other_s", "allowed", "in_turns"), [(1.05, True, True), (2, True, False), (0.5, False, False)]
)
def test_cuts_were_timed_in_turns_only_if_the_chosen_one_had_a_rival(other_s, allowed, in_turns):
    stored = pt.load(STORED / "verification-1.json")
    chosen = replace(stored.cuts[0], chosen=True, measured_s=1.0)
    other = replace(stored.cuts[1], chosen=False, measured_s=other_s, allowed=allowed)
    result = replace(stored, cuts=(chosen, other), regret=0.0)
    assert ("in turns" in " ".join(verification_lines(result))) == in_turns
    if not allowed:
        profile = pt.load(STORED / "profile-1.json")
        report = pt.report(profile, profile, "wifi", verifications=[result])
        assert len(crosses(report.figures["verification"].axes[0])) == 1


def test_the_methods_claim_no_halves_that_were_not_timed():
    timed = pt.load(ALEXNET)
    untimed = replace(timed, method=replace(timed.method, halves_timed=0))
    assert "halves alone" in pt.report(timed, timed, "wifi").methods
    assert "halves alone" not in pt.report(untimed, untimed, "wifi").methods


def test_saved_inputs_with_a_batch_that_was_not_measured_give_the_right_epoch(tmp_path):
    profile = pt.load(ALEXNET)
    inputs = json.loads(pt.report(profile, profile, "wifi", samples=640).files()["inputs.json"])
    inputs["options"]["batch_size"] = 64
    (tmp_path / "inputs.json").write_text(json.dumps(inputs))
    (row,) = remake(tmp_path).tables["best"].data
    assert row["epoch_s"] == pytest.approx(80 * row["total_s"])


@pytest.mark.parametrize("name", ["scaled_attn", "leaves", "The raw input"])
def test_a_caveat_is_kept_whatever_its_words(name):
    server = pt.load(ALEXNET)
    caveat = f"{name} stays whole, and so does the {name} beside it."
    server = replace(server, graph=replace(server.graph, notes=(caveat,)))
    device = server.scaled(20)
    methods = pt.report(device, server, "wifi", private="input").methods
    assert caveat in methods
    assert "labels leave" not in methods and "a what-if, not a measurement" not in methods
    lines = sweep_lines(pt.sweep(device, server, private="input"))
    assert caveat in lines
    assert not any("leaves the device" in line for line in lines if isinstance(line, str))


def test_a_version_1_report_is_remade_with_its_profiles_migrated():
    """It holds `profile-1-state.json`, in which the private `x` reaches `c` by way of a buffer."""
    report = remake(STORED / "report-1")
    assert [row["cut"] for row in report.tables["best"].data] == ["all on the device"]
    (case,) = json.loads(report.files()["inputs.json"])["cases"]
    assert all(tie["shares_state"] for tie in case["device"]["graph"]["ties"])
