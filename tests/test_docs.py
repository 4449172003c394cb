import inspect
import json
import re
import shlex
import shutil
from pathlib import Path

import msgspec
import pytest
import typer

import partitioner as pt
from partitioner.cli.app import app
from partitioner.core.documents import DOCUMENTS
from scripts.write_schemas import FOLDER, schema_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands
PAGE_OF_COMMAND = {
    **dict.fromkeys(["profile", "profile-all", "show"], "profiling.md"),
    **dict.fromkeys(["import", "export"], "importing.md"),
    **dict.fromkeys(["plan", "sweep"], "planning.md"),
    **dict.fromkeys(["serve", "link"], "serving.md"),
    "verify": "verifying.md",
    "calibrate": "compression.md",
    "report": "reports.md",
}


def examples(page):
    return re.findall(r"^```(sh|python|csv)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page).lower(), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def spans(text):
    return re.findall(r"`([^`]+)`", text)


def code_on(page):
    """The page's code spans and blocks."""
    blocks = re.findall(r"^```\w*\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    return "\n".join([*spans(prose(page)), *blocks])


def options_on(page):
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", code_on(ROOT / "docs" / page)))


def options_of(command):
    """Each option, as all of its spellings."""
    return {tuple(p.opts) for p in COMMANDS[command].params if p.param_type_name == "option"}


def api_entries(text):
    """The names that begin a code span, each with the words in its brackets."""
    entries = (re.fullmatch(r"(?:pt\.)?(\w+)(?:\((.*)\))?", span) for span in spans(text))
    return [(entry[1], re.findall(r"\w+", entry[2] or "")) for entry in entries if entry]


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
        assert not anchor or anchor in anchors(path)


@pytest.mark.parametrize("name", pt.__all__)
def test_every_public_name_is_documented(name):
    """A function heads a row of the table. A class may be named anywhere, as what one gives."""
    text = prose(ROOT / "docs/api.md")
    if not inspect.isclass(getattr(pt, name)):
        text = "\n".join(re.findall(r"^\|(.*?)\|", text, re.M))
    assert name in dict(api_entries(text))


def test_the_table_has_only_public_names_and_each_with_its_keywords():
    text = prose(ROOT / "docs/api.md")
    entries = api_entries("\n".join(re.findall(r"^\|(.*?)\|", text, re.M)))
    assert [name for name, _ in entries if name not in pt.__all__] == []
    # The text under the table gives these as `edge=`.
    shared = re.findall(r"`(\w+)=`", text)
    for name, words in entries:
        parameters = inspect.signature(getattr(pt, name)).parameters.values()
        keywords = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        assert keywords <= {*words, *shared}, name


# Only the script that a report holds calls `remake`.
@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"remake"}))
def test_every_command_is_documented_with_its_options(command):
    page = PAGE_OF_COMMAND[command]
    assert re.search(rf"\bpartitioner {command}(?![\w-])", code_on(ROOT / "docs" / page))
    options = options_of(command)
    # These commands take over options that are described once, on another page.
    if command in ("report", "verify"):
        options -= options_of("report") & (options_of("plan") | options_of("sweep"))
    if command in ("serve", "verify", "calibrate"):
        options -= options_of("serve") & options_of("profile")
    assert [names for names in sorted(options) if options_on(page).isdisjoint(names)] == []


@pytest.mark.parametrize("kind", DOCUMENTS)
def test_schemas_are_current_and_fit_real_files(kind):
    schema = json.loads((FOLDER / f"{kind.FORMAT}.json").read_text())
    # Earlier releases of msgspec spell the same schema in another way.
    if tuple(map(int, msgspec.__version__.split(".")[:2])) >= (0, 23):
        assert schema == json.loads(json.dumps(schema_of(kind)))
    stored = json.loads((ROOT / f"tests/stored/{kind.FORMAT}-{kind.VERSION}.json").read_text())
    pytest.importorskip("jsonschema").validate(stored, schema)
