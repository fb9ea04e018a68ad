"""Twins of the gloo tests, over NCCL on two GPUs."""

import pytest

from tests.distributed import context_cases, llama_cases, tensor_cases
from tests.distributed.world import world_fixture

world = world_fixture(2, "nccl")


@context_cases.over_the_cases()
def test_context_parallel(world, strategy, case):
    world.run(context_cases.check, 2, strategy, case)


@pytest.mark.parametrize("strategy", context_cases.STRATEGIES)
def test_context_parallel_compiled(world, strategy):
    world.run(context_cases.check, 2, strategy, context_cases.EVERYTHING, "inductor")


@tensor_cases.over_the_splits(ranks=2)
@pytest.mark.parametrize("compiler", [None, "inductor"])
def test_tensor_parallel(world, split, compiler):
    world.run(tensor_cases.check, split, compiler)


def test_llama(world):
    world.run(llama_cases.check_inductor)


def test_llama_decoding(world):
    world.run(llama_cases.check_decoding_on_kv_caches, "attnfuse")
