"""What `attnfuse run` says of modules that do attention some other way."""

import inspect
import json
import subprocess
import sys
import warnings

import pytest
import torch
from rich.console import Console
from torch import nn

from attnfuse_cli import run
from attnfuse_cli.missed import ModuleWatch


class ByHand(nn.Module):
    def __init__(self, step=None):
        super().__init__()
        self.step = step or nn.Identity()

    def forward(self, x):
        return self.step((x @ x.mT).softmax(-1)) @ x


class Router(nn.Module):
    def forward(self, x):
        return x * (x @ x[0, :1].T).softmax(-2)


class EitherWay(ByHand):
    def forward(self, x, by_hand=False):
        return (
            super().forward(x) if by_hand else nn.functional.scaled_dot_product_attention(x, x, x)
        )


class Multihead(nn.Module):
    def __init__(self, need_weights):
        super().__init__()
        self.inner, self.need_weights = nn.MultiheadAttention(8, 2, batch_first=True), need_weights

    def forward(self, x):
        return self.inner(x, x, x, need_weights=self.need_weights)[0]


def line_of(kind):
    return f"{__file__}:{kind.forward.__code__.co_firstlineno + 1}"


def missed(model, optimizes=False):
    x, watch = torch.randn(2, 400, 8), ModuleWatch(optimizes)
    try:
        model(x), model(x)
    finally:
        misses = watch.stop()
    return {miss.kind: miss for miss in misses}


def test_it_names_the_modules_their_share_and_the_fix():
    layers = ByHand(), ByHand(), Router(), EitherWay(), Multihead(True), Multihead(False)
    misses = missed(nn.Sequential(*layers))
    assert {kind: (x.modules, x.calls, x.source) for kind, x in misses.items()} == {
        "ByHand": (2, 4, line_of(ByHand)),
        "MultiheadAttention": (1, 2, line_of(Multihead)),
    }
    assert 0 < sum(miss.share for miss in misses.values()) < 1
    console = Console(record=True)
    run._show_misses([misses["ByHand"]], console)
    text = console.export_text()
    assert "2 x ByHand: 4 calls" in text and "fix: attnfuse.optimize(model)" in text


def test_with_optimize_only_what_it_left_is_missed():
    misses = missed(nn.Sequential(ByHand(), ByHand(nn.Softplus()), Multihead(True)), True)
    assert [(x.kind, x.modules, x.fix, x.reason) for x in misses.values()] == [
        ("ByHand", 1, "", "its weights pass through softplus")
    ]


def test_an_error_in_a_module_leaves_nothing_behind():
    with pytest.raises(RuntimeError):
        missed(nn.Sequential(ByHand(nn.Linear(3, 3))))
    assert not torch.overrides.has_torch_function([torch.ones(1)])


def test_a_compiled_model_still_has_one_graph():
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert not missed(torch.compile(ByHand(), backend="eager", fullgraph=True))


def test_the_command_optimizes_a_model_that_it_has_never_seen(tmp_path):
    program = tmp_path / "program.py"
    calls = "model = nn.Sequential(ByHand())\nfor n in (600, 9): model(torch.randn(1, n, 8))"
    program.write_text(f"import torch\nfrom torch import nn\n{inspect.getsource(ByHand)}\n{calls}")
    command = [sys.executable, "-m", "attnfuse", "run", "--json", "--optimize", str(program)]
    errors = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    found = json.loads(errors.splitlines()[-1])
    assert [(row["backend"], row["calls"]) for row in found["calls"]] == [("cpu", 1)]
    assert found["missed"] == []
