"""Decoding from a cache on the Triton kernels, in Triton's interpreter."""

import pytest

from tests.cache.harness import (
    VARIANTS,
    check_decoding,
    check_minus_one_behind_the_window,
    over_the_kinds,
)
from tests.conformance import interpreter

pytestmark = interpreter.MARKS


@pytest.mark.sweep
@over_the_kinds
@pytest.mark.parametrize("variant", VARIANTS)
def test_equals_a_full_pass(variant, paging, monkeypatch):
    interpreter.hurry(monkeypatch)
    check_decoding("triton", variant, paging, steps=[19, 1, 1])


@pytest.mark.parametrize(("queries", "size"), [(1, 16), (40, 5)])
def test_a_users_table_may_hold_minus_one_behind_the_window(queries, size, monkeypatch):
    interpreter.hurry(monkeypatch)
    check_minus_one_behind_the_window("triton", queries, size)
