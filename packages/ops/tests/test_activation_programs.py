"""Seeded programs that mix SDPA with the rest of torch, on stock torch and with attnfuse."""

import gc

import pytest
import torch

from packages.ops.tests.programs import OFTEN, Call, Program, check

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


@pytest.mark.parametrize("dropout", [0.0, OFTEN])
@pytest.mark.parametrize("step", [1, -1])
def test_activating_inside_checkpoints_after_a_call_that_was_not_seen(step, dropout):
    calls = [Call("five axes", None, dropout, context, None, None) for context in (None, "active")]
    checkpoints = ("saving attention", "another library's")[::step]
    off = frozenset()
    program = Program(
        tuple(calls), torch.float32, False, checkpoints, None, False, off, off, "once", False, False
    )
    gc.collect()  # Any checkpoint that is left would keep our kernel in the dispatcher.
    assert check(program, "cpu")
