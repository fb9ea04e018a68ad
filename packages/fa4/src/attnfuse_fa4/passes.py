"""Puts a call in FlashAttention's terms. Its tensors are "bshd" or packed, with any strides."""

from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Gradients, Outputs, Problem, Tensors, as_bhsd, empty_outputs, from_bhsd
from attnfuse_fa4 import library
from attnfuse_fa4.support import splits_keys


def forward(problem: Problem, tensors: Tensors) -> Outputs:
    out, lse = outputs = empty_outputs(tensors, problem.layout)
    if problem.has_q_lens or problem.layout == "thd":  # It writes only the sequences' own rows.
        out.zero_()
        lse.fill_(-torch.inf)
    table = _integers(tensors.page_table)
    kv_layout = problem.layout if table is None else "bhsd"
    with torch.cuda.device(problem.device):
        library.passes()[0](
            _tokens(tensors.q, problem.layout),
            *(_tokens(x, kv_layout) for x in tensors[1:3]),
            **_options(problem, tensors),
            page_table=table,
            num_splits=0 if splits_keys(problem) else 1,  # 0 leaves the count to it.
            out=_tokens(out, problem.layout),
            lse=lse,
        )
    return outputs


def backward(
    problem: Problem, tensors: Tensors, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
) -> Gradients:
    layout = problem.layout
    allocate = Tensor.new_zeros if layout == "thd" else Tensor.new_empty
    inputs = {"q": tensors.q, "k": tensors.k, "v": tensors.v}
    gradients = {name: allocate(x, x.shape) for name, x in inputs.items()}
    with torch.cuda.device(problem.device):
        found = library.passes()[1](
            *(_tokens(x, layout) for x in (*inputs.values(), outputs.out, grad_out)),
            outputs.lse,
            **_options(problem, tensors),
            **{f"d{name}": _tokens(x, layout) for name, x in gradients.items()},
            dlse=grad_lse,
            deterministic=problem.deterministic,
        )
    if tensors.sinks is not None:
        gradients["sinks"] = found[3].to(tensors.sinks.dtype)
    return gradients


def _options(problem: Problem, tensors: Tensors) -> dict[str, Any]:
    return {
        "cu_seqlens_q": _integers(tensors.cu_seqlens_q),
        "cu_seqlens_k": _integers(tensors.cu_seqlens_kv),
        "seqused_q": _integers(tensors.q_lens),
        "seqused_k": _integers(tensors.kv_lens),
        "max_seqlen_q": problem.q_len,
        "max_seqlen_k": problem.kv_len,
        "softmax_scale": problem.scale,
        "softcap": problem.softcap or 0.0,
        "window_size_left": problem.left,
        "window_size_right": problem.right,
        "learnable_sink": None if tensors.sinks is None else tensors.sinks.detach().float(),
    }


def _tokens(x: Tensor, layout: str) -> Tensor:
    return x.detach() if layout == "thd" else from_bhsd(as_bhsd(x.detach(), layout), "bshd")


def _integers(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.int().contiguous()
