"""What works with torch's SDPA: its strides, sizes that depend on data, and counting FLOP."""

import collections
import itertools
import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as torchs
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import attnfuse_ops
import attnfuse_reference
from attnfuse_core import Options, Tensors
from attnfuse_ops import scaled_dot_product_attention as ours
from attnfuse_ops.calls.sdpa_form import form_of
from attnfuse_ops.library import route

ORDERS = ["".join(x) + "d" for x in itertools.permutations("bhs")]


def stored(order, heads=4, length=5, dim=8, dtype=torch.float32):
    sizes = {"b": 2, "h": heads, "s": length, "d": dim}
    x = torch.randn([sizes[axis] for axis in order], dtype=dtype)
    return x.permute([order.index(axis) for axis in "bhsd"]).requires_grad_()


def results(attend, inputs, **options):
    out = attend(*inputs, **options)
    return out, *torch.autograd.grad(out, inputs, torch.ones(out.shape, dtype=out.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["cpu", "sdpa"])
@pytest.mark.parametrize(("q_order", "kv_order"), itertools.product(ORDERS, ["bhsd", "bshd"]))
def test_the_output_and_the_gradients_have_torchs_strides(q_order, kv_order, dtype):
    inputs = stored(q_order, dtype=dtype), *(stored(kv_order, 2, 7, dtype=dtype) for _ in "kv")
    actual, expected = (results(f, inputs, enable_gqa=True) for f in (ours, torchs))
    torch.testing.assert_close(actual, expected, check_stride=True)


@pytest.mark.parametrize(
    "change",
    [
        {"attn_mask": torch.randn(5, 5)},
        {"attn_mask": torch.randn(4, 5, 5)},
        {"attn_mask": torch.randn(5, 5, requires_grad=True)},
        {"dropout_p": 0.5},
        {"value": stored("bshd", dim=4)},
        {"query": stored("bhds")},
        {"query": torch.randn(2, 5, 3, 4, 8).permute(2, 0, 3, 1, 4)[0]},
        {"query": torch.randn(1, 4, 5, 8).expand(2, -1, -1, -1)},
        {"query": torch.randn(1, 5, 4, 8).expand(2, -1, -1, -1).transpose(1, 2)},
        {"query": stored("shbd")[:, :1].expand(-1, 4, -1, -1)},
        {"key": stored("bshd", heads=1), "value": stored("bshd", heads=1)},
        {name: stored("bshd")[0] for name in ("query", "key", "value")},
        {"key": stored("bshd")[:1], "value": stored("bshd")[:1]},
    ],
)
def test_so_has_the_output_where_torch_takes_another_kernel(change):
    call = {name: stored("bshd") for name in ("query", "key", "value")} | change
    assert ours(**call).stride() == torchs(**call).stride()


def test_we_know_which_calls_torch_fuses():
    """That decides the strides, and what a caller may edit afterwards."""

    def tensor(outer, length, dim):
        x = torch.randn(*outer, length, dim)
        return x.mT.contiguous().mT if draw.random() < 0.1 else x

    draw, counts = random.Random(0), collections.Counter()
    for _ in range(1500):
        outer = draw.choice([(), (4,), (2, 4), (2, 4), (1, 1), (2, 2, 4)])
        kv = draw.choice(
            [outer, outer, outer[1:], (*outer[:-1], 1), (*outer[:-1], 2), (1, *outer[1:])]
        )
        dim, length = draw.choice([1, 8, 8]), draw.choice([1, 5])
        q, k = tensor(outer, length, dim), tensor(kv, 7, dim)
        v = tensor(draw.choice([kv, kv, kv, outer]), 7, draw.choice([dim, dim, dim, 4]))
        mask = tensor(outer[draw.randrange(4) :], draw.choice([1, length]), draw.choice([1, 7]))
        mask = draw.choice([None, mask, mask > 0, mask.clone().requires_grad_()])
        call, gqa = (q, k, v, mask, draw.choice([0.0, 0.0, 0.0, 0.1]), False), draw.random() < 0.5
        try:
            is_fused = form_of(*call, None, gqa).is_fused
            node = torchs(q.requires_grad_(), *call[1:], enable_gqa=gqa).grad_fn
        except (RuntimeError, IndexError):
            continue
        names = node.name() + node.next_functions[0][0].name()  # It may squeeze the output.
        assert is_fused == ("Flash" in names), [getattr(x, "shape", x) for x in call]
        counts[is_fused] += 1
    assert min(counts[False], counts[True]) > 50


def test_merging_heads_is_a_view_and_nothing_is_copied():
    inputs = [stored("bshd") for _ in "qkv"]
    with torch.profiler.profile() as profile:
        out, *gradients = results(ours, inputs)
    assert not {"aten::copy_", "aten::clone"} & {event.name for event in profile.events()}
    for x in (out, *gradients):
        assert x.transpose(1, 2).view(2, 5, 32).data_ptr() == x.data_ptr()


@pytest.mark.parametrize("order", ["bshd", "sbhd"])
def test_compiled_code_gets_the_strides_that_it_was_promised(order):
    def attend(q, k, v):
        return ours(q, k, v).permute([*map("bhsd".index, order)]).view(-1) * 2

    torch.compiler.reset()
    inputs = [stored(order) for _ in "qkv"]
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, inputs), results(attend, inputs))
    settings = {"out_order": order, "gradient_order": "bshd", "return_lse": True}
    torch.library.opcheck(torch.ops.attnfuse.attention_forward.default, (*inputs, []), settings)


@pytest.mark.parametrize("order", ["bshd", "sbhd"])
def test_a_backend_that_knows_only_layouts_is_given_the_right_one(order, monkeypatch):
    def attend(*qkv):
        options = Options(causal=True, backend="reference", out_order=order, gradient_order=order)
        return route.attend(Tensors(*qkv, []), options)[0]

    layouts, forward = [], attnfuse_reference.forward
    monkeypatch.setattr(
        attnfuse_reference, "forward", lambda p, t: layouts.append(p.layout) or forward(p, t)
    )
    inputs = [stored(order) for _ in "qkv"]
    actual = results(attend, inputs)
    torch.testing.assert_close(actual, results(torchs, inputs, is_causal=True))
    assert layouts == [order]
    assert {x.stride() for x in actual} == {inputs[0].stride()}


class Selected(torch.nn.Module):
    """Attention over a batch, queries and keys that a mask picks out, and a mask of those sizes."""

    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, x, sequences, queries, keys):
        x = x[sequences]
        q, kv = x[:, queries].transpose(1, 2), x[:, keys].transpose(1, 2)
        mask = q[:, :1, :, :1] + kv[:, :1, :, :1].mT > -1
        return self.attend(q, kv, kv, mask)


WAYS_IN = {
    "drop_in": ours,
    "drop_in_3d": lambda q, k, v, mask: ours(q[:, 0], k[:, 0], v[:, 0], mask[:, 0]),
    "mask": lambda q, k, v, mask: attnfuse_ops.attention(
        q, k, v, mask=mask, window=(k.shape[2], 3)
    ),
    "bias": lambda q, k, v, mask: attnfuse_ops.attention(
        q, k, v, bias=mask.float(), kv_lens=mask.sum((1, 2, 3)).clamp(max=1), return_lse=True
    ),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("attend", WAYS_IN.values(), ids=WAYS_IN)
def test_sizes_may_depend_on_data(attend, strict):
    def inputs(*kept):
        keeps = (torch.arange(n) < count for n, count in zip((3, 6, 6), kept, strict=True))
        return torch.randn(3, 6, 2, 8), *keeps

    model = Selected(attend)
    program = torch.export.export(model, inputs(2, 3, 4), strict=strict).module()
    for kept in [(3, 6, 5), (1, 1, 1), (2, 0, 3), (0, 2, 2)]:
        torch.testing.assert_close(program(*(call := inputs(*kept))), model(*call))


def test_a_size_that_could_not_be_checked_while_tracing_is_checked_as_it_runs():
    class Mismatched(torch.nn.Module):
        def forward(self, x, first, second):
            return attnfuse_ops.attention(x, x[:, :, first], x[:, :, second])

    x, keep = torch.randn(1, 2, 4, 8), torch.tensor([True, True, False, True])
    program = torch.export.export(Mismatched(), (x, keep, keep.clone())).module()
    with pytest.raises(ValueError, match="v must have k's length, 3, got 1"):
        program(x, keep, ~keep)


def flop(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_flop_are_counted_by_torchs_formulas(layout):
    q, k, v = stored("bhsd"), stored("bhsd", length=7), stored("bhsd", length=7, dim=3)
    inputs = [x.permute([*map("bhsd".index, layout)]) for x in (q, k[:, :2], v[:, :2])]
    forward = sdpa_flop_count(q.shape, k.shape, v.shape)
    backward = sdpa_backward_flop_count((2, 4, 5, 3), q.shape, k.shape, v.shape)
    assert flop(lambda: attnfuse_ops.attention(*inputs, layout=layout, causal=True)) == forward
    trained = flop(lambda: attnfuse_ops.attention(*inputs, layout=layout).sum().backward())
    assert trained == forward + backward


def test_flop_follow_packed_and_cached_lengths():
    def of(*lengths):
        return sum(sdpa_flop_count((1, 2, m, 8), (1, 2, n, 8), (1, 2, n, 8)) for m, n in lengths)

    x, offsets = torch.randn(9, 2, 8), torch.tensor([0, 2, 9])
    packed = {"layout": "thd", "cu_seqlens_q": offsets, "cu_seqlens_kv": offsets}
    assert flop(lambda: attnfuse_ops.attention(x, x, x, **packed)) == of((2, 2), (7, 7))
    cache = attnfuse_ops.KVCache(3, 50, 2, 8, dtype=torch.float32)
    assert flop(lambda: attnfuse_ops.attention(x, x, x, **packed, cache=cache)) == of(
        (2, 2), (7, 7)
    )
    x, slots = torch.randn(1, 2, 1, 8), torch.tensor([1])
    assert flop(lambda: attnfuse_ops.attention(x, x, x, cache=cache, slots=slots)) == of((1, 8))
    x = torch.randn(1, 2, 3, 8).to(torch.float8_e4m3fn)
    fp8 = {"descale": (1, 1, 1), "backend": "reference"}
    assert flop(lambda: attnfuse_ops.attention(x, x, x, **fp8)) == of((3, 3))
