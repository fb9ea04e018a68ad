"""Decoding from a cache equals one full pass, on the backends that run on a CPU."""

import pytest
import torch

from tests.cache.harness import (
    SDPA_VARIANTS,
    VARIANTS,
    as_on_a_device,
    check_decoding,
    over_the_kinds,
)

CASES = [
    *((backend, variant) for backend in ("reference", "cpu") for variant in VARIANTS),
    *(("sdpa", variant) for variant in SDPA_VARIANTS),
]


@over_the_kinds
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("backend", "variant"), CASES)
def test_equals_a_full_pass(backend, variant, dtype, paging):
    check_decoding(backend, variant, paging, dtype)


@over_the_kinds
@pytest.mark.parametrize(("backend", "variant"), CASES)
def test_as_on_a_device(backend, variant, paging, monkeypatch):
    failures = as_on_a_device(monkeypatch)
    check_decoding(backend, variant, paging)
    assert not failures
