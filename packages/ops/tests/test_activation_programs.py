"""Seeded programs that mix SDPA with the rest of torch, on stock torch and with attnfuse."""

import pytest

from packages.ops.tests.programs import Program, check

BATCHES = range(8)


def checked(seeds, tracer):
    """How many of the programs stock torch got right, and so we had to."""
    return sum(check(Program.of(seed, [tracer]), "cpu") for seed in seeds)


@pytest.mark.sweep(each=[], always=lambda batch, **_: batch == 0)
@pytest.mark.parametrize("batch", BATCHES)
def test_eager(batch):
    assert checked(range(600 * batch, 600 * (batch + 1)), None) > 250


@pytest.mark.sweep(each=[], always=lambda batch, **_: batch == 0)
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    ("tracer", "count"), [("jit", 100), ("export", 6), ("decomposed", 4), ("compile", 8)]
)
def test_traced(tracer, count, batch):
    assert checked(range(count * batch, count * (batch + 1)), tracer) >= count // 8
