"""Tracing and compiling on other torches, whose Dynamo understands other Python."""

import copy

import pytest
import torch

import attnfuse
from tests.compatibility import programs
from tests.compatibility.replay import FOLDER, replay


@pytest.mark.parametrize(
    ("fixture", "make"),
    [
        ("variants", programs.Variants),
        ("cached", programs.Decoder),
        ("compact", programs.Compact),
        ("softmax_offset", programs.learnable_module),
    ],
)
def test_it_traces_whole(fixture, make):
    inputs = torch.load(FOLDER / f"{fixture}.results.pt")["inputs"]
    eager = make()
    compiled = copy.deepcopy(eager)
    compiled.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(replay(compiled, inputs), replay(eager, inputs))


def test_the_backend_fuses_and_compiles():
    def attend(q, k, v):
        hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)
        return (q @ k.mT / 4).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    qkv = [torch.randn(2, 2, 9, 16) for _ in range(3)]
    assert [site.fused for site in attnfuse.report(attend, *qkv).sites] == [True]
    compiled = torch.compile(attend, backend="attnfuse", fullgraph=True)
    torch.testing.assert_close(compiled(*qkv), attend(*qkv))
