"""Random appends, frees, reorders and rollbacks, against a plain list of tensors."""

import pytest

from tests.cache.harness import KINDS, as_on_a_device
from tests.cache.state_machine import Machine


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("paging", [*KINDS.values(), {"page_size": 1}], ids=[*KINDS, "tiny_pages"])
def test_agrees_with_a_list(paging, seed):
    Machine(seed, **paging).run(150)


@pytest.mark.parametrize("seed", range(3))
def test_with_a_pool_that_runs_dry(seed):
    machine = Machine(seed, page_size=4, num_pages=9)
    machine.run(200)
    assert machine.refused["out of pages"] > 5


@pytest.mark.parametrize(
    "paging", [{}, {"page_size": 4, "num_pages": 9}], ids=["contiguous", "paged"]
)
def test_as_on_a_device(paging, monkeypatch):
    machine = Machine(0, failures=as_on_a_device(monkeypatch), **paging)
    machine.run(300)
    assert machine.refused["full"] > 0
    assert not paging or machine.refused["out of pages"] > 0
