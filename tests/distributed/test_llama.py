"""A Llama that is head-sharded over two ranks matches the unsharded model."""

from tests.distributed import llama_cases
from tests.distributed.world import world_fixture

world = world_fixture(2)


def test_training_through_the_rewriter(world):
    world.run(llama_cases.check_training, "eager")


def test_decoding_through_the_rewriter(world):
    world.run(llama_cases.check_decoding_on_transformers_cache)


def test_decoding_on_kv_caches(world):
    world.run(llama_cases.check_decoding_on_kv_caches, "eager")


def test_the_attnfuse_backend(world):
    world.run(llama_cases.check_inductor)
