"""In a dense format, offsets either agree with the call, or raise."""

import pytest
import torch

from attnfuse_te import DotProductAttention, InferenceParams

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::torch.jit.TracerWarning")

DOCUMENTS, ROWS, SHORT = (torch.tensor(x) for x in ([0, 5, 12, 24], [0, 12, 24], [0, 5, 17]))
UNEVEN, ONE = torch.tensor([0, 5, 24]), torch.tensor([0, 24])
PADDING = (torch.arange(12) >= SHORT.diff()[:, None]).view(2, 1, 1, 12)
OWNERS = torch.tensor([0] * 5 + [1] * 7 + [2] * 12).view(2, 1, 12, 1)
NO_MASK = {"attn_mask_type": "no_mask"}
PADDED = {"attn_mask_type": "padding", "attention_mask": PADDING}
APART = {"attn_mask_type": "arbitrary", "attention_mask": OWNERS.mT != OWNERS}
OPEN = {"attn_mask_type": "arbitrary", "attention_mask": torch.zeros(1, 1, 1, 12).bool()}


def both(offsets):
    return {"cu_seqlens_q": offsets, "cu_seqlens_kv": offsets}


LENGTHS = {"attn_mask_type": "padding", **both(SHORT)}
# A call, and offsets that change nothing about it.
AGREE = {
    "whole rows": (NO_MASK, both(ROWS)),
    "one side": (NO_MASK, {"cu_seqlens_kv": ROWS}),
    "padding behind the diagonal": ({}, both(SHORT)),
    "a padding mask": (PADDED, both(SHORT)),
    "a mask of documents": (APART, both(DOCUMENTS)),
    "a mask of keys": (PADDED | {"attn_mask_type": "arbitrary"}, both(SHORT)),
    "starts of rows": (LENGTHS, {"cu_seqlens_q_padded": ROWS}),
    "starts that repeat": (LENGTHS, {"cu_seqlens_q_padded": SHORT.clone()}),
}
COUNT = "one sequence for each of a dense format's 2 rows, got"
DISAGREE = {
    "causal": (both(DOCUMENTS), f"{COUNT} 3"),
    "one side": (NO_MASK | {"cu_seqlens_kv": DOCUMENTS}, f"{COUNT} 3"),
    "too few": (both(ONE), f"{COUNT} 1"),
    "lengths": ({"attn_mask_type": "padding", **both(DOCUMENTS)}, f"{COUNT} 3"),
    "beside a mask": (PADDED | both(DOCUMENTS), f"{COUNT} 3"),
    "padded alone": ({"cu_seqlens_q_padded": DOCUMENTS}, f"{COUNT} 3"),
    "across rows": (both(UNEVEN), "must count whole rows"),
    "visible padding": (NO_MASK | both(SHORT), "must count whole rows"),
    "fewer keys": ({"cu_seqlens_q": ROWS, "cu_seqlens_kv": SHORT}, "must count whole rows"),
    "another padding": (PADDED | both(ROWS), "must count the tokens that attention_mask keeps"),
    "an open mask": (OPEN | both(DOCUMENTS), "must hide from each sequence"),
    "an open mask over padding": (OPEN | both(SHORT), "must hide from each sequence"),
    "gaps": (LENGTHS | {"cu_seqlens_q_padded": UNEVEN + 1}, "must hold the start of each row"),
}
WAYS = [("sbhd", None), ("bshd", None), ("sbhd", "aot_eager")]


def core_and_inputs(layout, backend):
    torch.compiler.reset()
    core = DotProductAttention(2, 8, qkv_format=layout)
    qkv = torch.randn(3, *((12, 2) if layout == "sbhd" else (2, 12)), 2, 8)
    return torch.compile(core, fullgraph=True, backend=backend) if backend else core, qkv.unbind()


@pytest.mark.parametrize(("layout", "backend"), WAYS)
@pytest.mark.parametrize("name", AGREE)
def test_offsets_that_agree_change_nothing_and_give_no_warning(name, layout, backend):
    call, offsets = AGREE[name]
    core, qkv = core_and_inputs(layout, backend)
    expected = DotProductAttention(2, 8, qkv_format=layout)(*qkv, **call)
    assert torch.equal(core(*qkv, **call, **offsets), expected)


@pytest.mark.parametrize(("layout", "backend"), WAYS)
@pytest.mark.parametrize("name", DISAGREE)
def test_offsets_that_disagree_raise(name, layout, backend):
    call, message = DISAGREE[name]
    core, qkv = core_and_inputs(layout, backend)
    message = "qkv_format='thd'" if backend and COUNT in message else message
    with pytest.raises((ValueError, RuntimeError), match=message):
        core(*qkv, **call)


@pytest.mark.parametrize("how", ["inductor", "jit"])
def test_a_graph_checks_each_later_call(how):
    core, qkv = core_and_inputs("sbhd", None)

    def attend(q, k, v, offsets):
        return core(q, k, v, **both(offsets))

    graph = torch.jit.trace(attend, (*qkv, ROWS)) if how == "jit" else torch.compile(attend)
    assert torch.equal(graph(*qkv, ROWS), core(*qkv))
    with pytest.raises((RuntimeError, torch.jit.Error), match="must count whole rows"):
        graph(*qkv, UNEVEN)


def test_a_step_takes_its_own_offsets_but_no_documents():
    core, qkv = core_and_inputs("sbhd", None)
    params = InferenceParams(4, 16, 2, 8, torch.float32, device="cpu", qkv_format="sbhd")
    params.allocate_memory(1)
    params.pre_step({0: 12, 1: 12})
    step = {"attn_mask_type": "padding_causal", "inference_params": params}
    torch.testing.assert_close(core(*qkv, **step, **both(params.cu_seqlens_q)), core(*qkv))
    with pytest.raises(ValueError, match="no more sequences than a dense format has rows"):
        core(*qkv, **step, **both(DOCUMENTS))
