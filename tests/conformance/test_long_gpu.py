"""The long rows on each GPU backend."""

import pytest

from tests.conformance.check import DTYPES, check
from tests.conformance.devices import needs_gpu
from tests.conformance.long_cases import LONG_ROWS, trains

pytestmark = needs_gpu


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("row", LONG_ROWS.values(), ids=LONG_ROWS)
@pytest.mark.parametrize("backend", ["cudnn", "triton", "sdpa", "fa4"])
def test_long(backend, row, dtype):
    check(row, dtype, trains(row), backend, "cuda")
