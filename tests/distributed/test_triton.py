"""The ring on the Triton kernels, in Triton's interpreter."""

import pytest

from tests.conformance import interpreter
from tests.distributed.context_cases import EVERYTHING, check
from tests.distributed.world import world_fixture

pytestmark = interpreter.MARKS
world = world_fixture(2)


def _ring():
    features = EVERYTHING.features | {"backend": "triton", "window": (9, 0)}
    with pytest.MonkeyPatch.context() as monkeypatch:
        interpreter.hurry(monkeypatch)
        check(2, "ring", EVERYTHING._replace(features=features, lengths=(16, 16), heads=(2, 1)))


def test_ring(world):
    world.run(_ring)
