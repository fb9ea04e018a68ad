"""The cases of flash_cases.py on a GPU."""

import pytest
import torch

from tests.conformance import flash_cases
from tests.conformance.devices import DEVICE, needs_gpu
from tests.conformance.flash_cases import STORES

pytestmark = needs_gpu
ON_GPU = {"device": DEVICE, "dtype": torch.bfloat16, "dim": 64}


@pytest.mark.parametrize("queries", [1, 150])
@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("backend", [None, "triton", "sdpa"])
def test_left_padding_is_never_read(backend, store, queries, monkeypatch):
    flash_cases.force(monkeypatch, backend)
    flash_cases.check_left_padding(store, queries, 3000, **ON_GPU)


@pytest.mark.parametrize("padding", [[0, 2], [0, 1, 2, 3]], ids=["some", "all"])
@pytest.mark.parametrize("by", ["cache_seqlens", "block_table", "block_table,cache_seqlens"])
@pytest.mark.parametrize("backend", [None, "triton", "sdpa"])
def test_rows_of_padding_write_nothing_and_give_zeros(backend, by, padding, monkeypatch):
    flash_cases.force(monkeypatch, backend)
    flash_cases.check_rows_of_padding("block_table", 1, padding, by, **ON_GPU)


@pytest.mark.parametrize("window", [{}, {"window_size": (901, 0)}], ids=["whole", "window"])
@pytest.mark.parametrize("queries", [1, 150])
@pytest.mark.parametrize("store", ["own_rows", "block_table"])
def test_one_split_gives_the_same_bits_in_any_batch(store, queries, window):
    flash_cases.check_same_bits(store, queries, 3500, options=window, **ON_GPU)
