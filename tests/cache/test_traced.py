"""Steps and methods under the tracers that record one run: `torch.jit.trace` and `make_fx`."""

import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import attnfuse_core
import attnfuse_ops

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")

TRACERS = {
    "jit": lambda model, inputs: torch.jit.trace(model, inputs, check_trace=False),
    "make_fx": lambda model, inputs: make_fx(model)(*inputs),
}
KINDS = {
    "contiguous": {},
    "compact": {"window": 7, "max_rollback": 3, "page_size": 2, "storage": torch.int8},
}
METHODS = {
    "free": lambda cache, n: cache.free(n[:1]),
    "rollback": lambda cache, n: cache.rollback(n),
    "reorder": lambda cache, n: cache.reorder(n),
    "fork": lambda cache, n: cache.fork(n[0], 1 - n[0]),
    "accept": lambda cache, n: cache.accept(n[:, None], 2),
}
over_the_tracers = pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)


class Model(torch.nn.Module):
    def __init__(self, method, **kind):
        super().__init__()
        self.method = method
        self.cache = attnfuse_ops.KVCache(2, 99, 2, 8, dtype=torch.float32, **kind)

    def forward(self, q, k, v, numbers):
        out = attnfuse_ops.attention(q, k, v, window=(7, 0), cache=self.cache)
        self.method(self.cache, numbers)
        return out, self.cache.lengths.clone()


def inputs(*numbers):
    return *torch.randn(3, 2, 2, 2, 8), torch.tensor(numbers)


@over_the_tracers
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_a_trace_keeps_nothing_of_its_example(method, kind, trace):
    traced = trace(model := Model(method, **kind), inputs(0, 1))
    eager = copy.deepcopy(model)
    for numbers in [(1, 0), (0, 1), (1, 1), (0, 0)] * 2:
        new = inputs(*numbers)
        torch.testing.assert_close(traced(*new), eager(*new))


@over_the_tracers
@pytest.mark.parametrize("name", ["read", "save", "load"])
def test_copies_in_and_out_are_refused(name, trace):
    argument = Model(None).cache.save() if name == "load" else 0
    model = Model(lambda cache, n: getattr(cache, name)(argument))
    with pytest.raises(attnfuse_core.UnsupportedError, match=f"KVCache.{name} can't be traced"):
        trace(model, inputs(0, 1))


def test_jit_refuses_a_score_mod_that_stays_a_function():
    def step(cache, numbers):
        q, k, v, _ = inputs()
        attnfuse_ops.attention(q, k, v, cache=cache, score_mod=lambda s, *_: torch.special.i0e(s))

    with pytest.raises(attnfuse_core.UnsupportedError, match=r"stays a function .*i0e"):
        TRACERS["jit"](Model(step), inputs(0, 1))
