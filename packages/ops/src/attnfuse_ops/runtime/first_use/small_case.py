"""The small case that stands for a kind of call, and tensors for it."""

import itertools
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Problem, ScoreTerm, Tensors, from_bhsd
from attnfuse_core.bookkeeping import LARGEST_STORED
from attnfuse_core.fp8 import FP8
from attnfuse_core.runs import Runs, added, packed
from attnfuse_core.sparse import BLOCK, GROUP, OPEN_END

# Backends have other kernels for one query, a few and many. Each pair is the most queries of such
# a class, and how many its case has.
_FEW_QUERIES = ((1, 1), (16, 8), (32, 24))
# Both fill some tiles of 128 tokens, so that a kernel's main loop runs, and end in a partial one.
_MANY_QUERIES, _MANY_KEYS = 264, 520
_LARGEST_GROUP = 16
_LARGEST_PAGE = 512
# Scores of this size make a few keys stand out, so that losing a tile shows in the output.
_SCORE_SIZE = 2.0

OTHERS_DRAWN = {"k_center", "k_scale", "kv_starts", "sparse_queries"}
"""Those of `Problem.others` that `Inputs` can draw."""


def small_case(problem: Problem) -> Problem:
    """It keeps the features, dtypes, layout and head dims. Lengths are only ever compared."""
    q_len, kv_len = _lengths(problem)
    batch = 2 if problem.uneven else min(problem.batch, 2)
    kv_heads = min(problem.kv_heads, 2)
    q_heads = kv_heads * min(problem.group, _LARGEST_GROUP)

    def shrunk(term: ScoreTerm) -> ScoreTerm:
        sizes = zip(term.shape, (batch, q_heads, q_len, kv_len), strict=True)
        return term._replace(shape=tuple(1 if n == 1 else small for n, small in sizes))

    sign = (problem.scale > 0) - (problem.scale < 0)
    return problem._replace(
        batch=batch,
        q_heads=q_heads,
        kv_heads=kv_heads,
        q_len=q_len,
        kv_len=kv_len,
        scale=sign * problem.head_dim**-0.5,
        left=None if problem.left is None else kv_len // 3,
        right=problem.right and kv_len // 4,
        softcap=problem.softcap and _SCORE_SIZE,  # A usual cap would hardly touch these scores.
        biases=tuple(map(shrunk, problem.biases)),
        mask=problem.mask and shrunk(problem.mask),
        page_size=problem.page_size and _page_size(problem.page_size),
        gradients=problem.gradients and tuple(dict.fromkeys(("q", "k", "v", *problem.gradients))),
        backward=problem.backward if problem.training else None,
    )


def _lengths(problem: Problem) -> tuple[int, int]:
    q_len = next((n for most, n in _FEW_QUERIES if problem.q_len <= most), _MANY_QUERIES)
    if q_len == 1 or problem.q_len < problem.kv_len:
        return q_len, _MANY_KEYS
    return q_len, q_len if problem.q_len == problem.kv_len else q_len * 2 // 3


def _page_size(size: int) -> int:
    """Kernels treat a power of two apart."""
    return min(size, _LARGEST_PAGE if size.bit_count() == 1 else _LARGEST_PAGE + 8)


def in_words(case: Problem) -> str:
    dims = "/".join(map(str, dict.fromkeys((case.head_dim, case.v_head_dim))))
    sizes = f"{case.q_len} by {case.kv_len} tokens, head dim {dims}"
    features = [feature.value for feature in case.features]
    return ", ".join([str(case.dtype).removeprefix("torch."), case.layout, sizes, *features])


class Inputs:
    """Draws a case's tensors on the CPU, the same each time, from a generator of its own."""

    def __init__(self, case: Problem) -> None:
        self.case, self.generator = case, torch.Generator().manual_seed(0)
        self.q_lens = self._lens(case.q_len, case.has_q_lens)
        self.kv_lens = self._lens(case.kv_len, case.has_kv_lens)
        self.table = None
        if case.page_size is not None:
            pages = case.batch * -(-case.kv_len // case.page_size)
            self.table = torch.randperm(pages, generator=self.generator).view(case.batch, -1).int()

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def tensors(self) -> Tensors:
        case, is_packed = self.case, self.case.layout == "thd"
        q = _SCORE_SIZE * self.noise(case.batch, case.q_heads, case.q_len, case.head_dim)
        k = self.noise(case.batch, case.kv_heads, case.kv_len, case.head_dim)
        v = self.noise(case.batch, case.kv_heads, case.kv_len, case.v_head_dim)
        if case.dropout:
            v = _one_key_a_column(case).expand_as(v)
        dtype = FP8 if case.fp8 else case.dtype
        q = self._in_layout(q, self.q_lens).contiguous().to(dtype)
        (k, k_scale), (v, v_scale) = (self._stored(x, case.kv_dtype or dtype) for x in (k, v))
        k_center = None
        if k_scale is not None and case.has("k_center"):  # About half of the keys are relative.
            k_center = self.noise(case.batch, case.kv_heads, case.head_dim) / 2
            k_scale = k_scale.copysign(self.noise(*k_scale.shape))
        return Tensors(
            q,
            k,
            v,
            biases=[self.noise(*shape).to(dtype) for shape, dtype in case.biases],
            alibi=self.noise(case.q_heads).abs() / 32 if case.has_alibi else None,
            # As large as a row's lse, or they would take no weight from it.
            sinks=self.noise(case.q_heads) + 3 * _SCORE_SIZE if case.has_sinks else None,
            mask=None if case.mask is None else self.noise(*case.mask.shape) > -1,
            q_lens=_integers(self.q_lens) if case.has_q_lens else None,
            kv_lens=_integers(self.kv_lens) if case.has_kv_lens else None,
            cu_seqlens_q=_offsets(self.q_lens) if is_packed else None,
            cu_seqlens_kv=_offsets(self.kv_lens) if is_packed and self.table is None else None,
            page_table=self.table,
            seed=torch.tensor(2**40 + 1) if case.dropout else None,
            descale=torch.tensor([0.75, 1.25, 1.5], dtype=torch.float32) if case.fp8 else None,
            k_scale=k_scale,
            v_scale=v_scale,
            k_center=k_center,
            kv_starts=_integers(self.kv_lens) // 3 if case.has("kv_starts") else None,
            **self._sparse_mask() if case.has("sparse_queries") else {},
        )

    def _stored(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """Keys or values, and their scales if the case has any."""
        x = self._as_keys(x).contiguous()
        if not self.case.has("k_scale"):
            return x.to(dtype), None
        scales = (x.abs().amax(dim=-1, keepdim=True) + 1) / LARGEST_STORED[dtype]
        return (x / scales).to(dtype), scales

    def _sparse_mask(self) -> dict[str, Any]:
        """Whole, partial and hidden blocks take turns."""
        q_len, kv_len = self.case.q_len, self.case.kv_len
        i, j = (torch.arange(n) // BLOCK for n in (q_len, kv_len))
        kind = (i[:, None] + j) % 3
        i, j = ((kind == 0) | (kind == 1) & (self.noise(*kind.shape) > 0)).nonzero().T
        # A run for each visible score. The last query fills its group, and the last key its axis.
        bit, end = 1 << i % GROUP, (j + 1).where(j + 1 < kv_len, OPEN_END)
        runs = added(Runs(i // GROUP, j, end, bit.where(i + 1 < q_len, 2**GROUP - bit)))
        names = "sparse_queries", "sparse_keys", "sparse_runs"
        return dict(zip(names, packed(runs, 1, 1, q_len, kv_len), strict=True))

    def _lens(self, longest: int, has_lens: bool) -> list[int]:
        if has_lens or self.case.layout == "thd":
            return [longest - longest * 3 // 8] * (self.case.batch - 1) + [longest]
        return [longest] * self.case.batch

    def _in_layout(self, x: Tensor, lens: list[int]) -> Tensor:
        if self.case.layout == "thd":
            x = torch.cat([row[:, :n] for row, n in zip(x, lens, strict=True)], dim=1)[None]
        return from_bhsd(x, self.case.layout)

    def _as_keys(self, x: Tensor) -> Tensor:
        if self.table is None or (size := self.case.page_size) is None:
            return self._in_layout(x, self.kv_lens)
        x = torch.nn.functional.pad(x, (0, 0, 0, -x.shape[2] % size))
        pages = x.unflatten(2, (-1, size)).transpose(1, 2).flatten(0, 1)
        return pages[self.table.flatten().argsort()]


def _one_key_a_column(case: Problem) -> Tensor:
    """Values with which each element of the output is one weight, and shows if that was dropped."""
    keys = torch.arange(case.v_head_dim) * max(case.kv_len // case.v_head_dim, 1)
    return (torch.arange(case.kv_len)[:, None] == keys).float()


def _integers(numbers: list[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int32)


def _offsets(lens: list[int]) -> Tensor:
    return _integers([0, *itertools.accumulate(lens)])
