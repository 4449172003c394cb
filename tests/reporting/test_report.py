import csv
import getpass
import html
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.text import Text

import partitioner as pt
from partitioner.core.units import format_seconds
from partitioner.reporting.folder import write_folder
from tests.reporting.conftest import NAMES, POWERS

ALEXNET = "epyc-2-threads/alexnet-training-b8"


def needs(*programs):
    absent = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(absent), reason=f"needs {absent}")


def run(*command, **options):
    return subprocess.run(
        command, capture_output=True, text=True, errors="replace", check=False, **options
    )


def json_in_body(page):
    """What the page's scripts leave in its body, in a browser."""
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
        "--allow-file-access-from-files",
        "--virtual-time-budget=20000",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    flags.append(f"--user-data-dir={page.parent}/browser")
    dom = run("chromium", *flags, "--dump-dom", page.as_uri(), timeout=120).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def assert_legible(figure):
    """Every text that is drawn is 8 pt or more, on the page, and clear of every other."""
    drawn, draw = {}, Text.draw

    def spy(text, renderer):
        if text.get_visible() and text.get_text():
            drawn[text] = text.get_window_extent(renderer).padded(-0.8)
        draw(text, renderer)

    figure.render("png", dpi=figure.dpi)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", spy)
        figure.render("png", dpi=figure.dpi)
    assert drawn
    for text, box in drawn.items():
        assert text.get_fontsize() >= 8
        assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max), text
    for (one, box), (other, other_box) in itertools.combinations(drawn.items(), 2):
        assert not box.overlaps(other_box), (one, other)


@pytest.mark.parametrize(
    "case", ["alexnet", "preact", "private", "hostile", "pi", "nasnet", "folders"]
)
def test_figures_are_legible(case, request):
    options = {"style": "acm", **POWERS}
    if case == "hostile":
        pair = request.getfixturevalue("hostile")
        options |= {"edge": pair[1].scaled(5), "edge_link": pt.Link("20Mbps")}
    elif case == "private":
        server = pt.load("epyc-2-threads/preact-resnet56-training-b1")
        pair = server.scaled(30), server
        options |= {"private": "input", "objective": "throughput"}
    elif case == "folders":
        pair = "epyc-1-thread", "epyc-2-threads"
    elif case == "pi":
        pair = [
            pt.import_profile(request.getfixturevalue("shared_data") / f"edge/resnet101-{m}.csv")
            for m in ("pi4", "server")
        ]
        options["private"] = ["input", "labels"]
    else:
        if case == "nasnet":
            server = pt.import_profile(
                request.getfixturevalue("shared_data") / "pipedream/nasnetalarge.txt"
            )
        else:
            server = pt.load(
                ALEXNET if case == "alexnet" else "epyc-2-threads/preact-resnet56-inference-b1"
            )
        pair = server.scaled(50), server
    for figure in pt.report(
        *pair, ["wifi"] if case == "nasnet" else ["wifi", "4g"], **options
    ).figures.values():
        assert figure.get_figwidth() == pytest.approx(3.336, abs=0.001)
        assert_legible(figure)


def test_a_best_cut_through_two_branches_has_a_bar_of_its_own(tmp_path):
    rows = ["x,0,900,", "a,1,1,x", "a2,90,1,a", "b,1,1,x", "b2,90,1,b", "sum,1,1,a2 b2"]
    (path := tmp_path / "t.csv").write_text(
        "\n".join(["layer,forward_ms,output_kib,inputs", *rows])
    )
    server = pt.import_profile(path)
    report = pt.report(server.scaled(10), server, "wifi")
    labels = [text.get_text() for text in report.figures["cuts"].axes[0].get_xticklabels()]
    assert labels == ["(none)", "a", "a2", "b", "b2", "sum", "(best)"]
    assert report.tables["cuts-wifi"].rows()[-1]["cut"] == "after a + b"


def test_each_bar_lies_within_its_quartiles():
    server = pt.load("epyc-2-threads/preact-resnet56-training-b1")
    for row in pt.report(server.scaled(9), server, "wifi").tables["layers"].data:
        assert row["server_forward_q1_s"] <= row["server_forward_s"] <= row["server_forward_q3_s"]


def test_numbers_are_the_planners(hostile, written):
    with (written / "tables/best.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        plan = pt.plan(*hostile, row["link"])
        assert float(row["total_s"]) == plan.total_s
        assert float(row["over_all_device"]) == pytest.approx(
            plan.baselines.all_device_s / plan.total_s
        )
    assert (
        f"{{\\ptTotal}}{{{format_seconds(float(rows[0]['total_s'])).replace(' ', '~')}}}"
        in (written / "macros.tex").read_text()
    )
    methods = (written / "methods.md").read_text(encoding="utf-8")
    assert all(word in methods for word in ("imported", "scaled by 100", "predicted", "modelled"))
    for name in ("cuts", "layers", "bandwidth", "graph", "front", "speedups"):
        assert all(
            (written / f).exists()
            for f in (f"figures/{name}.pdf", f"figures/{name}.png", f"data/{name}.csv")
        )


def test_names_stay_text_and_nobody_is_named(written):
    page = (written / "index.html").read_text(encoding="utf-8")
    assert page.count("<script>") == 1 and html.escape(NAMES[3]) in page
    assert not re.search(r"""(src|href)=["'](?!data:)""", page)
    assert "\n'=SUM(1)," in (written / "tables/layers.csv").read_text(encoding="utf-8")
    assert r"| \$x\$ |" in (written / "tables/layers.md").read_text(encoding="utf-8")
    for content in contents(written).values():
        for secret in (f"{Path.home()}/", f"/{getpass.getuser()}/", str(written.parent)):
            assert secret.encode() not in content


@needs("pdflatex", "pdffonts", "pdftotext")
@pytest.mark.parametrize(
    ("style", "width"), [("ieee", "single"), ("acm", "single"), ("acm", "double")]
)
def test_latex_compiles_with_no_overfull_box_and_no_type_3(hostile, tmp_path, style, width):
    result = pt.load(Path(__file__).parents[1] / "stored/verification-1.json")
    if width == "double":
        pair, extra = (
            [pt.load(Path(__file__).parents[1] / "stored/profile-1.json")] * 2,
            {"verifications": [result]},
        )
    else:
        pair, extra = hostile, {"samples": 100, "batch_size": 1, "pin": {"a_b": "device"}}
    pt.report(*pair, "wifi", style=style, width=width, **POWERS, **extra).save(tmp_path)
    log = run("pdflatex", "-interaction=nonstopmode", "-halt-on-error", "report.tex", cwd=tmp_path)
    assert log.returncode == 0, log.stdout[-2000:]
    assert "Overfull" not in log.stdout and "too large" not in log.stdout, log.stdout[-3000:]
    fonts = run("pdffonts", tmp_path / "report.pdf").stdout
    assert "Type 3" not in fonts and not re.search(r" no +(yes|no) +(yes|no) ", fonts)
    text = "".join(run("pdftotext", tmp_path / "report.pdf", "-").stdout.split())
    assert width == "double" or all(name in text for name in NAMES[:3])


@needs("chromium")
def test_the_slider_agrees_with_plan(hostile, written, tmp_path):
    drag = """<script>
    const seen = [];
    for (let k = 0; k <= +slider.max; k++) {
      slider.value = k;
      slider.dispatchEvent(new Event("input"));
      const shown = ["cut", "total"].map(id => document.getElementById(id).textContent);
      seen.push([sliders[0].stops[k].uplink_bps, ...shown]);
    }
    const broken = [...document.images].filter(image => image.complete && !image.naturalWidth);
    document.body.textContent = JSON.stringify([seen, broken.length]);
    </script>"""
    (page := tmp_path / "page.html").write_bytes(
        (written / "index.html").read_bytes() + drag.encode()
    )
    seen, broken = json_in_body(page)
    assert not broken and len({cut for _, cut, _ in seen}) >= 3
    for rate, cut, total in seen:
        plan = pt.plan(*hostile, pt.Link.preset("wifi").at(rate * (1 + 1e-9)))
        assert (cut, total) == (plan.cut, format_seconds(plan.total_s))


@needs("chromium")
def test_after_back_the_page_shows_the_workload_that_it_names(hostile, tmp_path):
    device, server = hostile
    sides = {"a": device, "b": device.scaled(7)}, {"a": server, "b": server.scaled(7)}
    pt.report(*sides, "wifi").save(tmp_path / "report")
    (tmp_path / "away.html").write_text("<p>Elsewhere</p>")
    (
        page := tmp_path / "visit.html"
    ).write_text("""<iframe src="report/index.html"></iframe><script>
    const frame = document.querySelector("iframe");
    const part = id => frame.contentDocument.getElementById(id);
    const visits = [
      () => {
        part("workload").selectedIndex = 1;
        part("workload").dispatchEvent(new Event("change"));
        frame.contentWindow.location.href = frame.src.replace("report/index", "away");
      },
      () => history.back(),
      () => document.body.textContent =
        JSON.stringify([part("workload").value, part("total").textContent]),
    ];
    frame.onload = () => setTimeout(visits.shift(), 500);
    </script>""")
    name, total = json_in_body(page)
    assert total == format_seconds(pt.plan(sides[0][name], sides[1][name], "wifi").total_s)


@needs("chromium")
def test_the_slider_gives_the_edge_its_own_time(hostile, tmp_path):
    options = {"edge": hostile[1].scaled(5), "edge_link": pt.Link("20Mbps"), "pin": {"a_b": "edge"}}
    read = "<script>document.body.textContent = JSON.stringify(parts.textContent)</script>"
    files = pt.report(*hostile, "wifi", **options).files()
    (page := tmp_path / "page.html").write_bytes(files["index.html"] + read.encode())
    plan = pt.plan(*hostile, "wifi", **options)
    expected = f"edge {format_seconds(plan.edge_s)}, server {format_seconds(plan.server_s)}"
    assert plan.edge_s and json_in_body(page).endswith(expected)


def test_a_report_is_made_again_byte_for_byte(written, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = run("sh", written / "remake.sh", tmp_path / "again", env=os.environ | {"PATH": path})
    assert done.returncode == 0, done.stderr
    assert contents(tmp_path / "again") == contents(written)


def test_only_a_reports_own_files_are_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write_folder(tmp_path, {"a": b"1", "b/stale": b"1", "edited": b"1"})
    (tmp_path / "edited").write_text("mine now")
    for name in ("notes.txt", "edited", "notes.txt/under"):
        before = contents(tmp_path)
        with pytest.raises(pt.PartitionerError, match="in the way"):
            write_folder(tmp_path, {"a": b"2", name: b"2"})
        assert contents(tmp_path) == before
    write_folder(tmp_path, {"a": b"2"})
    assert {str(p): c for p, c in contents(tmp_path).items() if p.suffix != ".json"} == {
        "a": b"2",
        "notes.txt": b"mine",
        "edited": b"mine now",
    }


def test_results_give_frames_and_show_in_a_notebook(hostile):
    results = [hostile[0], pt.plan(*hostile, "4g"), pt.plan_all(*hostile, "4g"), pt.sweep(*hostile)]
    assert [len(result.to_frame()) for result in results[:3]] == [8, 1, 9]
    assert results[3].to_frame()["from_bps"].is_monotonic_increasing
    assert all("<table" in r._repr_html_() and "<script>" not in r._repr_html_() for r in results)
