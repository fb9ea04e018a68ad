"""What cuDNN is known to get wrong, and how the backend keeps clear of it.

Most rows come from cudnn-frontend's Python layer. Its C++ layer, which we use, does not apply them.
A check at first use is no substitute: some faults need special data, and some end the process.
"""

import math
from collections.abc import Callable, Container
from typing import NamedTuple

import torch

from attnfuse_core import Problem
from attnfuse_cudnn.terms import (
    AMPERE,
    ANY_VERSION,
    BLACKWELL,
    EVERY,
    HOPPER,
    RTX_BLACKWELL,
    band,
    copies_keys,
    reads_pages,
)

FORWARD_GUARDS = "cudnn-frontend, cudnn/sdpa/fwd/backend_guard.py"
BACKWARD_GUARDS = "cudnn-frontend, cudnn/sdpa/bwd/backend_guard.py"
TORCH = "torch, aten/src/ATen/native/transformers/cuda/sdp_utils.cpp"
TRANSFORMER_ENGINE = "TransformerEngine, get_attention_backend"


class Engines(NamedTuple):
    """Some of cuDNN's forward engines: in every configuration, or in those with one setting."""

    numbers: tuple[int, ...] | range
    setting: str | None = None

    def include(self, name: str) -> bool:
        """`name` is cuDNN's for an engine and its knobs, such as "eng10_k24=1_k38=0"."""
        engine, *settings = name.split("_")
        has_setting = self.setting is None or self.setting in settings
        return int(engine.removeprefix("eng")) in self.numbers and has_setting


# Each engine has two numbers: one for a graph of a single SDPA node, and one for a graph of
# separate ops, which is what a score modifier gives.
_SM100, _SM107, _SM120 = (10, 3), (18, 16), (11, 4)
_ANY_ENGINE = range(1000)
_STREAM_K, _TILE_OF_64_KEYS, _TILE_OF_256_KEYS = "k38=1", "k41=1", "k41=3"


class Fault(NamedTuple):
    """A known bug. Problems that it `applies` to are refused, unless one of the last two is set."""

    what: str
    source: str
    archs: Container[int]
    versions: Container[int]  # 91100 is cuDNN 9.11.0.
    applies: Callable[[Problem], object]
    engines: Engines | None = None  # if only these have the bug, plans skip them
    mended: str = ""  # the backend's workaround, if it has one

    @property
    def reason(self) -> str:
        return f"this cuDNN has a known fault: {self.what}"


FAULTS = (
    # Bugs of some engines, where another engine is correct.
    Fault(
        "wrong output where q's head dim is at most 128 and v's is more",
        FORWARD_GUARDS,
        [BLACKWELL],
        range(92301, 92900),
        lambda p: p.head_dim <= 128 < p.v_head_dim,
        Engines(_SM100 + _SM107),
    ),
    Fault(
        "wrongly scaled FP8 output where the keys are split",
        FORWARD_GUARDS,
        [BLACKWELL],
        range(92400, 92600),
        lambda p: p.fp8 and p.q_len > 1,
        Engines(_SM100, _STREAM_K),
    ),
    Fault(
        "wrong output for one query over pages, if it is packed or has over 16 heads a group",
        FORWARD_GUARDS,
        [BLACKWELL],
        ANY_VERSION,
        lambda p: (
            reads_pages(p)
            and p.q_len == 1
            and 64 < p.head_dim <= 128
            and (p.layout == "thd" or (p.group > 16 and p.kv_len > 256))
        ),
        Engines(_SM100 + _SM107),
    ),
    Fault(
        "a misaligned address with a float32 bias",
        FORWARD_GUARDS,
        [BLACKWELL],
        ANY_VERSION[92800:],
        lambda p: any(bias.dtype == torch.float32 for bias in p.biases),
        Engines(_SM100 + _SM107, _TILE_OF_64_KEYS),
    ),
    Fault(
        "an illegal instruction where a packed sequence is empty",
        FORWARD_GUARDS,
        [RTX_BLACKWELL],
        range(92600),
        lambda p: p.layout == "thd",
        Engines(_SM120),
    ),
    Fault(
        "NaN in the rest of a sequence's last tile reaches the output, and a cache clears 128 keys",
        "cudnn-frontend, issue 624, and the loop bounds of its open sm90 and sm100 kernels",
        EVERY,
        ANY_VERSION,
        lambda p: p.has_kv_lens and not copies_keys(p),
        Engines(_ANY_ENGINE, _TILE_OF_256_KEYS),
    ),
    # Bugs of every engine.
    Fault(
        "wrong gradients for packed sequences with head dims above 192 for q, and 72 to 128 for v",
        BACKWARD_GUARDS,
        [HOPPER],
        range(92501),
        lambda p: (
            p.training and p.layout == "thd" and p.head_dim > 192 and 64 < p.v_head_dim <= 128
        ),
    ),
    Fault(
        "wrong FP8 output for one query, where all scores are far below 0 or the keys are paged",
        FORWARD_GUARDS,
        [BLACKWELL],
        range(92501),
        lambda p: p.fp8 and p.q_len == 1 and (not p.uneven or reads_pages(p)),
    ),
    Fault(
        "FP8 never ends where a window leaves a tile of queries with no key",
        "cudnn-frontend, issue 1009 and pull request 1069",
        [HOPPER],
        ANY_VERSION,
        lambda p: p.fp8 and p.left is not None and (p.uneven or p.q_len > p.kv_len + p.left),
    ),
    Fault(
        "wrong output for one query",
        "torch, issue 193893 and pull request 194927",
        [BLACKWELL],
        frozenset(range(91900, 92501)) - {92401},
        lambda p: p.q_len == 1,
    ),
    Fault(
        "it finds no engine for dropout",
        TORCH,
        EVERY,
        range(91101, 91400),
        lambda p: p.dropout,
    ),
    Fault(
        "it does not support a single key",
        TORCH,
        EVERY,
        ANY_VERSION,
        lambda p: p.kv_len == 1,
    ),
    Fault(
        "it does not support head dims above 128, but for 192/128, on sm107",
        TORCH,
        [BLACKWELL],
        range(92501),
        lambda p: (
            _is_on(p, 107) and max(dims := (p.head_dim, p.v_head_dim)) > 128 and dims != (192, 128)
        ),
    ),
    Fault(
        "one query with grouped heads and a top-left causal or right bound",
        "cuDNN 9.18.1, release notes",
        EVERY,
        ANY_VERSION,
        lambda p: p.q_len == 1 and p.group > 1 and band(p)[0] is not None,
    ),
    Fault(
        "all attention in 9.10.0 and 9.10.1",
        "cudnn-frontend, sdpa_support_surface.h",
        EVERY,
        range(91000, 91002),
        lambda p: True,
    ),
    Fault(
        "windows with no right bound",
        "cudnn-frontend, sdpa_support_surface.h",
        EVERY,
        [91400],
        lambda p: p.left is not None and band(p)[0] is None,
    ),
    Fault(
        "KV caches on sm89 and sm120",
        TRANSFORMER_ENGINE,
        [AMPERE, RTX_BLACKWELL],
        ANY_VERSION,
        lambda p: _is_on(p, 89, 120) and (p.finite_padding or p.page_size),
    ),
    Fault(
        "deterministic training on sm12x",
        "TransformerEngine, fused_attn.cpp",
        [RTX_BLACKWELL],
        ANY_VERSION,
        lambda p: p.training and p.deterministic,
    ),
    Fault(
        "deterministic training on 2**30 scores or more takes gigabytes of workspace",
        f"{TRANSFORMER_ENGINE}, and the plans' own sizes",
        [HOPPER],
        ANY_VERSION,
        lambda p: (
            p.training and p.deterministic and p.batch * p.q_heads * p.q_len * p.kv_len >= 2**30
        ),
    ),
    Fault(
        "an illegal access with a bias of 2**31 elements or more",
        "XLA, issue 36454",
        EVERY,
        ANY_VERSION,
        lambda p: any(math.prod(bias.shape) >= 2**31 for bias in p.biases),
    ),
    # Bugs that the backend works around.
    Fault(
        "a sequence with no key gets no output or statistics, and in FP8 never ends",
        f"{FORWARD_GUARDS}, and issue 1009",
        [HOPPER],
        ANY_VERSION,
        lambda p: p.uneven,
        mended="cuDNN is told that it has no query either, and a kernel of ours writes its rows.",
    ),
    Fault(
        "wrong gradients where packed `grad_out` has other strides than `out`",
        "cudnn-frontend, cudnn/sdpa/fwd/torch_op.py",
        [AMPERE, RTX_BLACKWELL],
        ANY_VERSION,
        lambda p: p.training and p.layout == "thd",
        mended="Backward then makes both contiguous.",
    ),
    Fault(
        "packed q, k and v that are views of one tensor",
        TRANSFORMER_ENGINE,
        [RTX_BLACKWELL],
        ANY_VERSION,
        lambda p: p.layout == "thd",
        mended="They are made contiguous.",
    ),
)


def _is_on(problem: Problem, *chips: int) -> bool:
    return problem.gpu is not None and problem.gpu.arch in chips


def faults_of(problem: Problem) -> list[Fault]:
    assert problem.gpu is not None
    arch, version = problem.gpu.arch // 10, problem.gpu.cudnn or 0
    return [x for x in FAULTS if arch in x.archs and version in x.versions and x.applies(problem)]


def refusals(problem: Problem) -> list[str]:
    return [x.reason for x in faults_of(problem) if not (x.engines or x.mended)]


def barred_engines(problem: Problem) -> tuple[tuple[Engines, str], ...]:
    """The engines that must not run the problem's forward graph, each with the reason."""
    return tuple((x.engines, x.reason) for x in faults_of(problem) if x.engines)
