"""Random steps, forks, rollbacks, swaps and failures, against a plain list of tensors."""

import pytest

from tests.cache.harness import KINDS, STORAGES, as_on_a_device
from tests.cache.state_machine import Machine

PAGINGS = KINDS | {"tiny_pages": {"page_size": 1}}
DRY = {"page_size": 4, "num_pages": 9}
WINDOWS = {
    "whole": {},
    "window": {"window": 7},
    "own_token": {"window": 0},
    "margin": {"window": 5, "max_rollback": 6},
}
over_the_windows = pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)


@pytest.mark.sweep(at_least=8)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("storage", [None, *STORAGES], ids=str)
@over_the_windows
@pytest.mark.parametrize("paging", PAGINGS.values(), ids=PAGINGS)
def test_agrees_with_a_list(paging, window, storage, seed):
    Machine(seed, storage=storage, **paging, **window).run(150)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("storage", [None, STORAGES[0]], ids=str)
@over_the_windows
def test_with_a_pool_that_runs_dry(window, storage, seed):
    machine = Machine(seed, storage=storage, **DRY, **window)
    machine.run(250)
    assert machine.refused["out of pages"] > (0 if window else 5)
    assert not window or machine.refused["dropped"] > 0


@pytest.mark.parametrize(
    "window", [{}, {"window": 7, "storage": STORAGES[1]}], ids=["whole", "e4m3"]
)
@pytest.mark.parametrize("paging", [{}, DRY], ids=["contiguous", "paged"])
def test_as_on_a_device(paging, window, monkeypatch):
    machine = Machine(1, failures=as_on_a_device(monkeypatch), **paging, **window)
    machine.run(300)
    assert machine.refused["full"] > 0
    assert not paging or machine.refused["out of pages"] > 0
