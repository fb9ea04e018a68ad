"""The public surface only grows."""

import argparse
import subprocess
import sys

import pytest
import torch

import attnfuse
from tests.compatibility import surface
from tests.compatibility.surface import SNAPSHOT, UPDATE, breaks


def test_nothing_that_was_recorded_is_broken():
    assert breaks(surface.read(SNAPSHOT), surface.current()) == []


def test_every_addition_is_recorded():
    assert SNAPSHOT.read_text() == surface.text(surface.current()), f"run `{UPDATE}`"


LOAD_AND_RUN = """
import pkgutil, sys, torch, attnfuse
from tests.compatibility.surface import ops

at_import = dict(ops())
x, program = torch.load(sys.argv[1]), torch.export.load(sys.argv[2]).module()
torch.save(program(*x), sys.argv[1])
for name in ("distributed", "export", "flash", "hf", "inductor", "ops", "optimize", "te"):
    package = __import__(f"attnfuse_{name}")
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        __import__(module.name)
assert dict(ops()) == at_import
"""


def test_importing_attnfuse_defines_every_op_that_a_program_may_name(tmp_path):
    class Biased(torch.nn.Module):
        def forward(self, x, lens):
            settings = {"score_mod": lambda s, b, h, i, j: s + j / 4, "backend": "reference"}
            return attnfuse.attention(x, x, x, kv_lens=lens, **settings)

    inputs, files = (torch.randn(2, 2, 5, 8), torch.tensor([5, 3])), ["x.pt", "biased.pt2"]
    data, program = (tmp_path / name for name in files)
    torch.save(inputs, data)
    torch.export.save(torch.export.export(Biased(), inputs), program)
    subprocess.run([sys.executable, "-c", LOAD_AND_RUN, data, program], check=True)
    torch.testing.assert_close(torch.load(data), Biased()(*inputs))


def of_function(signature):
    return dict(surface.python_object("f", eval(f"lambda {signature}: None")))


def of_op(signature):
    with torch.library._scoped_library("attnfuse", "FRAGMENT") as library:
        library.define(f"sample{signature}")
        return dict(surface.ops())


def of_flags(flags):
    parser = argparse.ArgumentParser()
    for flag, settings in flags.items():
        parser.add_argument(flag, **settings)
    return dict(surface.command("tool", parser))


FUNCTION = of_function, "a, b=1, *, c=2"
OP = of_op, "(Tensor a, *, SymInt[] b=[1, 2]) -> Tensor"
FLAGS = of_flags, {"--a": {"choices": "xy"}}


@pytest.mark.parametrize(
    ("old", "new", "is_break"),
    [
        (FUNCTION, "a, b=1, d=0, *, e=0, c=2, **more", False),
        (FUNCTION, "a=0, b=1, *, c=2", False),
        (FUNCTION, "a, b=1", True),
        (FUNCTION, "x, b=1, *, c=2", True),
        (FUNCTION, "a, b, *, c=2", True),
        (FUNCTION, "a, b=0, *, c=2", True),
        (FUNCTION, "a, d=0, b=1, *, c=2", True),
        (FUNCTION, "a, *, b=1, c=2", True),
        (FUNCTION, "a, /, b=1, *, c=2", True),
        (FUNCTION, "a, b=1, *, c=2, d", True),
        (OP, "(Tensor a, *, SymInt[] b=[1, 2], bool c=False) -> Tensor", False),
        (OP, "(Tensor a, *, bool c=False, SymInt[] b=[1, 2]) -> Tensor", False),
        (OP, "(Tensor a, Tensor? c=None, *, SymInt[] b=[1, 2]) -> Tensor", False),
        (OP, "(Tensor? c, Tensor a, *, SymInt[] b=[1, 2]) -> Tensor", True),
        (OP, "(Tensor a, *, SymInt[] b=[1, 2], bool c) -> Tensor", True),
        (OP, "(Tensor a, *, int[] b=[1, 2]) -> Tensor", True),
        (OP, "(Tensor(a!) a, *, SymInt[] b=[1, 2]) -> Tensor", True),
        (OP, "(Tensor a, *, SymInt[] b=[1, 2]) -> (Tensor, Tensor)", True),
        (FLAGS, {"--a": {"choices": "xyz"}, "--b": {}}, False),
        (FLAGS, {"--b": {"choices": "xy"}}, True),
        (FLAGS, {"--a": {"choices": "x"}}, True),
        (FLAGS, {"--a": {"choices": "xy", "default": "x"}}, True),
        (FLAGS, {"--a": {"choices": "xy"}, "b": {}}, True),
    ],
)
def test_what_counts_as_a_break(old, new, is_break):
    describe, original = old
    assert bool(breaks(describe(original), describe(new))) == is_break


def test_a_break_is_never_recorded(tmp_path):
    path, first, second = tmp_path / "surface.txt", of_function("a"), of_function("a, b=1")
    path.write_text(surface.text(first))
    surface.record(path, second)
    for broken, message in [(first, "f lost `2. b = 1`"), ({}, "f is gone")]:
        with pytest.raises(SystemExit, match=message):
            surface.record(path, broken)
    assert surface.read(path) == second
