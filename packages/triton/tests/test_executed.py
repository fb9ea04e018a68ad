"""The conformance table on the compiled kernels, for each family of chips."""

import pytest
import torch
import triton
import triton.language as tl
from ttsem.memory import MemoryFault

from attnfuse_triton import direct
from packages.triton.tests.executed import Race, executing
from tests.conformance.check import DTYPES, check
from tests.conformance.table import TABLE

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, as for exp(-inf)

SAMPLE = [
    (80, "packed_causal", "float16"),
    (90, "causal", "bfloat16"),
    (90, "softcap_window", "float16"),
    (90, "paged_decode", "bfloat16"),
    (100, "grouped", "bfloat16"),
    (100, "decode_everything", "float32"),
]


@pytest.mark.sweep(each=[], always=lambda arch, name, dtype: (arch, name, dtype) in SAMPLE)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", TABLE)
@pytest.mark.parametrize("arch", [80, 90, 100])
def test_the_table(arch, name, dtype):
    row = TABLE[name]
    with executing(arch):
        check(row, DTYPES[dtype], row.page_size is None and max(row.dims) <= 256, "triton", draws=4)


@triton.jit
def fill(out, STEP: tl.constexpr):
    program = tl.program_id(0)
    tl.store(out + program * STEP + tl.arange(0, 16), program)


def two_programs(step, out):
    return [direct.Launch(fill, (2,), (out, step), {})]


@pytest.mark.parametrize(("step", "fault"), [(17, MemoryFault), (15, Race)])
def test_a_planted_overrun_and_a_planted_race_fail(step, fault):
    out = torch.zeros(32)
    with executing(90):
        direct.run(torch.device("cuda", 90), two_programs, 16, [out])
        assert out.tolist() == [0] * 16 + [1] * 16
        with pytest.raises(fault):
            direct.run(torch.device("cuda", 90), two_programs, step, [out])
