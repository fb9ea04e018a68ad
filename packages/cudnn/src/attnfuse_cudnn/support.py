"""What the backend takes: one table of rules. It needs no GPU, no cuDNN and no extension."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from attnfuse_core import Feature, Problem, Support, Trait
from attnfuse_cudnn import faults
from attnfuse_cudnn.terms import (
    AMPERE,
    ANY_VERSION,
    BLACKWELL,
    EVERY,
    HOPPER,
    RTX_BLACKWELL,
    band,
    copies_keys,
)

# cuDNN takes any width in forward, but its documentation stops here.
_MAX_HEAD_DIM = 256

SUPPORT = Support(
    device_types=("cuda",),
    dtypes=(torch.float16, torch.bfloat16),
    max_head_dim=_MAX_HEAD_DIM,
    traits={Trait.UNORDERED_SUMS, Trait.TRUSTS_LSE, Trait.READS_PADDING},
    checked_on=("cuda",),
    features={
        Feature.GROUPED_HEADS,
        Feature.UNEQUAL_HEAD_DIMS,
        Feature.CAUSAL,
        Feature.WINDOW,
        Feature.SOFTCAP,
        Feature.BIAS,
        Feature.ALIBI,
        Feature.SINKS,
        Feature.LENGTHS,
        Feature.PACKED,
        Feature.PAGED,
        Feature.DROPOUT,
        Feature.FP8,
        Feature.LSE,
        Feature.BACKWARD,
        Feature.BIAS_GRADIENT,
        Feature.SINKS_GRADIENT,
    },
)


class HeadDims(NamedTuple):
    words: str
    fits: Callable[[Problem], bool]


class HeadDimRow(NamedTuple):
    dims: HeadDims
    training: bool  # A row for training covers inference too.
    archs: Collection[int]
    since: int  # 91100 is cuDNN 9.11.0.


TO_128 = HeadDims("up to 128", lambda p: _widest(p) <= 128)
TO_256 = HeadDims("up to 256", lambda p: _widest(p) <= 256)
LATENT = HeadDims("192/128", lambda p: (p.head_dim, p.v_head_dim) == (192, 128))
# The last two are stricter than cuDNN's `check_support`: they also exclude what NVIDIA's own
# TransformerEngine won't send to these kernels.
MOST_TO_256 = HeadDims(
    "up to 256 if they are equal or one is below 128",
    lambda p: _widest(p) <= 256 and (p.head_dim == p.v_head_dim or _narrowest(p) < 128),
)
PLAIN_256 = HeadDims(
    "256/256 with no softcap, bias, ALiBi, dropout, packing or non-causal window",
    lambda p: (
        p.head_dim == p.v_head_dim == 256
        and not (_modifies_scores(p) or p.dropout or p.layout == "thd")
        and (p.right == 0 or (p.left is None and p.right is None))
    ),
)

# One matching row is enough.
HEAD_DIMS = (
    HeadDimRow(TO_128, training=True, archs=[AMPERE, HOPPER], since=90000),
    HeadDimRow(TO_128, training=True, archs=[BLACKWELL, RTX_BLACKWELL], since=90700),
    HeadDimRow(TO_256, training=False, archs=[HOPPER], since=90100),
    HeadDimRow(TO_256, training=False, archs=[BLACKWELL], since=90900),
    HeadDimRow(TO_256, training=False, archs=EVERY, since=91000),
    HeadDimRow(MOST_TO_256, training=True, archs=[HOPPER], since=90500),
    HeadDimRow(LATENT, training=True, archs=[HOPPER], since=90500),
    HeadDimRow(LATENT, training=True, archs=[BLACKWELL], since=91100),
    HeadDimRow(PLAIN_256, training=True, archs=[BLACKWELL], since=92300),
)


class Rule(NamedTuple):
    """Refuses a problem that it `applies` to, on these architectures and cuDNN versions."""

    reason: str
    applies: Callable[[Problem], object]
    archs: Collection[int] = EVERY
    versions: range = ANY_VERSION
    # If set, cuDNN's `check_support` would accept such a problem, and this says why we do not.
    ours: str = ""


DECODE_QUERIES = 16

RULES = (
    Rule(
        "head dims must be multiples of 8",
        lambda p: p.head_dim % 8 or p.v_head_dim % 8,
    ),
    Rule(
        "does not support an empty dimension",
        lambda p: 0 in (p.batch, p.q_heads, p.q_len, p.kv_len, p.head_dim, p.v_head_dim),
        ours="cuDNN does not check for one, and there is nothing to compute.",
    ),
    Rule(
        "takes at most 32768 sequences or heads, and 2**24 tokens in a sequence",
        lambda p: max(p.batch, p.q_heads) > 2**15 or max(p.q_len, p.kv_len) > 2**24,
        ours="A launch grid ends at 65535, and cuDNN holds a window's bound in a float.",
    ),
    Rule(
        "the scale must be positive",
        lambda p: p.scale <= 0,
        ours="Kernels may take a row's maximum, and hide keys, before they scale.",
    ),
    Rule(
        "dropout must be a multiple of 1/16",
        lambda p: p.dropout * 16 % 1,
        ours="Some kernels round the probability to that, without a word.",
    ),
    Rule(
        "takes one bias at most",
        lambda p: len(p.biases) > 1,
        ours="A row's shift is found from one bias, not from a sum.",
    ),
    Rule(
        "does not support a bias with packed sequences",
        lambda p: p.biases and p.layout == "thd",
        ours="cuDNN does not document how a bias is indexed there.",
    ),
    Rule(
        "does not support a bias or dropout with a bottom-right causal or right bound",
        lambda p: (p.biases or p.dropout) and band(p)[0] is not None and band(p)[1],
        ours="The frontend forbids it. A score modifier would only slip past that check.",
    ),
    Rule(
        "leaves decoding with kv_lens to kernels that read the cache in place",
        lambda p: copies_keys(p) and p.q_len <= DECODE_QUERIES,
        ours="Keeping NaN in unused slots from cuDNN takes a copy, which costs more than decoding.",
    ),
    Rule(
        "would gather pages into more than 256 MiB; backend='cudnn' runs it anyway",
        lambda p: p.page_size and copies_keys(p) and p.backend != "cudnn" and _kv_bytes(p) > 2**28,
        ours="The copy gives each sequence room for the longest, which can be many times the pool.",
    ),
    Rule(
        "would copy all of a cache's room for a few queries; backend='cudnn' runs it anyway",
        lambda p: (
            copies_keys(p)
            and not p.training
            and p.backend != "cudnn"
            and DECODE_QUERIES < p.q_len < p.kv_len / 8
        ),
        ours="A step's time must follow the tokens held, which only the device knows.",
    ),
    Rule(
        "does not support training on one query",
        lambda p: p.training and p.q_len == 1,
        ours="Its gradients of k and v can be NaN where lse is far below 0.",
    ),
    Rule(
        "training with softcap or ALiBi needs sm90 or sm100",
        lambda p: p.training and (p.softcap is not None or p.has_alibi),
        archs=[AMPERE, RTX_BLACKWELL],
        ours="It takes ALiBi only without lengths, and any graph may come to need those.",
    ),
    Rule(
        "training with a bias needs sm90",
        lambda p: p.training and p.biases,
        archs=[AMPERE, BLACKWELL, RTX_BLACKWELL],
        ours="On sm100, cuDNN then fails to compile the kernel that shifts each row.",
    ),
    Rule(
        "the gradient of a bias needs a bias with both a query and a key axis",
        lambda p: "bias0" in p.gradients and 1 in p.biases[0].shape[2:],
        ours="cuDNN documents a sum over sequences and heads only.",
    ),
    Rule(
        "does not support the gradient of a float32 bias",
        lambda p: "bias0" in p.gradients and p.biases[0].dtype == torch.float32,
    ),
    Rule(
        "training on packed sequences with unequal head dims needs sm90 or sm100",
        lambda p: p.training and p.layout == "thd" and p.head_dim != p.v_head_dim,
        archs=[AMPERE, RTX_BLACKWELL],
    ),
    Rule(
        "packed sequences need cuDNN 9.18.1 on this architecture",
        lambda p: p.layout == "thd",
        archs=[AMPERE, RTX_BLACKWELL],
        versions=range(91801),
    ),
    Rule(
        "deterministic training on packed sequences needs sm90 or sm100",
        lambda p: p.training and p.deterministic and p.layout == "thd",
        archs=[AMPERE],
    ),
    Rule(
        "deterministic training needs cuDNN 9.18 on this architecture",
        lambda p: p.training and p.deterministic,
        archs=[BLACKWELL],
        versions=range(91800),
    ),
    Rule(
        "deterministic training on this architecture supports neither dropout nor ALiBi",
        lambda p: p.training and p.deterministic and (p.dropout or p.has_alibi),
        archs=[BLACKWELL],
        ours="The frontend forbids its own ALiBi there, and does not recognise ours.",
    ),
    Rule(
        "FP8 needs sm90 or sm10x",
        lambda p: p.fp8,
        archs=[AMPERE, RTX_BLACKWELL],
    ),
    Rule(
        "FP8 needs cuDNN 9.10.2",
        lambda p: p.fp8,
        versions=range(91002),
    ),
    Rule(
        "FP8 needs head dims that are multiples of 16",
        lambda p: p.fp8 and (p.head_dim % 16 or p.v_head_dim % 16),
    ),
    Rule(
        "FP8 takes head dims up to 128, or 192/128, on this architecture",
        lambda p: p.fp8 and not (TO_128.fits(p) or LATENT.fits(p)),
        archs=[BLACKWELL],
    ),
    Rule(
        "FP8 with head dims 192/128 needs cuDNN 9.19 on this architecture",
        lambda p: p.fp8 and LATENT.fits(p),
        archs=[BLACKWELL],
        versions=range(91900),
    ),
    Rule(
        "FP8 with one query needs sm10x",
        lambda p: p.fp8 and p.q_len == 1,
        archs=[HOPPER],
    ),
    Rule(
        "FP8 with a bottom-right diagonal needs sm10x, unless the lengths are equal and fixed",
        lambda p: p.fp8 and band(p)[1],
        archs=[HOPPER],
    ),
    Rule(
        "FP8 goes with no softcap, bias, ALiBi or dropout",
        lambda p: p.fp8 and (_modifies_scores(p) or p.dropout),
        ours="The frontend forbids a bias, and documents no score modifier for FP8.",
    ),
    Rule(
        "a window, softcap, a bias, ALiBi and one-query decoding need cuDNN 9.10.2",
        lambda p: p.left is not None or _modifies_scores(p) or p.q_len == 1,
        versions=range(91002),
    ),
    Rule(
        "packed sequences and a bottom-right diagonal need cuDNN 9.6",
        lambda p: p.layout == "thd" or band(p)[1],
        versions=range(90600),
    ),
)


def refusals(problem: Problem) -> list[str]:
    reasons = _refusals(problem)
    if reasons or not problem.dropout:
        return reasons
    # Checkpointing runs a call without gradients, and again with them. No other backend draws
    # cuDNN's mask, so it must take both runs, whatever the second will ask for, or neither.
    extras = {"bias0": problem.biases, "alibi": problem.has_alibi, "sinks": problem.has_sinks}
    gradients = ("q", "k", "v", *(name for name, is_there in extras.items() if is_there))
    hardest = problem._replace(gradients=gradients, deterministic=True)
    return [
        f"could not draw its dropout mask again for training: {why}" for why in _refusals(hardest)
    ]


def _refusals(problem: Problem) -> list[str]:
    reasons = SUPPORT.refusals(problem)
    if problem.device.type != "cuda":
        return reasons
    if problem.gpu is None or problem.gpu.cudnn is None:
        return ["needs an NVIDIA GPU, and a torch that was built with cuDNN"]
    if problem.gpu.arch // 10 not in EVERY:
        return [f"runs on sm8x, sm90, sm10x and sm12x, not on sm{problem.gpu.arch}"]
    if _widest(problem) <= _MAX_HEAD_DIM:
        reasons += _head_dim_refusals(problem, problem.gpu.arch, problem.gpu.cudnn)
    return reasons + [rule.reason for rule in broken_rules(problem)] + faults.refusals(problem)


def broken_rules(problem: Problem) -> list[Rule]:
    assert problem.gpu is not None
    arch, version = problem.gpu.arch // 10, problem.gpu.cudnn
    return [r for r in RULES if arch in r.archs and version in r.versions and r.applies(problem)]


def _head_dim_refusals(problem: Problem, arch: int, version: int) -> list[str]:
    rows = [r for r in HEAD_DIMS if arch // 10 in r.archs and r.training >= problem.training]
    since = min((row.since for row in rows if row.dims.fits(problem)), default=None)
    if since is not None and version >= since:
        return []
    mode = "training" if problem.training else "inference"
    what = f"{mode} with head dims {problem.head_dim}/{problem.v_head_dim} on sm{arch}"
    if since is None:
        return [f"does not support {what} (only {', or '.join(row.dims.words for row in rows)})"]
    return [f"{what} needs cuDNN {since // 10000}.{since // 100 % 100} or later"]


def _narrowest(problem: Problem) -> int:
    return min(problem.head_dim, problem.v_head_dim)


def _widest(problem: Problem) -> int:
    return max(problem.head_dim, problem.v_head_dim)


def _kv_bytes(problem: Problem) -> int:
    tokens = problem.batch * problem.kv_heads * problem.kv_len
    return tokens * (problem.head_dim + problem.v_head_dim) * problem.dtype.itemsize


def _modifies_scores(problem: Problem) -> bool:
    return problem.softcap is not None or bool(problem.biases) or problem.has_alibi
