"""Every strategy gives the outputs and gradients of one process."""

import pytest

from tests.distributed.context_cases import EVERYTHING, STRATEGIES, check, over_the_cases
from tests.distributed.world import world_fixture

world = world_fixture(4)


@over_the_cases
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_eager(world, size, strategy, case):
    world.run(check, size, strategy, case, ranks=size)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("size", [2, 4])
def test_compiled(world, size, strategy):
    world.run(check, size, strategy, EVERYTHING, "aot_eager", ranks=size)
