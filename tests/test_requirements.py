import re
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

PROJECT = (Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "version", "accepted"),
    [
        ("torch", "2.3.0a0+40ec155e58.nv24.03", True),
        ("torchvision", "0.18.0a0+6043bc2", True),
        ("scipy", "1.14.1", False),
        ("typer", "0.17.4", False),
    ],
)
def test_bounds_take_a_jetsons_wheels_and_no_faulty_release(name, version, accepted):
    bound = re.search(rf'"{name}(>=[^"]+)"', PROJECT)[1]
    assert SpecifierSet(bound).contains(version, prereleases=True) == accepted
