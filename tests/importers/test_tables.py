import re
import zipfile

import openpyxl
import pytest
from msgspec.structs import replace

import partitioner as pt
from partitioner.importers import cells

CLEAN = """layer,forward_ms,backward_ms,output_bytes,parameter_bytes,inputs
x,0,0,150528,0,
a,1.5,3.125,2048,100,x
b,1200.25,0.5,10,0,a
sum,2,4,10,0,a b
"""
GERMAN = """Messung am Pi;;;;;

Layer;Forward (ms);Backward [µs];Output Bytes;Parameter_Bytes;Inputs
x;0;0;150.528;0;
;;;;;
a;1,5;3125;2.048;100;x
b;1.200,25;500;10;0;a
sum;2;4000;10;0;a b
"""


CHAIN = """layer,forward_ms,backward_ms,output_bytes
x,0,0,1000
a,1.5,3,800
b,12.25,20,400
c,0.5,1,400
d,3,7,40
"""


def imported(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    return pt.import_profile(tmp_path / "t.csv", **options)


def test_a_clean_table(tmp_path):
    profile = imported(tmp_path, CLEAN)
    assert (profile.mode, profile.total_s) == ("training", pytest.approx(1.211375))
    assert [(t.size_bytes, t.needs_gradient) for t in profile.graph.tensors] == [
        (150528, False),
        (2048, True),
        (10, True),
        (10, True),
    ]
    assert profile.graph.predecessors == [set(), {0}, {0, 1}]
    assert imported(tmp_path, CLEAN, mode="inference").total_s == pytest.approx(1.20375)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("150528", '"150,528"').replace("1200.25", '"1,200.25"'),
        "\n".join(CLEAN.splitlines()[k] for k in (0, 1, 4, 3, 2)),
        GERMAN,
        CLEAN.replace("inputs", "parents"),
        CLEAN.replace("backward_ms", "bw_ms").replace("forward_ms", "Fwd time (millis)"),
        CLEAN.replace("a b", '"a, b"'),
        CLEAN.replace("a b", "\"['a', 'b']\""),
        CLEAN + "Sum,1203.75,7.625,152596,100,\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    clean, found = imported(tmp_path, CLEAN), imported(tmp_path, text)
    assert found.graph == clean.graph
    assert [t.total_s for t in found.timings] == pytest.approx([t.total_s for t in clean.timings])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("100,x", "100,x b", "Row [34] is on a cycle"),
        ("a b", "a bb", "Row 5 has the unknown input 'bb'. Did you mean 'b'"),
        ("sum,", "a,", "Row 5 repeats the name 'a' of Row 3"),
        ("1.5", "", "Row 3: forward_ms is empty"),
        ("1.5", "-1.5", "Row 3: forward_ms is '-1.5', and cannot be negative"),
        ("1.5", "NaN", "Row 3: forward_ms is 'NaN', which is not a finite"),
        ("1.5", "1,5", "Row 3 has more cells than the header"),
        ("sum,2,4,10,0,a b", "Total,2,4,10,0,", "Row 5 is a total"),
        ("0,a b", "0,", "Row 5 must be the model's input"),
        ("inputs", "comes after", "column comes_after is unknown. Name it inputs"),
        ("backward_ms", "grad_ms", "column grad_ms is unknown. Name it backward_ms or update_ms"),
        ("backward_ms", "bwd", "column bwd is unknown. Name it backward_s or"),
        ("forward_ms", "forward (?s)", r"column forward_\?s is unknown"),
        ("100,x", '100,"x', "Row 3 has a cell that holds further rows"),
        ("2048", "2.048", "Row 3: output_bytes is '2.048', whose mark may"),
        ("forward_ms", "forward", "column forward is unknown. Name it forward_s or"),
        ("backward_ms", "backwrad_ms", "column backwrad_ms is unknown"),
        ("output_bytes", "output_kb", "column output_kb is unknown"),
        ("backward_ms", "forward_s", "forward_ms and forward_s say the same"),
        ("layer,", "name,", "No row has the column 'layer'"),
    ],
)
def test_mistakes_are_reported_with_their_row(tmp_path, old, new, cause):
    with pytest.raises(pt.PartitionerError, match=f"t.csv. .*{cause}"):
        imported(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_each_encoding_that_excel_saves(tmp_path, encoding):
    text = GERMAN.replace("sum;", "Größe×2;")
    found = imported(tmp_path, text, encoding)
    assert found == imported(tmp_path, text)
    assert (found.graph.nodes[2].name, found.timings[2].backward_s) == ("Größe×2", 0.004)


def test_utf8_is_never_taken_for_another_encoding(tmp_path):
    profile = imported(tmp_path, "layer;forward_ms;output_bytes\nb_→0;0;8\nA€1;1,5;8\n")
    assert [tensor.name for tensor in profile.graph.tensors] == ["b_→0", "A€1"]


@pytest.mark.parametrize(
    "text",
    [
        CHAIN + "Sum,17.25,31,2640\n",
        CHAIN + "Gesamt,17.25,31,2640\n",
        CHAIN + "合计,17.3,31,1640\n",
        CHAIN + "whole model,17.25,31,\n",
        CHAIN + ",17.25,31,2640\n",
        CHAIN + "Total,17.25,31,1000\n",
        CHAIN.replace("x,0", "net,17.25,31,2640\nx,0"),
        CHAIN.replace("c,0.5", "Subtotal,13.75,23,2200\nc,0.5")
        + "Subtotal,3.5,8,440\nTotal,17.25,31,2640\n",
    ],
)
def test_totals_are_known_by_their_arithmetic(tmp_path, text):
    clean, found = imported(tmp_path, CHAIN), imported(tmp_path, text)
    assert (found.graph, found.timings) == (clean.graph, clean.timings)
    assert "adds up other rows" in found.notes[0]


@pytest.mark.parametrize(
    "row", ["Summe,17.25,31,1000", "Mittelwert,3.45,6.2,528", "Sum,15,31,2640", "Total,9,9,9"]
)
def test_a_row_that_may_be_a_total_is_refused(tmp_path, row):
    with pytest.raises(pt.PartitionerError, match="Row 7 is a total, an average"):
        imported(tmp_path, CHAIN + row)


def test_a_last_row_that_is_the_exact_sum_of_three_times_is_refused(tmp_path):
    text = "layer,forward_ms,output_bytes\nx,0,588\na,41,196\nb,88,196\nc,3,4\nGesamt,132,4"
    with pytest.raises(pt.PartitionerError, match="Row 6 is a total, an average"):
        imported(tmp_path, text)


@pytest.mark.parametrize(
    "rows",
    ["x,0,8\na,1,8\nb,2,8\nc,3,8", "x,0,8\na,1,8\nb,1,8\nc,1,16", "x,0,8\na,5,8\nb,7,8\nsum,1,8"],
)
def test_layers_that_resemble_totals_stay(tmp_path, rows):
    assert len(imported(tmp_path, "layer,forward_ms,output_bytes\n" + rows).graph.nodes) == 3


HEAD = "layer,forward_ms,output_bytes\ninput,0,6000\n"
FEATURES = "features.0,10,8000\nfeatures.1,2,8000\nfeatures.2,7,2000\n"
HEADS = "head.0.fc,5,400\nhead.0.act,1,40\n"


@pytest.mark.parametrize(
    "rows",
    [
        f"{FEATURES}features,19,2000\n{HEADS}head.0,6,40\nhead,6,40\n",
        f"features,20.5,2000\n{FEATURES}head,7.1,40\nhead.0,6.5,40\n{HEADS}",
        f",27,40\nfeatures,20,2000\n{FEATURES}head,0,0\nhead.0,6.5,40\n{HEADS}",
        f"{FEATURES}{HEADS}head,6.2,40\nhead.0,,\n",
        f"{FEATURES}{HEADS}Total time,26,40\n",
        f"{FEATURES}{HEADS}Total (ms),26,0\n",
        f"{FEATURES}{HEADS}Total with overhead,28,123\n",
        f"{FEATURES}{HEADS}Total,25,\nend-to-end,27,\n",
        f"End-to-end latency,26,40\n{FEATURES}{HEADS}",
    ],
)
def test_containers_and_timed_totals_are_left_out(tmp_path, rows):
    clean, found = imported(tmp_path, HEAD + FEATURES + HEADS), imported(tmp_path, HEAD + rows)
    assert (found.graph, found.total_s) == (clean.graph, pytest.approx(0.025))
    assert found.notes and all("left out" in note for note in found.notes)


def test_an_input_that_loads_as_long_as_the_model_runs_is_no_total(tmp_path):
    found = imported(tmp_path, HEAD.replace("input,0", "input,20") + FEATURES)
    assert found.notes == ("input is an input, so its time counts as 0.",)


def test_each_call_of_a_container_holds_its_own_children(tmp_path):
    rows = "t,3.1,8\nt.a,1,9\nt.b,2,8\nt#2,9.2,8\nt.a#2,4,9\nt.b#2,5,8\n"
    assert imported(tmp_path, HEAD + rows).total_s == pytest.approx(0.012)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (f"features,26,2000\n{FEATURES}", "Row 3, 'features', takes 26.0 ms .* 19.0 ms"),
        (f"features,90,2000\n{FEATURES}", "If its time includes theirs"),
        ("conv,2,80\nconv.relu,2,80\n", "If it is a layer of its own"),
        (f"{FEATURES}Total time,40,7\n", "Row 6 is a total"),
        (f"{FEATURES}Total with loading,40,7\n", "Row 6 is a total"),
        (f"{FEATURES}Gesamtzeit,20,2000\n", "Row 6 is a total"),
        (f"{FEATURES}Gesamtzeit,60,2000\n", "Row 6 is a total"),
        (f"AlexNet,20,2000\n{FEATURES}", "Row 3 is a total"),
    ],
)
def test_doubtful_containers_and_totals_are_refused(tmp_path, rows, cause):
    with pytest.raises(pt.PartitionerError, match=cause):
        imported(tmp_path, HEAD + rows)


@pytest.mark.parametrize(
    ("rows", "total_s", "notes"),
    [
        ("conv,10,80\nconv.relu,2,80\n", 0.012, 1),
        ("b,12.3,80\nb.conv,10,80\nb.conv.relu,1,80\nb.pool,1,80\n", 0.012, 2),
        (f"{FEATURES}fc,20,40\n", 0.039, 1),
        (f"{FEATURES}fc,60,40\n", 0.079, 1),
        ("a,1,8\nb,2,8\nc,3,8\nd,50,8\n", 0.056, 1),
        (f"input.norm,1,6000\n{FEATURES}total_loss,1,4\n", 0.021, 0),
    ],
)
def test_layers_that_resemble_containers_or_timed_totals_stay(tmp_path, rows, total_s, notes):
    found = imported(tmp_path, HEAD + rows)
    assert (found.total_s, len(found.notes)) == (pytest.approx(total_s), notes)


@pytest.mark.parametrize(
    "names", [("a", "a.0", "a.1", "z"), ("a", "b", "c", "Total time"), ("a", "b", "c", "d")]
)
def test_a_chain_that_resembles_containers_or_totals_survives_export(tmp_path, names):
    rows = zip(names, (3, 1, 2, 6.2), ("x", *names), strict=False)
    text = "layer,forward_ms,output_bytes,inputs\nx,0,8,\n"
    profile = imported(tmp_path, text + "".join(f"{n},{ms},8,{read}\n" for n, ms, read in rows))
    pt.export_table(profile, tmp_path / "out.csv")
    again = pt.import_profile(tmp_path / "out.csv")
    assert (again.graph, again.total_s, again.notes) == (profile.graph, pytest.approx(0.0122), ())


def test_a_row_that_reads_another_is_never_a_total(tmp_path):
    text = CLEAN + "Total,1203.75,7.625,152596,100,sum\n"
    assert imported(tmp_path, text).graph.nodes[-1].name == "Total"


def test_columns_that_are_not_read_are_named(tmp_path):
    header, *rows = CHAIN.splitlines()
    extra = ",Type,forward_std_ms,total_ms,FLOPs"
    found = imported(tmp_path, "\n".join([header + extra, *(f"{row},Conv,1,2,3" for row in rows)]))
    assert found.timings == imported(tmp_path, CHAIN).timings
    assert found.notes == ("These columns are not read: type, forward_std_ms, total_ms, flops.",)


def test_a_workbook_that_understates_its_range_is_read_whole(tmp_path):
    profile = imported(tmp_path, CHAIN)
    pt.export_table(profile, tmp_path / "whole.xlsx")
    with (
        zipfile.ZipFile(tmp_path / "whole.xlsx") as whole,
        zipfile.ZipFile(tmp_path / "stale.xlsx", "w") as stale,
    ):
        for name in whole.namelist():
            part = re.sub(rb'<dimension ref="[^"]*"', b'<dimension ref="A1:E3"', whole.read(name))
            stale.writestr(name, part)
    assert pt.import_profile(tmp_path / "stale.xlsx").graph == profile.graph


def test_a_mark_that_could_be_either_is_refused(tmp_path):
    with pytest.raises(pt.PartitionerError, match="Row 3: forward_ms is '1,250', whose mark may"):
        imported(tmp_path, "layer;forward_ms;output_bytes\nx;0;8\na;1,250;8")


@pytest.mark.parametrize("name", ["conv", "image_encoder", "input_proj", "data_bn", "InputNorm"])
def test_a_chain_must_start_with_its_input(tmp_path, name):
    with pytest.raises(pt.PartitionerError, match="Row 2 must be the model's input"):
        imported(tmp_path, f"layer,forward_ms,output_bytes\n{name},2,8\nfc,1,8")


@pytest.mark.parametrize("name", ["x", "Input0", "input_ids", "images", "DataLoader", "load data"])
def test_an_inputs_time_is_loading(tmp_path, name):
    assert imported(tmp_path, f"layer,forward_ms,output_bytes\n{name},2,8\nfc,1,8").total_s == 0.001


@pytest.mark.parametrize("ending", ["csv", "xlsx"])
@pytest.mark.parametrize(("outputs", "down_bytes"), [((1, 3), 800 + 400), ((3, 4), 400 + 40)])
def test_an_export_keeps_what_the_model_returns(tmp_path, ending, outputs, down_bytes):
    chain = imported(tmp_path, CHAIN, mode="inference")
    path = tmp_path / f"out.{ending}"
    pt.export_table(replace(chain, graph=replace(chain.graph, outputs=outputs)), path)
    again = pt.import_profile(path)
    assert pt.plan(again, again, "4g", at="input").down_bytes == down_bytes


def test_returned_is_yes_or_no(tmp_path):
    with pytest.raises(pt.PartitionerError, match="Row 3: returned is 'ja'"):
        imported(tmp_path, "layer,forward_ms,output_bytes,returned\nx,0,8,\na,1,8,ja")


def test_too_many_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "MAX_LAYERS", 3)
    with pytest.raises(pt.PartitionerError, match="limit of 3 rows"):
        imported(tmp_path, CLEAN)


@pytest.mark.parametrize("ending", ["csv", "xlsx"])
def test_export_comes_back_the_same_and_names_stay_text(tmp_path, ending):
    profile = imported(tmp_path, CLEAN.replace("sum,", "=SUM(1),"))
    pt.export_table(profile, path := tmp_path / f"out.{ending}")
    again = pt.import_profile(path)
    assert (again.graph, again.total_s) == (profile.graph, pytest.approx(profile.total_s))
    if ending == "csv":
        assert "\n'=SUM(1)," in path.read_text()
    else:
        assert openpyxl.load_workbook(path).active["A5"].data_type == "s"


def test_a_phones_table_plans_with_a_measured_server(tmp_path):
    server = replace(pt.load("epyc-2-threads/siamese-inference"), wire=None)
    pt.export_table(server.scaled(30), tmp_path / "phone.csv")
    phone = pt.import_profile(tmp_path / "phone.csv")
    assert pt.plan(phone, server, "4g").baselines.all_device_s == pytest.approx(30 * server.total_s)
    with pytest.raises(pt.PartitionerError, match="the node 'a'"):
        pt.plan(imported(tmp_path, CLEAN, mode="inference"), server, "4g")


@pytest.mark.parametrize(
    ("row", "message"),
    [("mean,3,13", "an average"), ("max,6,600", "a maximum"), ("# d,2,4", "commented out")],
)
def test_a_last_row_that_is_no_layer_is_refused_in_a_short_table_too(tmp_path, row, message):
    table = "layer,forward_ms,output_bytes\nx,0,600\na,1,30\nb,2,6\nc,6,3\n"
    with pytest.raises(pt.PartitionerError, match=message):
        imported(tmp_path, table + row)
    assert len(imported(tmp_path, table + "mean,0.1,4\nmax,0.1,4").graph.nodes) == 5
