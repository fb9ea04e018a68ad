import pytest
import torch

from tests.conformance.check import DIFFERENTIABLE, attention, check, over_the_table, plain_row, run
from tests.conformance.table import TABLE, arguments


@over_the_table
def test_reference(row, dtype, training):
    check(row, dtype, training, "reference")


@pytest.mark.parametrize("row", TABLE.values(), ids=TABLE)
def test_reference_is_plain_attention_in_float64(row):
    call = arguments(row, torch.float64)
    call = {name: x.double() if name in DIFFERENTIABLE else x for name, x in call.items()}
    trained = [name for name in DIFFERENTIABLE if name in call and not row.page_size]

    def reference(**call):
        return attention(**call, backend="reference")

    torch.testing.assert_close(
        run(reference, call, trained, torch.float64),
        run(lambda **call: plain_row(row, **call), call, trained, torch.float64),
        rtol=1e-9,
        atol=1e-9,
    )
