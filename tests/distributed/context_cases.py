"""Context-parallel calls, and their check against one process. It runs on every rank."""

import contextlib
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import attnfuse_distributed
from attnfuse_core import lse_dtype
from tests.conformance.check import ULPS
from tests.conformance.plain import plain_attention
from tests.distributed.world import device, group_of

STRATEGIES = ("ring", "all_gather", "all_to_all")
BATCH = 2


class Case(NamedTuple):
    features: dict
    tensors: tuple = ()  # The names of whole arguments to make up.
    lengths: tuple = (48, 48)
    heads: tuple = (12, 12)
    dims: tuple = (16, 16)
    dtype: torch.dtype = torch.float32
    order: str | None = None
    spread: float = 1.0  # of q
    frozen: tuple = ()
    in_passes: bool = False  # Whether to take it as long enough to go a few heads at a time.


CAUSAL = {"causal": True}
EVERYTHING = Case(
    {**CAUSAL, "window": (17, 0), "softcap": 3.0, "return_lse": True},
    ("sinks", "alibi"),
    heads=(12, 2),
    dims=(16, 8),
)
CASES = {
    "plain": Case({}),
    "causal": Case(CAUSAL),
    "scale": Case({"scale": -0.3}),
    "causal window": Case({**CAUSAL, "window": (7, 0)}),
    "window of one": Case({"window": (0, 0)}),
    "window longer than a shard": Case({**CAUSAL, "window": (29, 0)}),
    "window on both sides": Case({"window": (5, 14)}),
    "window to the right only": Case({"window": (0, None)}),
    "softcap": Case({**CAUSAL, "softcap": 2.0}),
    "sinks": Case(CAUSAL, ("sinks",)),
    "causal alibi": Case(CAUSAL, ("alibi",)),
    "alibi": Case({}, ("alibi",)),
    "frozen alibi": Case(CAUSAL, ("alibi",), frozen=("alibi",)),
    "alibi per sequence in a window": Case({"window": (15, 9)}, ("batched alibi",)),
    "grouped heads": Case(CAUSAL, heads=(12, 6)),
    "one kv head": Case(CAUSAL, heads=(12, 1)),
    "three kv heads": Case(CAUSAL, heads=(12, 3)),
    "unequal head dims": Case(CAUSAL, dims=(24, 8)),
    "lse": Case({**CAUSAL, "return_lse": True}),
    "large scores": Case(CAUSAL, spread=60.0),
    "frozen keys": Case(CAUSAL, frozen=("k", "v")),
    "more keys": Case(CAUSAL, ("alibi",), lengths=(24, 72)),
    "more keys, top left": Case({"window": (9, 4), "align": "top_left"}, ("alibi",), (24, 72)),
    "rows that see no key": Case({**CAUSAL, "return_lse": True}, lengths=(72, 24)),
    "rows that see only a sink": Case(CAUSAL, ("sinks", "alibi"), lengths=(72, 24)),
    "everything": EVERYTHING,
    "bshd": EVERYTHING._replace(features=EVERYTHING.features | {"layout": "bshd"}),
    "sbhd": EVERYTHING._replace(features=EVERYTHING.features | {"layout": "sbhd"}),
    "a few heads at a time": EVERYTHING._replace(
        features=EVERYTHING.features | {"layout": "sbhd"}, heads=(36, 9), in_passes=True
    ),
    "flash backward": Case({**CAUSAL, "backward": "flash"}, dtype=torch.bfloat16),
    "zigzag": EVERYTHING._replace(order="zigzag"),
    "contiguous": EVERYTHING._replace(order="contiguous"),
    "bfloat16": Case(CAUSAL, ("sinks",), dtype=torch.bfloat16),
    "float16": EVERYTHING._replace(dtype=torch.float16),
    "reference": EVERYTHING._replace(
        features=EVERYTHING.features | {"backend": "reference"}, dtype=torch.float64
    ),
    "sdpa": Case({**CAUSAL, "window": (17, 0), "backend": "sdpa"}, heads=(12, 4)),
}
ALL_TO_ALL_CASES = {
    "bias and mask": Case(CAUSAL, ("bias", "mask")),
    "bias for all heads": Case({}, ("shared bias",)),
    "lengths": Case(CAUSAL, ("q_lens", "kv_lens")),
    "packed": Case(
        {**CAUSAL, "layout": "thd", "return_lse": True}, ("cu_seqlens_q", "cu_seqlens_kv")
    ),
}


def over_the_cases(*names):
    """Parametrises a test by `strategy` and `case`: these, or else all."""
    rows = [
        pytest.param(strategy, case, id=f"{strategy}-{name}")
        for strategy in STRATEGIES
        for name, case in (CASES | (ALL_TO_ALL_CASES if strategy == "all_to_all" else {})).items()
        if name in names or not names
    ]
    return pytest.mark.parametrize(("strategy", "case"), rows)


def whole_tensors(case):
    """The same on every rank."""
    torch.manual_seed(0)
    (q_len, kv_len), (heads, kv_heads) = case.lengths, case.heads
    layout = case.features.get("layout", "bhsd")

    def tokens(h, s, d):
        sizes = {"b": BATCH, "h": h, "s": s, "t": s, "d": d}
        return torch.randn([sizes[axis] for axis in layout])

    optional = {
        "sinks": torch.randn(heads) + 1,
        "alibi": torch.rand(heads) / 2,
        "batched alibi": torch.rand(BATCH, heads) / 2,
        "bias": torch.randn(heads, q_len, kv_len),
        "shared bias": torch.randn(q_len, kv_len),
        "mask": torch.rand(BATCH, heads, 1, kv_len) > 0.3,
        "q_lens": torch.tensor([q_len - 5, 7]),
        "kv_lens": torch.tensor([kv_len, 19]),
        "cu_seqlens_q": torch.tensor([0, 17, q_len]),
        "cu_seqlens_kv": torch.tensor([0, 17, kv_len]),
    }
    tensors = {
        "q": tokens(heads, q_len, case.dims[0]) * case.spread,
        "k": tokens(kv_heads, kv_len, case.dims[0]),
        "v": tokens(kv_heads, kv_len, case.dims[1]),
    }
    tensors = {name: x.to(case.dtype) for name, x in tensors.items()}
    for name in case.tensors:
        x = optional[name]
        exact = case.dtype == torch.float64 and x.is_floating_point()
        tensors[name.split()[-1]] = x.double() if exact else x
    return {name: x.to(device()) for name, x in tensors.items()}


def results(attend, tensors, case, cut=lambda name, x: x):
    """Outputs and gradients by name. `cut` takes this rank's part of a whole tensor."""
    given = {name: cut(name, x).detach() for name, x in tensors.items()}
    trained = [n for n, x in given.items() if x.is_floating_point() and n not in case.frozen]
    leaves = [given[name].requires_grad_() for name in trained]
    outputs = attend(**given, **case.features)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    outputs = dict(zip(("out", "lse"), outputs, strict=False))

    q, layout = tensors["q"], case.features.get("layout", "bhsd")
    lse_shape = [q.shape[layout.index(axis)] for axis in "bhst" if axis in layout]
    generator = torch.Generator().manual_seed(1)
    shapes = {"out": (*q.shape[:-1], case.dims[1]), "lse": lse_shape}
    noise = {name: torch.randn(shapes[name], generator=generator) for name in outputs}
    upstream = [cut(name, x.to(case.dtype).to(q.device)) for name, x in noise.items()]
    upstream = [x.to(like.dtype) for x, like in zip(upstream, outputs.values(), strict=True)]
    gradients = torch.autograd.grad(list(outputs.values()), leaves, upstream)
    return {n: x.detach() for n, x in outputs.items()} | dict(zip(trained, gradients, strict=True))


def _plain(**call):
    call.pop("backend", None)
    out, lse = plain_attention(**{"layout": "bhsd", **call})
    return (out, lse) if call.get("return_lse") else out


def assert_like_one_process(actual, tensors, case):
    """The accuracy rule, and the last place of lse, by which blocks are weighed."""
    exact = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
    expected, plain = (results(_plain, given, case) for given in (exact, tensors))
    assert actual.keys() == expected.keys()
    _, lse = _plain(**exact, **case.features | {"return_lse": True})
    rounding = ULPS * torch.finfo(case.dtype).eps
    rounding += torch.finfo(lse_dtype(case.dtype)).eps * lse[lse.isfinite()].abs().max().item()
    for name, right in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (right.shape, plain[name].dtype), name
        finite = right.isfinite()
        assert torch.equal(actual[name][~finite].double(), right[~finite]), name
        error, usual = ((x[name] - right)[finite].abs().max().item() for x in (actual, plain))
        size = max(right[finite].abs().max().item(), 1.0)
        allowed = 2 * usual + rounding * size
        assert error <= allowed, f"{name} is off by {error:.3g}; {allowed:.3g} is allowed"


def sequence_dims(case):
    layout = case.features.get("layout", "bhsd")
    dim = layout.index("t" if layout == "thd" else "s")
    return {"q": dim, "k": dim, "v": dim, "out": dim, "lse": -1}


def passes_if(wanted):
    if not wanted:
        return contextlib.nullcontext()
    return mock.patch.multiple("attnfuse_distributed.heads", _CPU_QUERIES=1, _GPU_QUERIES=1)


def check(size, strategy, case, compiler=None, dynamic=None):
    group, dims, tensors = group_of(size), sequence_dims(case), whole_tensors(case)
    how = {"group": group, "strategy": strategy, "order": case.order}

    def attend(**call):
        return attnfuse_distributed.context_parallel_attention(**call, **how)

    def cut(name, x):
        return attnfuse_distributed.shard_sequence(x, dim=dims[name], **how) if name in dims else x

    if compiler:
        torch._dynamo.reset()
        attend = torch.compile(attend, backend=compiler, fullgraph=True, dynamic=dynamic)
    with passes_if(case.in_passes):
        actual = results(attend, tensors, case, cut)
    for name, x in actual.items():
        assert x.is_contiguous() or name not in ("out", "lse")
        if name in dims:
            actual[name] = attnfuse_distributed.unshard_sequence(x, dim=dims[name], **how)
        else:
            dist.all_reduce(x, group=group)
    if group.rank() == size - 1:
        assert_like_one_process(actual, tensors, case)
