import json
import re
import shlex
import shutil
from pathlib import Path

import msgspec
import pytest

import partitioner as pt
from partitioner.core.documents import DOCUMENTS
from scripts.write_schemas import FOLDER, schema_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```(sh|python|csv)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    for language, code in examples(page):
        if language == "csv":
            Path("table.csv").write_text(code)
        elif language == "python":
            exec(code, {})
        else:
            for program, *words in map(shlex.split, code.replace("\\\n", "").splitlines()):
                done = cli(*words)
                assert (program, done.status) == ("partitioner", 0), done.err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}" in path.read_text("utf-8").lower()


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in pt.__all__ if not (getattr(pt, name) and name in page)] == []


@pytest.mark.parametrize("kind", DOCUMENTS)
def test_schemas_are_current_and_fit_real_files(kind):
    schema = json.loads((FOLDER / f"{kind.FORMAT}.json").read_text())
    # Earlier releases of msgspec spell the same schema in another way.
    if tuple(map(int, msgspec.__version__.split(".")[:2])) >= (0, 23):
        assert schema == json.loads(json.dumps(schema_of(kind)))
    stored = json.loads((ROOT / f"tests/stored/{kind.FORMAT}-{kind.VERSION}.json").read_text())
    pytest.importorskip("jsonschema").validate(stored, schema)
