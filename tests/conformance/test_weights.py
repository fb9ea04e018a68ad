"""`attention_weights`, against plain code that is given an identity matrix for values."""

import pytest
import torch

import attnfuse_core
import attnfuse_ops
from attnfuse_core import from_bhsd
from tests.conformance.check import DTYPES, assert_accurate, plain_row
from tests.conformance.table import TABLE, arguments

# A second bias is an argument of the op alone.
NAMES = [name for name, row in TABLE.items() if not row.late_bias]
Q, K = torch.randn(2, 2, 3, 7, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def ours(call, **more):
    torch.manual_seed(1)
    return attnfuse_ops.attention_weights(**{n: x for n, x in call.items() if n != "v"}, **more)


def plain(row, call):
    """[B, Hq, Sq, Skv]."""
    q_len, kv_len = map(max, row.rooms) if row.rooms else row.lengths
    eye = torch.eye(kv_len, dtype=call["q"].dtype).expand(row.batch, row.heads[1], -1, -1)
    if row.page_size:
        v = eye.new_zeros(*call["k"].shape[:3], kv_len)
        for b, length in enumerate(row.kv_lens):
            keys = torch.arange(length)
            v[call["page_table"][b, keys // row.page_size], :, keys % row.page_size, keys] = 1
    elif row.rooms:
        v = torch.cat([eye[0, :, :room] for room in row.rooms[1]], dim=1).transpose(0, 1)
    else:
        v = from_bhsd(eye, row.layout)
    torch.manual_seed(1)
    out = plain_row(row, **call | {"v": v, "return_lse": False})
    if not row.rooms:
        return out.permute([row.layout.index(axis) for axis in "bhsd"])
    padded = torch.nn.utils.rnn.pad_sequence(out.split(row.rooms[0]), batch_first=True)
    return padded[:, :q_len].transpose(1, 2)


@pytest.mark.parametrize("name", NAMES)
def test_all_rows_and_chosen_ones(name):
    call = arguments(TABLE[name], torch.float64)
    call |= {x: call[x].double() for x in ("alibi", "bias") if x in call}
    expected = plain(TABLE[name], call)
    torch.testing.assert_close(ours(call), expected)
    count = expected.shape[2]
    rows = [-1, 0, count // 2, 0][: 4 * count]
    torch.testing.assert_close(ours(call, rows=rows), expected[:, :, rows])


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("name", ["everything", "packed_bias", "large_logits", "bias_finfo_min"])
def test_lower_precisions(name, dtype):
    call = arguments(row := TABLE[name], dtype)
    exact = {n: x.double() if getattr(x, "dtype", 0) == dtype else x for n, x in call.items()}
    actual = ours(call)
    assert actual.dtype == dtype and actual.is_contiguous()
    assert_accurate("weights", actual, plain(row, call), plain(row, exact), dtype)


@pytest.mark.parametrize(
    "rows", [slice(1, None, 2), torch.tensor([6, -7]).int(), range(3), [], (2,)]
)
def test_ways_to_choose_rows(rows):
    expected = attnfuse_ops.attention_weights(Q, K, causal=True)
    chosen = expected[:, :, rows if isinstance(rows, slice) else [*map(int, rows)]]
    torch.testing.assert_close(attnfuse_ops.attention_weights(Q, K, causal=True, rows=rows), chosen)


def test_an_int_keeps_its_axis_and_only_that_row_is_computed():
    q = torch.ones(1, 1, 1, 4).expand(1, 1, 2**20, 4)  # All the weights would take 4 TiB.
    weights = attnfuse_ops.attention_weights(q, q, causal=True, rows=3)
    assert weights.shape == (1, 1, 1, 2**20)
    assert weights[..., :5].flatten().tolist() == [0.25] * 4 + [0]


def test_every_derivative():
    def weights(q, k, bias, sinks):
        blind = torch.arange(7)[:, None] != 2
        return attnfuse_ops.attention_weights(
            q, k[:, :1], bias=bias, sinks=sinks, mask=blind, rows=[2, 5]
        )

    inputs = [x.clone().requires_grad_() for x in (Q, K, Q[0, :, :, :1].mT, K[0, :, 0, 0])]
    assert torch.autograd.gradcheck(weights, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(weights, inputs, fast_mode=True)
    assert (weights(*inputs).sum(-1) < 1).all()


def test_compiled_mapped_autocast_and_fp8():
    def weights(q, **more):
        lengths = torch.tensor([7, 3])
        return attnfuse_ops.attention_weights(
            q, q, causal=True, kv_lens=lengths, rows=[1, -1], **more
        )

    expected = weights(q := Q.float())
    compiled = torch.compile(weights, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(q), expected)
    torch.testing.assert_close(torch.vmap(weights)(q[None])[0], expected)
    with torch.autocast("cpu", torch.bfloat16):
        cast = weights(q)
    assert torch.equal(cast, weights(q.bfloat16()))
    q8 = q.to(torch.float8_e4m3fn)
    assert torch.equal(weights(q8, descale=(2.0, 2.0, 1.0)), weights(2 * q8.bfloat16()))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"rows": [7]}, ValueError, "rows must index the queries"),
        ({"rows": [0.5]}, TypeError, "each of rows must be an int"),
        ({"rows": torch.ones(7, dtype=torch.bool)}, TypeError, "rows must be a vector of int32"),
        ({"v": K}, TypeError, "unexpected keyword argument 'v'"),
        ({"gradients": "q"}, TypeError, "unexpected keyword argument 'gradients'"),
        ({"slots": 0}, attnfuse_core.UnsupportedError, "takes no cache"),
        ({"backend": "none"}, ValueError, "backend must be None or one of"),
        ({"kv_lens": torch.tensor([8, 1])}, ValueError, "kv_lens must lie between 0 and 7"),
        ({"sinks": torch.ones(2)}, ValueError, "sinks must have shape"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        attnfuse_ops.attention_weights(Q, K, **arguments)
