"""The ring's benchmark runs, and shows memory that falls with the ranks. Times are its own job."""

import argparse

from attnfuse_cli.benchmark import ring
from tests.distributed.world import world_fixture

world = world_fixture(4)


def test_peak_memory_falls_with_the_ranks(world):
    sizes = argparse.Namespace(ranks=[2, 4], tokens=1024, heads=32, head_dim=32, rounds=1)
    one, two, four = world.run(ring.measure, sizes)[0]
    for key in ("forward bytes", "training bytes"):
        assert two[key] <= 1.3 * one[key] / 2
        assert four[key] <= 1.3 * one[key] / 4
