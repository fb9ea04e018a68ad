"""For --config=newest_torch."""

from importlib import metadata
from pathlib import Path

import torch
import triton
from packaging.requirements import Requirement

LINES = Path("third_party/python/newest_torch.lock").read_text().splitlines()
LOCKED = dict(line.split("==") for line in LINES if not line.startswith("#"))


def test_these_are_the_locked_torch_and_triton():
    assert torch.__version__.partition("+")[0] == LOCKED["torch"]
    assert triton.__version__ == LOCKED["triton"]


def test_the_lock_holds_what_pip_would_install_with_that_torch():
    wanted = {x.name: x.specifier for x in map(Requirement, metadata.requires("torch"))}
    others = LOCKED.keys() - {"torch"}
    assert {name for name in others if LOCKED[name] in wanted[name]} == others
