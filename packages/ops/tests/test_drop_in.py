import inspect

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.testing._internal.common_methods_invocations import op_db

from attnfuse_ops import scaled_dot_product_attention as ours

pytestmark = pytest.mark.filterwarnings("ignore::attnfuse_core.FallbackWarning")

(OP,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def results(function, *args, **kwargs):
    """The output, and the gradient of every argument that takes one."""
    out = function(*args, **kwargs)
    leaves = [x for x in (*args, *kwargs.values()) if getattr(x, "requires_grad", False)]
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return [out, *torch.autograd.grad(out, leaves, upstream.to(out), materialize_grads=True)]


def dropping_as_ours(q, k, v, *, dropout_p, **kwargs):
    """torch's attention, less the weights that ours drops. v = I shows the weights."""
    eye = torch.eye(v.shape[-2], dtype=v.dtype).expand(*v.shape[:-1], -1)
    kept = ours(q, k, eye, dropout_p=dropout_p, **kwargs) != 0
    weights = theirs(q, k, eye, **kwargs)
    assert abs(kept[weights != 0].float().mean() - (1 - dropout_p)) < 0.35
    return weights * kept / (1 - dropout_p) @ v


@pytest.mark.parametrize("dtype", sorted(OP.supported_dtypes("cpu"), key=str), ids=str)
def test_torchs_own_samples(dtype):
    """Against torch in float64, by the accuracy rule: twice torch's error, and 3 last places."""

    def widened(x):
        return x.detach().double().requires_grad_() if isinstance(x, torch.Tensor) else x

    def seeded(function, args, kwargs):
        torch.manual_seed(3)
        return results(function, *args, **kwargs)

    samples = list(OP.sample_inputs("cpu", dtype, requires_grad=True))
    assert len(samples) >= 25
    for sample in samples:
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        # The samples' logits are large. Where dropout is on, no weight may underflow to zero.
        if kwargs["dropout_p"]:
            kwargs = {**kwargs, "scale": 0.01}
        peer = dropping_as_ours if kwargs["dropout_p"] else theirs
        actual, plain = seeded(ours, args, kwargs), seeded(peer, args, kwargs)
        exact = seeded(peer, map(widened, args), {name: widened(x) for name, x in kwargs.items()})
        for a, p, e in zip(actual, plain, exact, strict=True):
            assert (a.shape, a.dtype) == (p.shape, p.dtype)
            if dtype == torch.float64:
                torch.testing.assert_close(a, e, rtol=1e-9, atol=1e-9)
            else:
                allowed = 2 * (p - e).abs().max() + 3 * torch.finfo(dtype).eps * e.abs().max()
                assert (a - e).abs().max() <= allowed, sample.summary()


def test_the_signature_is_torchs():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    assert [
        (p.name, p.kind == p.KEYWORD_ONLY, None if p.default is p.empty else p.default)
        for p in inspect.signature(ours).parameters.values()
    ] == [(a.name, a.kwarg_only, a.default_value) for a in schema.arguments]


# The axes of q, k and v before their last two, the mask's shape, and enable_gqa.
SHAPES = [
    ((), (), (), (5, 7), False),
    ((3,), (3,), (3,), (3, 1, 7), False),
    ((), (2, 3), (3,), (5, 7), False),
    ((2, 1), (2, 3), (2, 3), (2, 1, 5, 7), False),
    ((2, 4), (1, 1), (1, 1), (4, 5, 7), False),
    ((1, 4), (1, 4), (2, 1), (1, 1, 5, 1), False),
    ((2, 3, 4), (2, 3, 4), (2, 3, 4), (1, 1, 4, 5, 7), False),
    ((2, 1, 4), (3, 4), (2, 3, 1), (3, 1, 5, 7), False),
    ((2, 1, 3, 4), (2, 2, 1, 2), (2,), (2, 1, 1, 1, 1, 7), True),
    ((6,), (2,), (2,), (5, 7), True),
    ((2, 6), (2, 2), (2, 3), (2, 6, 5, 7), True),
    ((0, 2), (0, 2), (0, 2), (5, 7), False),
]


@pytest.mark.parametrize("masking", ["none", "causal", "bool", "float"])
@pytest.mark.parametrize(("q", "k", "v", "mask", "gqa"), SHAPES)
def test_shapes_broadcast_as_in_torch(q, k, v, mask, gqa, masking):
    args = noise(*q, 5, 8), noise(*k, 7, 8), noise(*v, 7, 6)
    kwargs = {
        "attn_mask": {"bool": noise(*mask) > -0.5, "float": noise(*mask)}.get(masking),
        "is_causal": masking == "causal",
        "enable_gqa": gqa,
        "scale": 0.3,
    }
    torch.testing.assert_close(results(ours, *args, **kwargs), results(theirs, *args, **kwargs))


@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
def test_causal_bias_objects(make):
    args = noise(2, 3, 5, 8), noise(2, 3, 7, 8), noise(2, 3, 7, 8)
    expected = theirs(*args, make(5, 7))
    torch.testing.assert_close(ours(*args, make(5, 7)), expected)


def test_dropping_everything():
    args = noise(2, 5, 8), noise(2, 7, 8), noise(2, 7, 8)
    torch.testing.assert_close(results(ours, *args, None, 1.0), results(theirs, *args, None, 1.0))


def test_autocast_casts_the_mask_too():
    args = noise(2, 3, 5, 8), noise(2, 3, 7, 8, dtype=torch.bfloat16), noise(2, 3, 7, 8)
    mask = torch.randn(5, 7, dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        out = ours(*args, mask)
        assert out.dtype == theirs(*args, mask).dtype
    assert torch.equal(out, ours(*(x.bfloat16() for x in (*args, mask))))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": torch.ones(8)}, "at least 2 dimensional"),
        ({"key": torch.ones(4, 7, 8).half()}, "same floating-point dtype"),
        ({"key": torch.ones(4, 7, 8, device="meta")}, "same device"),
        ({"key": torch.ones(4, 7, 9)}, r"got shapes \(4, 5, 8\), \(4, 7, 9\)"),
        ({"key": torch.ones(2, 7, 8), "value": torch.ones(2, 7, 8)}, "broadcast|must match"),
        ({"key": torch.ones(3, 7, 8), "enable_gqa": True}, "must divide"),
        ({"attn_mask": torch.ones(5, 7), "is_causal": True, "dropout_p": 0.1}, "is_causal=True"),
        ({"attn_mask": torch.ones(5, 7).long()}, "attn_mask dtype"),
        ({"attn_mask": torch.ones(5, 7).double()}, "attn_mask dtype"),
        ({"attn_mask": torch.ones(5, 6)}, "must broadcast"),
        ({"attn_mask": torch.ones(2, 4, 5, 7)}, "must broadcast"),
        ({"dropout_p": 1.5}, "between 0 and 1"),
    ],
)
def test_bad_input_raises_as_in_torch(changes, message):
    good = {"query": torch.ones(4, 5, 8), "key": torch.ones(4, 7, 8), "value": torch.ones(4, 7, 8)}
    with pytest.raises(RuntimeError):
        theirs(**good | changes)
    with pytest.raises(RuntimeError, match=message):
        ours(**good | changes)


def test_a_repeated_call_follows_whatever_changes_around_it():
    q, k, v = (noise(2, 4, 9, 8) for _ in range(3))
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(ours(q, k, v), theirs(q, k, v))
            q.normal_()
        inside_out = q.transpose(1, 2).contiguous().transpose(1, 2)
        assert ours(inside_out, k, v).stride() == theirs(inside_out, k, v).stride()
        assert not torch.equal(ours(q, k, v, dropout_p=0.5), ours(q, k, v, dropout_p=0.5))
        with torch.autocast("cpu"):
            assert ours(q, k, v).dtype == torch.bfloat16
        with torch.profiler.profile() as profile:
            ours(q, k, v)
        assert "attnfuse::attention_forward" in {event.name for event in profile.events()}
    for _ in range(2):
        torch.testing.assert_close(results(ours, q, k, v), results(theirs, q, k, v))
    k.untyped_storage().resize_(0)
    with torch.no_grad(), pytest.raises(ValueError, match="must have memory"):
        ours(q, k, v)


@pytest.mark.parametrize("dynamic", [False, True])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_compiles_whole(dynamic):
    def model(q, k, v, mask):
        causal = ours(q, k, v, is_causal=True, enable_gqa=True)
        return ours(causal[None], k[:, :1], v[0, 0], mask, scale=0.3)

    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for n in (9, 10, 11) if dynamic else (9,):
        args = noise(3, 4, n, 8), noise(3, 2, n + 5, 8), noise(3, 2, n + 5, 8)
        mask = noise(3, 1, n, n + 5) > 0
        torch.testing.assert_close(results(compiled, *args, mask), results(model, *args, mask))
