"""Where a tensor's values may be read, and rules that hold where they may not."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from attnfuse_core.contents import is_readable, require

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


def in_mode(mode, function, x):
    with mode:
        return function(x)


HIDING = {
    "jit": lambda f, x: torch.jit.trace(f, x, check_trace=False),
    "make_fx": lambda f, x: make_fx(f)(x),
    "pre_dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "fake mode": lambda f, x: in_mode(FakeTensorMode(allow_non_fake_inputs=True), f, x),
    "fake tensor": lambda f, x: f(FakeTensorMode().from_tensor(x)),
    "meta": lambda f, x: f(x.to("meta")),
    "vmap": lambda f, x: torch.vmap(f)(x),
    "vmap of grad": lambda f, x: torch.vmap(torch.func.grad(f))(x),
}
SHOWING = {
    "plain": lambda f, x: f(x),
    "parameter": lambda f, x: f(torch.nn.Parameter(x)),
    "grad": lambda f, x: torch.func.grad(f)(x),
    "counting": lambda f, x: in_mode(FlopCounterMode(display=False), f, x),
}


@pytest.mark.parametrize("way", [*HIDING, *SHOWING])
def test_values_are_readable_only_if_they_are_this_calls(way):
    answers = []

    def ask(x):
        answers.append(is_readable(x))
        require(x > 0, "x must be positive", x)
        return x.sum()

    (HIDING | SHOWING)[way](ask, torch.ones(2))
    assert answers == [way in SHOWING]


@pytest.mark.parametrize("way", ["jit", "make_fx", "pre_dispatch", "vmap"])
def test_a_rule_outlives_its_example(way):
    def double(x):
        require(x > 0, "x can't be 0", x)
        return 2 * x

    run = torch.vmap(double) if way == "vmap" else HIDING[way](double, torch.ones(2))
    assert run(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises((RuntimeError, torch.jit.Error), match="x can't be 0"):
        run(torch.tensor([1.0, 0.0]))
