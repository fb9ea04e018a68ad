import weakref

import pytest
import torch

import attnfuse_ops
from tests.conformance.offloading_cases import HOOKS, ROWS, check_offloading


@pytest.mark.parametrize("hooks", HOOKS)
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
@pytest.mark.parametrize("name", ROWS)
def test_offloading_changes_no_bit(name, compiler, hooks):
    check_offloading(name, hooks, compiler, torch.float32, "cpu")


def test_under_inductor():
    torch.compiler.reset()
    check_offloading("dropout_packed", "spoiling", "inductor", torch.float32, "cpu")


def test_hooks_inside_a_compiled_function():
    def attend(x):
        with torch.autograd.graph.save_on_cpu():
            return attnfuse_ops.attention(x, x, x, dropout=0.5)

    x, gradients = torch.randn(1, 2, 9, 8, requires_grad=True), []
    for function in (attend, torch.compile(attend, backend="aot_eager")):
        torch.manual_seed(0)
        gradients += torch.autograd.grad(function(x).sum(), x)
    assert torch.equal(*gradients)


def test_nothing_else_keeps_an_offloaded_tensor_alive():
    leaf = torch.randn(1, 2, 9, 8, requires_grad=True)
    with HOOKS["pinned"]():
        q = leaf + 1
        out = attnfuse_ops.attention(q, q, q, dropout=0.5)
        loss = out.sum()
    storages = [weakref.ref(x.untyped_storage()) for x in (q, out)]
    del q, out
    assert [storage() for storage in storages] == [None, None]
    loss.backward()
    assert leaf.grad.abs().sum() > 0
