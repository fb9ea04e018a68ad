import pytest

import attnfuse_cpu
from tests.conformance.check import check, over_the_table


@pytest.mark.sweep(at_least=1700, always=lambda build, **_: not build.startswith("portable"))
@pytest.mark.parametrize(("build", "runs_here"), attnfuse_cpu.instruction_sets().items())
@over_the_table
def test_cpu(row, dtype, training, build, runs_here, monkeypatch):
    if not runs_here:
        pytest.skip(f"this CPU lacks {build}")
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", build)
    check(row, dtype, training, "cpu")
