"""Each row's small case, on the backends that run here. test_triton.py has Triton's."""

import pytest
import torch

from tests.conformance.check import over_the_table
from tests.conformance.first_use_cases import check_first_use
from tests.conformance.stored_cases import ROWS, STORAGES, stored
from tests.conformance.table import arguments


@pytest.mark.sweep(each=["backend", "dtype", "training"], at_least=24)
@pytest.mark.parametrize("backend", ["cpu", "sdpa"])
@over_the_table
def test_a_right_backend_passes(row, dtype, training, backend, tmp_path):
    call = arguments(row, dtype)
    check_first_use(call, call.keys() - row.frozen if training else (), backend, tmp_path)


@pytest.mark.parametrize("storage", [x for x in STORAGES if x.startswith("quantized")])
@pytest.mark.parametrize("name", ["causal", "paged_decode", "dropout"])
def test_quantized_keys_pass(name, storage, tmp_path):
    storage, dtype = STORAGES[storage]
    call, _ = stored(arguments(ROWS[name], dtype), storage)
    check_first_use(call, (), "cpu", tmp_path)


def test_a_sparse_mask_passes(tmp_path):
    row = next(x for x in ROWS.values() if x.sparse)
    check_first_use(arguments(row, torch.float32), "qkv", "cpu", tmp_path)
