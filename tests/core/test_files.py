import json
from pathlib import Path

import pytest

import partitioner as pt
from partitioner.core.files import write_atomically
from partitioner.core.library import load_profiles

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("path", sorted(STORED.glob("*.json")), ids=lambda path: path.name)
def test_files_of_each_released_format_open_whole(path, tmp_path):
    pt.load(path).save(tmp_path / "again.json")
    saved, stored = (json.loads(own.read_text()) for own in (tmp_path / "again.json", path))
    assert holds(saved, stored | {"version": type(pt.load(path)).VERSION})


def holds(saved, stored):
    """A migration may add keys, and must change no value."""
    if isinstance(stored, dict):
        return all(key in saved and holds(saved[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(saved) == len(stored) and all(map(holds, saved, stored))
    return saved == stored


def test_a_version_1_profile_learns_which_nodes_share_state():
    """The model is `c(b(a(x)) + last)`, where `last` is a buffer with the previous call's `x`."""
    profile = pt.load(STORED / "profile-1-state.json")
    assert [tie.shares_state for tie in profile.graph.ties] == [True] * len(profile.graph.ties)
    assert "c" in pt.plan(profile.scaled(1e6), profile, "wifi", private="x").device_nodes


def test_a_version_1_plan_learns_what_version_2_states():
    plan = pt.load(STORED / "plan-1.json")
    assert (plan.note_kinds, plan.device_type) == (("raw_input", "scale", "caveat", "caveat"), None)


@pytest.mark.parametrize(
    ("source", "device_type"),
    [
        ("measured on AMD EPYC, 1 thread", "cpu"),
        ("measured on Apple M2, 8 threads", "cpu"),
        ("measured on Apple M2 GPU", "mps"),
        ("measured on NVIDIA H100", "cuda"),
        ("measured on NVIDIA H100, scaled ×2", None),
        ("imported", None),
    ],
)
def test_a_version_1_plan_learns_its_device_type(tmp_path, source, device_type):
    stored = json.loads((STORED / "plan-1.json").read_text("utf-8"))
    stored["sources"]["device"] = source
    stored["notes"] = ["The labels leave the device.", "scaled_attn stays whole: it leaves state."]
    (tmp_path / "p.json").write_text(json.dumps(stored))
    plan = pt.load(tmp_path / "p.json")
    assert (plan.device_type, plan.note_kinds) == (device_type, ("labels", "caveat"))


def test_a_version_1_file_that_cannot_be_migrated_is_called_damaged(tmp_path):
    stored = json.loads((STORED / "profile-1-state.json").read_text())
    stored["graph"]["ties"] = [7]
    (tmp_path / "p.json").write_text(json.dumps(stored))
    with pytest.raises(pt.PartitionerError, match="damaged"):
        pt.load(tmp_path / "p.json")


def test_a_profile_may_have_timed_other_codecs(tmp_path):
    stored = json.loads((STORED / "profile-1.json").read_text())
    stored["wire"]["packing"]["later"] = stored["wire"]["packing"].pop("int8")
    (tmp_path / "p.json").write_text(json.dumps(stored))
    profile, whole = pt.load(tmp_path / "p.json"), pt.load(STORED / "profile-1.json")
    assert set(profile.wire.packing) == {"fp32", "fp16", "later"}
    plans = [pt.plan(own, own, "4g", precision="fp16") for own in (profile, whole)]
    assert plans[0] == plans[1]
    with pytest.raises(pt.PartitionerError, match="what packing int8 takes"):
        pt.plan(profile, profile, "4g", precision="int8")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_opens_and_can_be_replaced(tmp_path, encoding):
    text = json.dumps(json.loads((STORED / "profile-1.json").read_text()), indent=2, sort_keys=True)
    (tmp_path / "p.json").write_text(text, encoding=encoding, newline="\r\n")
    assert pt.load(tmp_path / "p.json") == pt.load(STORED / "profile-1.json")
    pt.load(STORED / "profile-1.json").scaled(2).save(tmp_path / "p.json")
    assert pt.load(tmp_path / "p.json").scale == 2


@pytest.mark.parametrize(
    "content",
    [
        b"import torch",
        b'HEADER = {"format": "partitioner-link"}',
        b'{"start": {}, "end": {}}',
        b'{"format": 3}',
        b"[]",
        b"\x80\x02binary",
        (STORED / "plan-1.json").read_bytes(),
    ],
    ids=range(7),
)
def test_nothing_replaces_a_file_of_another_kind(tmp_path, content):
    (path := tmp_path / "mine.csv").write_bytes(content)
    with pytest.raises(pt.PartitionerError, match="Name another file"):
        pt.Link("1Mbps").save(path)
    with pytest.raises(pt.PartitionerError, match="Name another file"):
        pt.export_table(pt.load(STORED / "profile-1.json"), path)
    assert [(p, p.read_bytes()) for p in tmp_path.iterdir()] == [(path, content)]


def test_an_empty_file_holds_nothing_to_lose(tmp_path):
    (path := tmp_path / "link.json").touch()
    pt.Link("1Mbps").save(path)
    assert pt.load(path) == pt.Link("1Mbps")


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_an_export_is_replaced_until_it_is_edited(tmp_path, name):
    profile = pt.load(STORED / "profile-1.json")
    for scale in (1, 2, 3):
        pt.export_table(profile.scaled(scale), path := tmp_path / name)
        assert pt.import_profile(path).total_s == pytest.approx(scale * profile.total_s)
    with pytest.raises(pt.PartitionerError, match="holds a table"):
        profile.save(path)
    path.write_bytes(edited := path.read_bytes() + b"\n")
    with pytest.raises(pt.PartitionerError, match="not a table as Partitioner wrote it"):
        pt.export_table(profile, path)
    assert path.read_bytes() == edited
    path.unlink()
    pt.export_table(profile, path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda d: d.update(version=99), "newer format version 99"),
        (lambda d: d.pop("format"), "format is not stated"),
        (lambda d: d.pop("graph"), "missing required field `graph`"),
        (lambda d: d["timings"][1].update(forward_s=-1), r">= 0.*timings\[1\].forward_s"),
        (lambda d: d["timings"][1].update(forward_s=float("nan")), "NaN"),
        (lambda d: d["timings"].pop(), "timings for"),
        (lambda d: d["timings"][0]["forward_samples_s"].pop(), "different numbers of samples"),
        (lambda d: d["graph"]["nodes"][0].update(inputs=[99]), "refers to a node or a tensor"),
        (lambda d: d["graph"]["nodes"][0].update(after=[2]), "comes before its own input"),
        (lambda d: d["memory"]["released"].pop(), "memory record"),
    ],
)
def test_damaged_profiles(damage, cause, tmp_path):
    content = json.loads((STORED / "profile-1.json").read_text())
    damage(content)
    (tmp_path / "p.json").write_text(json.dumps(content))
    with pytest.raises(pt.PartitionerError, match=f"p.json.*{cause}"):
        pt.load(tmp_path / "p.json")


def test_a_failed_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "p.json").write_text("old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(pt.PartitionerError, match="No space left"):
        write_atomically(path, b"new")
    assert [(p, p.read_text()) for p in tmp_path.iterdir()] == [(path, "old")]


def test_shipped_profiles_open_by_name_and_plan_together():
    names = pt.shipped_profiles()
    assert len(names) >= 28
    for name in names:
        profile = pt.load(name)
        other = pt.load(next(n for n in names if n.partition("/")[2] == name.partition("/")[2]))
        assert (profile.source, profile.scale) == ("measured", 1)
        assert pt.plan(profile, other, "wifi").status == "optimal"


def test_the_shipped_calibration_wins_as_the_readme_says(cli):
    profile = "epyc-pretrained/resnet50.a1_in1k-inference-b1"
    question = [profile, profile, "--device-scale=20", "--link=4g", "--private=input"]
    printed = cli("plan", *question, "--calibration=calibrations/resnet50.a1_in1k").out
    readme = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
    assert printed[: printed.index("The device is scaled")] in readme


@pytest.mark.parametrize("machine", ["epyc-1-thread", "epyc-2-threads", "h100"])
def test_a_shipped_name_with_a_batch_has_that_batch(machine):
    folder = load_profiles(machine)
    assert len(folder) == 24
    for name, profile in folder.items():
        assert pt.load(f"{machine}/{name}") == profile
        assert name.endswith(f"-b{profile.batch_size}") or name.startswith("siamese")
