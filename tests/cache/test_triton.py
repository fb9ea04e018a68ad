"""Decoding from a cache on the Triton kernels, in Triton's interpreter."""

from unittest import mock

import pytest

from attnfuse_ops.cache import step
from tests.cache.harness import (
    VARIANTS,
    check_decoding,
    check_minus_one_behind_the_window,
    over_the_kinds,
)
from tests.cache.kernels import bookkeeping_kernels
from tests.conformance import interpreter

pytestmark = interpreter.MARKS


@pytest.mark.sweep
@over_the_kinds
@pytest.mark.parametrize("variant", VARIANTS)
def test_equals_a_full_pass(variant, paging, monkeypatch):
    interpreter.hurry(monkeypatch)
    check_decoding("triton", variant, paging, steps=[19, 1, 1])


@pytest.mark.sweep
@pytest.mark.parametrize("paging", [{}, {"page_size": 4}])
@pytest.mark.parametrize("variant", VARIANTS)
def test_repeated_steps_equal_a_full_pass(variant, paging):
    with bookkeeping_kernels(), mock.patch.object(step, "_stages", wraps=step._stages) as stages:
        check_decoding("triton", variant, paging, steps=[2, 1, 1, 1, 1])
    assert stages.call_count == 3


@pytest.mark.parametrize(("queries", "size"), [(1, 16), (40, 5)])
def test_a_users_table_may_hold_minus_one_behind_the_window(queries, size, monkeypatch):
    interpreter.hurry(monkeypatch)
    check_minus_one_behind_the_window("triton", queries, size)
