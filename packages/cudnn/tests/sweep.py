"""The problems that the table and cuDNN are compared on."""

import torch

from attnfuse_core import ScoreTerm
from packages.cudnn.tests.absent_gpu import problem_on

FEATURES = {
    "plain": {},
    "float16": {"dtype": torch.float16},
    "bshd": {"layout": "bshd"},
    "sbhd": {"layout": "sbhd"},
    "grouped": {"kv_heads": 1},
    "odd_lengths": {"q_len": 77, "kv_len": 197},
    "fewer_keys": {"kv_len": 256},
    "one_query": {"q_len": 1},
    "one_key": {"kv_len": 1},
    "causal": {"right": 0},
    "top_left": {"right": 0, "align": "top_left"},
    "window": {"left": 45, "right": 0},
    "two_sided": {"left": 0, "right": 9},
    "left_only": {"left": 17},
    "lengths": {"has_q_lens": True, "has_kv_lens": True},
    "packed": {"layout": "thd", "batch": 3},
    "paged": {"page_size": 16, "has_kv_lens": True},
    "cached": {"has_kv_lens": True, "finite_padding": True},
    "cached_pages": {"page_size": 16, "has_kv_lens": True, "finite_padding": True},
    "softcap": {"softcap": 30.0},
    "alibi": {"has_alibi": True},
    "sinks": {"has_sinks": True, "gradients": ("sinks",)},
    "dropout": {"dropout": 0.125},
    "deterministic": {"deterministic": True},
    "bias": {"bias": "b1qk"},
    "bias_float32": {"bias": "11qk", "bias_dtype": torch.float32},
    "bias_per_key": {"bias": "b11k"},
    "bias_per_query": {"bias": "bhq1"},
    "bias_gradient": {"bias": "1hqk", "gradients": ("bias0",)},
    "full_bias_gradient": {"bias": "bhqk", "gradients": ("bias0",)},
    "shared_bias_gradient": {"bias": "11qk", "gradients": ("bias0",)},
}
DIMS = [(8, 8), (40, 24), (64, 128), (128, 128), (160, 160), (192, 128), (256, 128), (256, 256)]
FEATURES |= {f"{qk}/{v}": {"head_dim": qk, "v_head_dim": v} for qk, v in DIMS}


def problem_with(names, arch, cudnn, training):
    fields = {}
    for name in names:
        fields |= {"fp8": True} if name == "fp8" else FEATURES[name]  # It has no training.
    axes, bias_dtype = fields.pop("bias", None), fields.pop("bias_dtype", None)
    problem = problem_on(arch, cudnn, training=training, **fields)
    if axes is None:
        return problem
    sizes = {"b": problem.batch, "h": problem.q_heads, "q": problem.q_len, "k": problem.kv_len}
    shape = tuple(sizes.get(axis, 1) for axis in axes)
    return problem._replace(biases=(ScoreTerm(shape, bias_dtype or problem.dtype),))
