"""Twins of the gloo tests, over NCCL on four GPUs."""

import pytest

from tests.distributed import context_cases, tensor_cases
from tests.distributed.world import world_fixture

world = world_fixture(4, "nccl")


@context_cases.over_the_cases()
def test_context_parallel(world, strategy, case):
    world.run(context_cases.check, 4, strategy, case)


@tensor_cases.over_the_splits(ranks=4)
def test_tensor_parallel(world, split):
    world.run(tensor_cases.check, split)


@pytest.mark.parametrize("strategy", context_cases.STRATEGIES)
@pytest.mark.parametrize("compiler", [None, "inductor"])
def test_both(world, strategy, compiler):
    world.run(tensor_cases.check_with_context_parallelism, strategy, compiler)
