"""A table beside a measured profile."""

import csv

import pytest
from msgspec.structs import replace

import partitioner as pt
from partitioner.core.profile import Timing

INFERENCE = "epyc-2-threads/alexnet-inference-b1"
TRAINING = "epyc-2-threads/alexnet-training-b8"


def measured(name):
    """Without what a table cannot hold, so that both give the same prices."""
    profile = pt.load(name)
    timings = tuple(Timing(t.forward_s, t.backward_s, t.update_s) for t in profile.timings)
    return replace(profile, timings=timings, wire=None)


def table(tmp_path, profile, without=(), first_row=None):
    """The profile as a chain, as hooks would write it."""
    pt.export_table(profile, tmp_path / "whole.csv")
    rows = list(csv.DictReader((tmp_path / "whole.csv").read_text().splitlines()))
    rows[0] |= first_row or {}
    with (tmp_path / "t.csv").open("w", newline="") as file:
        columns = [column for column in rows[0] if column != "inputs"]
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(row for row in rows if not row["layer"].startswith(("labels", *without)))
    return pt.import_profile(tmp_path / "t.csv")


def prices(device, server):
    return {plan.cut: plan.total_s for plan in pt.plan_all(device, server, "3g")}


@pytest.mark.parametrize("name", [INFERENCE, TRAINING])
def test_rows_that_hooks_miss_rule_out_no_cut(tmp_path, name):
    fast = measured(name)
    slow = fast.scaled(7)
    hooks = table(tmp_path, slow, ("flatten", "loss"))
    assert prices(hooks, fast) == pytest.approx(prices(slow, fast))
    assert prices(fast, hooks) == pytest.approx(prices(fast, slow))
    assert "no row for flatten" in " ".join(pt.plan(hooks, fast, "3g").notes)


def test_a_table_that_ends_early_is_a_head(tmp_path):
    server = measured(INFERENCE)
    head = table(tmp_path, server.scaled(7), ("flatten", "classifier.6"))
    whole = prices(server.scaled(7), server)
    del whole["all on the device"]
    assert prices(head, server) == pytest.approx(whole)
    assert "stops short of classifier.6" in " ".join(pt.plan(head, server, "3g").notes)


def test_a_large_gap_is_refused(tmp_path):
    server = measured(INFERENCE)
    with pytest.raises(pt.PartitionerError, match=r"no row for features\.0.* too much"):
        pt.plan(table(tmp_path, server, ("features",)), server, "3g")


@pytest.mark.parametrize("name", ["x", "input"])
@pytest.mark.parametrize(("stated", "sent"), [(30_000, 30_000), (602_000, 602_112), (0, 602_112)])
def test_a_tables_input_size_is_what_is_sent(tmp_path, name, stated, sent):
    server = measured(INFERENCE)
    phone = table(tmp_path, server, first_row={"layer": name, "output_bytes": stated})
    assert pt.plan(phone, server, "4g", at="input").up_bytes == sent
    assert pt.plan(phone, server, "4g", at="input", input_size="9kB").up_bytes == 9000


def test_a_size_that_could_be_either_inputs_is_refused(tmp_path):
    server = measured("epyc-2-threads/siamese-inference")
    second = server.graph.inputs[1].name
    phone = table(tmp_path, server, (second,), {"layer": "input", "output_bytes": 99})
    with pytest.raises(pt.PartitionerError, match="Name the inputs as it does"):
        pt.plan(phone, server, "4g")
