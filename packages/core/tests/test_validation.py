import pytest
import torch

from attnfuse_core import Options, Problem, Tensors, check_call, check_values

Q, KV = torch.zeros(2, 4, 5, 8), torch.zeros(2, 2, 7, 8)
PACKED = {
    "layout": "thd",
    **dict.fromkeys("qkv", torch.zeros(9, 2, 8)),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), torch.tensor([0, 4, 9])),
}
PAGED = {"page_table": torch.tensor([[0, 1], [1, -1]]), "kv_lens": torch.tensor([14, 7])}


def describe(**arguments):
    arguments = {"q": Q, "k": KV, "v": KV, **arguments}
    tensors = Tensors(
        **{name: arguments.pop(name) for name in Tensors._fields if name in arguments}
    )
    options = Options(**arguments)
    check_call(tensors, options)
    problem = Problem.of(tensors, options)
    check_values(problem, tensors)
    return problem


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layout": "hbsd"}, "layout must be one of .* got 'hbsd'"),
        ({"align": "left"}, "align must be"),
        ({"scale": float("inf")}, "scale must be finite"),
        ({"softcap": float("nan")}, "softcap must be positive .* got nan"),
        ({"softcap": -1.0}, "softcap must be positive"),
        ({"dropout": 1.0}, r"dropout must lie in \[0, 1\), got 1.0"),
        ({"dropout": 0.5}, "needs a seed"),
        ({"window_left": -1}, "window bounds"),
        ({"q": Q[0]}, "q must have 4 dimensions"),
        ({"k": KV[..., :4]}, "k must have q's head dim, 8, got 4"),
        ({"v": KV[:, :, :3]}, "v must have k's length, 7, got 3"),
        ({"q": Q[:, :3]}, "k's number of heads must divide q's, 3, got 2"),
        ({"v": KV.half()}, "v must have dtype torch.float32 like q, got torch.float16"),
        ({"k": KV.to("meta")}, "k must be on q's device, cpu, got meta"),
        ({"mask": torch.zeros(5, 7)}, "mask must have dtype torch.bool"),
        ({"biases": [torch.zeros(7, 5)]}, r"bias must broadcast .* got shape \(7, 5\)"),
        ({"sinks": torch.zeros(2)}, r"sinks must have shape \[Hq\] = \(4,\)"),
        ({"alibi": torch.zeros(4, 2)}, "alibi must have shape"),
        ({"reset_after": 0}, "reset_after=0 needs a mask"),
        ({"kv_lens": torch.tensor([8, 1])}, "kv_lens must lie between 0 and 7"),
        ({"q_lens": torch.tensor([-1, 1])}, "q_lens must lie between 0 and 5"),
        ({"max_seqlen_q": 5}, "max_seqlen_q needs layout 'thd'"),
        (PACKED | {"cu_seqlens_kv": None}, "needs cu_seqlens_kv"),
        (PACKED | {"cu_seqlens_q": torch.tensor([0, 5, 4])}, "cu_seqlens_q must start at 0"),
        (PACKED | {"cu_seqlens_kv": torch.tensor([0, 5, 10])}, "end within 9 tokens"),
        (PACKED | {"max_seqlen_q": 4}, "max_seqlen_q=4 must cover"),
        (PAGED | {"kv_lens": None}, "page_table needs kv_lens"),
        (PAGED | {"kv_lens": torch.tensor([14, 8])}, "page_table must name pages from 0 to 1"),
        (PAGED | {"max_seqlen_kv": 15}, "max_seqlen_kv must fit page_table's 14 tokens"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        describe(**arguments)


def test_problems_are_equal_when_only_the_data_differs():
    assert {describe(causal=True), describe(q=Q + 1, window_right=0)} == {describe(causal=True)}


def test_lengths_of_packed_and_paged_sequences():
    packed, paged = describe(**PACKED), describe(**PAGED)
    assert (packed.batch, packed.q_len, packed.kv_len) == (2, 5, 5)
    assert (paged.kv_len, paged.page_size) == (14, 7)


def test_a_window_that_hides_nothing_is_dropped():
    assert describe(window_left=2**62).left is None
