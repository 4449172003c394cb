import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from partitioner.cli.app import main


@pytest.fixture(scope="session")
def shared_data():
    """Public measurements, which are kept beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public measurements are absent")
    return folder


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A shell starts its background jobs with Ctrl-C ignored, and some tests press it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process, and give its status, out and err."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["partitioner", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code or 0, out=out, err=err)

    return run
