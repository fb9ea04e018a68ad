"""Files that earlier releases wrote load, and give the results that they gave then."""

import pytest
import torch

from tests.compatibility.replay import FOLDER, load, replay

FIXTURES = ["variants", "cached", "softmax_offset", "fp8_and_checks", "pickled", "composed"]


@pytest.mark.parametrize("name", FIXTURES)
def test_a_fixture_gives_its_results(name):
    expected = torch.load(FOLDER / f"{name}.results.pt")
    results = replay(load(name), expected.pop("inputs"))
    torch.testing.assert_close(results, expected)


def test_no_fixture_is_left_out():
    assert {path.name.partition(".")[0] for path in FOLDER.iterdir()} == set(FIXTURES)
