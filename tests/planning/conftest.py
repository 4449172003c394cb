import pytest

from partitioner.planning.solvers import branch_and_bound, search


@pytest.fixture(params=["listed", "searched"])
def solver(request, monkeypatch):
    """Small graphs have few cuts, so the other solvers get a turn only if listing is off."""
    if request.param == "searched":
        monkeypatch.setattr(search, "list_cuts", lambda *_: None)
        monkeypatch.setattr(search, "list_pairs", lambda *_: None)
        monkeypatch.setattr(branch_and_bound, "SMALL_ENOUGH", 3)
    return request.param
