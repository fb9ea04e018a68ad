"""The whole table on the Triton kernels, on a GPU."""

import pytest
import torch

from tests.conformance.check import check, over_the_table
from tests.conformance.stored_cases import ROWS, STORAGES, check_stored

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@over_the_table
def test_triton(row, dtype, training):
    check(row, dtype, training, "triton", device="cuda")


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("name", ["causal", "packed", "paged_decode", "decode_8_rows"])
def test_stored_keys(name, storage):
    check_stored(ROWS[name], *STORAGES[storage], "triton", device="cuda")
