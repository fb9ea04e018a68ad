"""Files that earlier releases wrote load, and give the results that they gave then."""

import pytest
import torch

from attnfuse_ops import kernels_in_profile
from tests.compatibility.replay import FOLDER, load, replay

# The backends that run each one today. Its results came from the reference or from torch's SDPA.
FIXTURES = {"variants": {"cpu", "reference"}}


@pytest.mark.parametrize("name", FIXTURES)
def test_a_fixture_gives_its_results(name):
    expected = torch.load(FOLDER / f"{name}.results.pt")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = replay(load(name), expected.pop("inputs"))
    torch.testing.assert_close(results, expected)
    assert {backend for backend, _ in kernels_in_profile(profile)} >= FIXTURES[name]


def test_no_fixture_is_left_out():
    assert {path.name.partition(".")[0] for path in FOLDER.iterdir()} == FIXTURES.keys()
