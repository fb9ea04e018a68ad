"""Has the real FlashAttention 4 compile a call that we accept. On fake tensors it launches nothing.

It reads its chip as it is imported, so each chip has a test file, and with that a process.
"""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import attnfuse_fa4
from attnfuse_core import Gpu, Problem, empty_outputs, refusals_of
from attnfuse_ops.runtime.first_use.small_case import Inputs

QKV = "q", "k", "v"
CACHE = {"has_kv_lens": True, "finite_padding": True, "right": 0}
CALLS = {
    "plain": {"layout": "sbhd", "gradients": QKV},
    "deterministic": {"right": 0, "kv_heads": 1, "gradients": QKV, "deterministic": True},
    "softcap": {"softcap": 30.0, "left": 50, "right": 0, "gradients": QKV},
    "sinks": {"has_sinks": True, "left": 50, "right": 9, "gradients": (*QKV, "sinks")},
    "packed": {"layout": "thd", "right": 0, "return_lse": True, "gradients": QKV},
    "q_lens": {"layout": "bshd", "has_q_lens": True, "dtype": torch.float16},
    "decode": {**CACHE, "page_size": 16, "q_len": 1, "kv_len": 4096, "kv_heads": 1},
    "packed_pages": {**CACHE, "page_size": 128, "layout": "thd", "left": 50, "has_sinks": True},
}


def problem_on(arch, **changes):
    sizes = 2, 4, 4, 264, 520, 128, 128
    plain = Problem(
        torch.device("cuda", 0), torch.bfloat16, *sizes, 0.1, gpu=Gpu(arch, None, False)
    )
    return plain._replace(**changes)


@contextlib.contextmanager
def fake_chip(arch):
    nothing, sms = mock.Mock(return_value=None), mock.Mock(return_value=132)
    chip = {"FLASH_ATTENTION_ARCH": str(arch), "CUTE_DSL_ARCH": f"sm_{arch}a"}
    with (
        mock.patch.dict("os.environ", chip, FLASH_ATTENTION_NUM_SMS="132"),
        mock.patch("torch.cuda.device", contextlib.nullcontext),
        mock.patch("torch.cuda.current_device", lambda: 0),
        # Its persistent scheduler asks the driver, whatever the variable says.
        mock.patch.multiple(
            "cutlass.utils.HardwareInfo", __init__=nothing, get_device_multiprocessor_count=sms
        ),
        FakeTensorMode(),
    ):
        yield


def over_the_calls(*sample):
    def decorate(test):
        test = pytest.mark.parametrize("name", CALLS)(test)
        test = pytest.mark.parametrize("dim", [64, 96, 128, 192])(test)
        test = pytest.mark.filterwarnings("ignore:::(flash_attn|quack|cutlass).*")(test)
        return pytest.mark.sweep(each=[], always=lambda name, dim: (name, dim) in sample)(test)

    return decorate


def check_that_it_compiles(arch, name, dim):
    problem = problem_on(arch, head_dim=dim, v_head_dim=min(dim, 128), **CALLS[name])
    if reasons := refusals_of(attnfuse_fa4, problem):
        pytest.skip(reasons[0])
    drawn = Inputs(problem).tensors()
    with fake_chip(arch):
        like = functools.partial(torch.empty_strided, device="cuda")
        tensors = drawn.unflattened(
            [
                x if x is None else like(x.shape, x.stride(), dtype=x.dtype)
                for x in drawn.flattened()
            ]
        )
        outputs = attnfuse_fa4.forward(problem, tensors)
        assert [x.shape for x in outputs] == [
            x.shape for x in empty_outputs(tensors, problem.layout)
        ]
        if problem.training:
            grad_lse = outputs.lse if problem.return_lse else None
            gradients = attnfuse_fa4.backward(problem, tensors, outputs, outputs.out, grad_lse)
            for gradient in problem.gradients:
                x = getattr(tensors, gradient)
                assert (gradients[gradient].shape, gradients[gradient].dtype) == (x.shape, x.dtype)
