"""No kernel is handed a tensor that does not hold what its sizes and strides claim."""

import pytest
import torch

import attnfuse_ops
from tests.conformance.table import TABLE, arguments

CALLS = ("everything", "packed_with_gaps", "paged_packed")
TENSORS = [
    (row, name)
    for row in CALLS
    for name, x in arguments(TABLE[row], torch.float32).items()
    if torch.is_tensor(x)
]
NO_MEMORY = "must have memory for its shape"


def shrink(x, by):
    storage = x.untyped_storage()
    storage.resize_(0 if by == "all" else storage.nbytes() - 1)


@pytest.mark.parametrize("by", ["all", "a byte"])
@pytest.mark.parametrize(("row", "name"), TENSORS)
def test_an_input_whose_storage_shrank(row, name, by):
    call = arguments(TABLE[row], torch.float32)
    attnfuse_ops.attention(**call)
    call[name] = call[name].clone()
    shrink(call[name], by)
    with pytest.raises(ValueError, match=f"^{name} {NO_MEMORY}"):
        attnfuse_ops.attention(**call)


@pytest.mark.parametrize("name", ["k", "out", "grad_out"])
@pytest.mark.parametrize("backend", ["cpu", "sdpa"])
def test_in_backward(name, backend):
    for is_freed in (False, True):
        q, k, v = (torch.randn(1, 2, 5, 8, requires_grad=True) for _ in "qkv")
        out = attnfuse_ops.attention(q, k, v, backend=backend)
        named = {"k": k, "out": out, "grad_out": torch.ones_like(out)}
        if not is_freed:
            out.backward(named["grad_out"])
            continue
        shrink(named[name], "all")
        with pytest.raises(ValueError, match=f"^{name} {NO_MEMORY}"):
            out.backward(named["grad_out"])


@pytest.mark.parametrize("name", ["keys", "values", "lengths", "table"])
def test_in_a_cache(name):
    x, cache = (
        torch.randn(1, 2, 1, 8),
        attnfuse_ops.KVCache(1, 8, 2, 8, dtype=torch.float32, page_size=4),
    )
    attnfuse_ops.attention(x, x, x, cache=cache)
    shrink(getattr(cache, name), "all")
    with pytest.raises(ValueError, match=f"the cache's {name} {NO_MEMORY}"):
        attnfuse_ops.attention(x, x, x, cache=cache)


def test_a_view_that_starts_past_the_end():
    x = torch.randn(2, 2, 5, 8)
    q, k = x[:1], x[1:]
    x.untyped_storage().resize_(q.nbytes)
    attnfuse_ops.attention(q, q, q)
    with pytest.raises(ValueError, match=f"^k {NO_MEMORY}"):
        attnfuse_ops.attention(q, k, q)


def kept_from(transform):
    def make(x):
        kept = []
        transform(lambda y: (kept.append(y * 1), y.sum())[1])(x)
        return kept[0].detach() if transform is torch.func.grad else kept[0]

    return make


STAND_INS = {
    "zero": lambda x: torch._efficientzerotensor(x.shape),
    "negated": lambda x: torch._neg_view(-x),
    "copy_on_write": torch._lazy_clone,
    "functionalize": kept_from(torch.func.functionalize),
    "grad": kept_from(torch.func.grad),
}


@pytest.mark.parametrize("make", STAND_INS.values(), ids=STAND_INS)
def test_a_tensor_that_only_the_dispatcher_can_read_works_every_time(make):
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    odd = make(k)
    expected = attnfuse_ops.attention(q, torch.zeros_like(k) + odd, v)
    for _ in range(3):
        torch.testing.assert_close(attnfuse_ops.attention(q, odd, v), expected)
