"""The whole table on the Triton kernels, on a GPU."""

import pytest
import torch

from tests.conformance.check import check, over_the_table

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@over_the_table
def test_triton(row, dtype, training):
    check(row, dtype, training, "triton", device="cuda")
