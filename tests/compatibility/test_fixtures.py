"""Files that earlier releases wrote load, and give the results that they gave then."""

import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_flatten

from tests.compatibility.replay import FOLDER, load, replay

FIXTURES = [
    "variants",
    "cached",
    "softmax_offset",
    "fp8_and_checks",
    "pickled",
    "composed",
    "programmable",
    "compact",
    "capturing",
    "saved_caches",
    "centered",
    "saved_centers",
    "block_mask",
    "early_holder",
    "holder",
]


def tolerance_for(x):
    """Some CPUs round weights to bfloat16 and some don't, so those results differ by machine."""
    if not torch.is_tensor(x) or x.dtype != torch.bfloat16:
        return {}
    return {"rtol": 0, "atol": torch.finfo(x.dtype).eps * x.abs().max().item()}


@pytest.mark.parametrize("name", FIXTURES)
def test_a_fixture_gives_its_results(name):
    expected = torch.load(FOLDER / f"{name}.results.pt")
    results = replay(load(name), expected.pop("inputs"))
    (results, structure), (expected, stored_structure) = map(tree_flatten, (results, expected))
    assert structure == stored_structure
    for result, stored in zip(results, expected, strict=True):
        torch.testing.assert_close(result, stored, **tolerance_for(stored))


def test_no_fixture_is_left_out():
    assert {path.name.partition(".")[0] for path in FOLDER.iterdir()} == set(FIXTURES)


@pytest.mark.parametrize("module", ["attnfuse.te.module", "attnfuse_ops.activation.switch"])
def test_a_pickle_may_be_the_first_to_import_a_module_that_is_gone(module):
    subprocess.run([sys.executable, "-c", f"__import__({module!r})"], check=True)
