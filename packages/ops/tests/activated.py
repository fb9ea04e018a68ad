"""What the tests of activation share."""

import contextlib

import torch

from attnfuse_ops.runtime import tally


def qkv(*outer, dim=8, dtype=torch.float32):
    """As a model's projections lie in memory, with heads inside tokens."""
    shapes = [(*outer[:-1], n, outer[-1], dim) for n in (5, 7, 7)]
    return [torch.randn(x, dtype=dtype).transpose(-2, -3).requires_grad_() for x in shapes]


def results(function, *args, **kwargs):
    out = function(*args, **kwargs)
    leaves = [x for x in (*args, *kwargs.values()) if getattr(x, "requires_grad", False)]
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return [out, *torch.autograd.grad(out, leaves, upstream.to(out), materialize_grads=True)]


def second_derivatives(*inputs, **options):
    out = torch.nn.functional.scaled_dot_product_attention(*inputs, **options)
    leaves = list({id(x): x for x in inputs}.values())
    first = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
    return *first, *torch.autograd.grad(sum(x.square().sum() for x in first), leaves)


@contextlib.contextmanager
def served_by(*expected, reason=""):
    totals = tally.start()
    try:
        yield
    finally:
        tally.stop(totals)
    assert {kind.backend for kind in totals} == set(expected)
    assert all(reason in kind.reason for kind in totals)
