"""Each row's small case, on the backends that run here. test_triton.py has Triton's."""

import pytest

from tests.conformance.check import over_the_table
from tests.conformance.first_use_cases import check_first_use
from tests.conformance.table import arguments


@pytest.mark.sweep(each=["backend", "dtype", "training"], at_least=24)
@pytest.mark.parametrize("backend", ["cpu", "sdpa"])
@over_the_table
def test_a_right_backend_passes(row, dtype, training, backend, tmp_path):
    call = arguments(row, dtype)
    check_first_use(call, call.keys() - row.frozen if training else (), backend, tmp_path)
