"""On a GPU, only an assertion on the device stands between bad values and the cuDNN backend.

Here nothing does. Each input lies between NaNs, and the model of cuDNN checks its bounds.
test_triton_limits.py does the same for the Triton kernels.
"""

import pytest
import torch

from attnfuse_core import Options, Problem, Tensors
from attnfuse_cudnn.sequences import SequenceKernels
from attnfuse_ops import installed_backends
from tests.conformance.cudnn_model import modelled_gpu

WILD = torch.tensor([-5, 2**30, 7, -(2**30)])


def fenced(*shape):
    room = torch.full((3, *shape), torch.nan, dtype=torch.float16)
    return room[1].normal_()


@pytest.mark.parametrize("wild", ["lengths", "offsets", "pages", "no_pages"])
def test_bad_values_stay_inside_the_tensors(wild):
    x, options = fenced(3, 1, 20, 16), Options(gradients="q,k,v")
    tensors = Tensors(x, x, x, q_lens=WILD[:3], kv_lens=WILD[:3])
    if wild == "offsets":
        x, offsets = fenced(30, 1, 16), torch.tensor([-5, 15, 2**30, 2**30 + 7])
        tensors = Tensors(x, x, x, q_lens=WILD[1:], cu_seqlens_q=offsets, cu_seqlens_kv=offsets)
        options = options._replace(layout="thd", max_seqlen_q=20, max_seqlen_kv=20)
    elif wild != "lengths":
        pool = x if wild == "pages" else x[:0]
        tensors = Tensors(x, pool, pool, kv_lens=WILD[:3], page_table=WILD.expand(3, 4))
        options = Options()
    problem = Problem.of(tensors, options)
    with modelled_gpu():
        cudnn = installed_backends()["cudnn"]
        outputs = cudnn.forward(problem, tensors)
        if problem.training:
            cudnn.backward(problem, tensors, outputs, x, None)
    assert outputs.out.isfinite().all()


def test_offsets_that_fall_give_cudnn_sequences_that_fit():
    x, offsets = fenced(30, 1, 16), torch.tensor([-5, 25, 2**30, 7, 12])
    tensors = Tensors(x, x, x, cu_seqlens_q=offsets, cu_seqlens_kv=offsets)
    options = Options(layout="thd", max_seqlen_q=20, max_seqlen_kv=20)
    sequences = SequenceKernels(Problem.of(tensors, options), tensors)
    assert sequences.offsets(4, False, 1).tolist() == [0, 25, 30, 7, 12]
    assert sequences.lengths(4)[0].tolist() == [20, 5, 0, 5]
