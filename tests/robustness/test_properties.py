"""Random calls against the reference in float64. A case depends on its seed alone.

ATTNFUSE_CASES says how many to run, and ATTNFUSE_FIRST_CASE the seed to start from.
"""

import contextlib
import functools
import math
import os

import pytest
import torch

import attnfuse_core
import attnfuse_cpu
from tests.conformance.check import DIFFERENTIABLE, attention, on_threads, run
from tests.robustness.random_calls import (
    draw_arguments,
    draw_case,
    with_nan_in_hidden_keys,
)

FIRST = int(os.environ.get("ATTNFUSE_FIRST_CASE", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("ATTNFUSE_CASES", 1000)))
BUILDS = [name for name, runs_here in attnfuse_cpu.instruction_sets().items() if runs_here]
# In units of the dtype's epsilon times the size of the terms. The conformance table holds the
# accuracy rule; among thousands of small cases, plain torch is too often right by luck.
ULPS = {torch.float32: 128, torch.bfloat16: 4, torch.float16: 4}


def errors(seed):
    """For each backend and result, the error as a share of what is allowed."""
    case = draw_case(seed)
    call, row = draw_arguments(case, seed), case.row
    trained = [x for x in DIFFERENTIABLE if case.training and x in call and x not in row.frozen]

    def results(backend, call, threads):
        with on_threads(threads):
            return run(functools.partial(attention, backend=backend), call, trained, case.dtype)

    exact = {name: x.double() if name in DIFFERENTIABLE else x for name, x in call.items()}
    expected, actual = results("reference", exact, 1), {"cpu": results("cpu", call, case.threads)}
    if (spoilt := with_nan_in_hidden_keys(call)) is not call:
        actual["cpu, NaN in hidden keys"] = results("cpu", spoilt, case.threads)
    with contextlib.suppress(attnfuse_core.UnsupportedError):
        actual["sdpa"] = results("sdpa", call, 1)

    # A gradient may be a sum over every query, of terms that cancel.
    terms = math.sqrt(max(row.batch * row.heads[0] * row.lengths[0], 1))
    floors = {f"the gradient of {name}": terms for name in DIFFERENTIABLE[1:]}
    floors["the gradient of bias"] = floors["the gradient of late_bias"] = 2 * terms
    floors["the gradient of alibi"] *= max(*row.lengths, 1)
    # ALiBi's scores, and so their rounding errors, grow with the distance.
    unit = ULPS[case.dtype] * torch.finfo(case.dtype).eps
    unit += torch.finfo(torch.float32).eps * max(row.lengths) * bool(row.alibi)
    return {
        f"{backend}: {name}": _error(got[name], want, floors.get(name, 1)) / unit
        for backend, got in actual.items()
        for name, want in expected.items()
    }


def _error(got, want, floor):
    assert got.shape == want.shape
    if not want.numel():
        return 0.0
    gap = (got.double() - want).where(got != want, 0).abs().max().item()
    return gap / max(want.nan_to_num(0, 0, 0).abs().max().item(), floor)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_call(seed, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", BUILDS[seed % len(BUILDS)])
    wrong = {name: share for name, share in errors(seed).items() if not share <= 1}
    assert not wrong, draw_case(seed)


def test_the_cases_reach_tiles_decoding_and_threads():
    cases = [draw_case(seed) for seed in range(1000)]

    def share(holds):
        return sum(holds(case.row, case) for case in cases) / len(cases)

    def work(row):
        return row.batch * row.heads[0] * math.prod(row.lengths) * sum(row.dims)

    assert share(lambda row, _: row.lengths[0] > 64 and row.lengths[1] > 96) > 0.1
    assert share(lambda row, _: row.lengths[0] * row.heads[0] <= 8 and row.lengths[1] > 192) > 0.1
    assert share(lambda row, case: case.threads == 2 and work(row) >= 2**18) > 0.2
