"""Attention of one rank's queries, block by block. Sums are kept in float32 at least."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse_core import (
    Gradients,
    Options,
    Outputs,
    Problem,
    Tensors,
    Trait,
    as_bhsd,
    from_bhsd,
    lse_dtype,
)
from attnfuse_distributed.blocks import ScoreBlock
from attnfuse_ops.library import route
from attnfuse_ops.runtime import running
from attnfuse_ops.runtime.plans import prepare
from attnfuse_ops.runtime.selection import Choice

# The rounding of a larger lse would show in float32 gradients.
_COARSE_LSE = 32


class BlockCall(NamedTuple):
    """One block, as the ops take it."""

    tensors: Tensors
    options: Options
    # A kernel can't apply ALiBi to a block that the diagonal misses. There each distance is a sum:
    # from the key to the block's edge nearest the diagonal, and from that edge to the row. The
    # first part goes in as a bias. The second is the same for a whole row, so it only lowers lse.
    key_distances: Tensor | None = None
    row_distances: Tensor | None = None
    row_penalties: Tensor | float = 0.0

    @classmethod
    def of(
        cls, whole: Problem, tensors: Tensors, block: ScoreBlock, number: int = 0
    ) -> "BlockCall":
        """`tensors` has this rank's queries, and the keys that it holds just now."""
        q = _tokens(tensors.q, block.rows, whole)
        k, v = (_tokens(x, block.keys, whole) for x in (tensors.k, tensors.v))
        seed = None if tensors.seed is None else tensors.seed ^ number
        given = Tensors(q, k, v, [], alibi=tensors.alibi, seed=seed)
        trains_alibi = "alibi" in whole.gradients
        options = Options(
            layout=whole.layout,
            scale=whole.scale,
            window_left=block.left,
            window_right=block.right,
            align=block.align,
            softcap=whole.softcap,
            dropout=whole.dropout,
            return_lse=_asks_for_lse(whole),
            backend=whole.backend,
            gradients=("q,k,v,alibi" if trains_alibi else "q,k,v") if whole.training else "",
            deterministic=whole.deterministic,
            backward=whole.backward,
        )
        if block.far_diagonal is None or tensors.alibi is None:
            return cls(given, options)

        rows, keys = (torch.arange(n, device=q.device) for n in block.shape)
        corner = len(keys) - 1 if block.far_diagonal > 0 else 0
        key_distances = (keys - corner).abs()
        row_distances = (rows + block.far_diagonal - corner).abs()
        slopes = tensors.alibi.to(lse_dtype(whole.dtype))[..., None]
        given = given._replace(alibi=None, biases=[(-slopes * key_distances).unsqueeze(-2)])
        gradients = options.gradients.replace("alibi", "bias0")
        options = options._replace(return_lse=True, gradients=gradients)
        return cls(given, options, key_distances, row_distances, slopes * row_distances)

    def choice(self) -> Choice:
        """Raises if a forced backend refuses."""
        return prepare(self.tensors, self.options).choice

    def forward(self) -> Outputs:
        return Outputs(*route.attend(self.tensors, self.options))


class OutputMerger:
    """Merges the blocks' results by their lse."""

    def __init__(self, whole: Problem, tensors: Tensors) -> None:
        self.whole, self.tensors, self.count = whole, tensors, 0
        q, dtype = tensors.q, lse_dtype(whole.dtype)
        self.out = q.new_zeros(*q.shape[:-1], whole.v_head_dim, dtype=dtype)
        self.lse = q.new_full(as_bhsd(q, whole.layout).shape[:3], -torch.inf, dtype=dtype)
        if tensors.sinks is not None:  # A first block of one key, whose value is zero.
            self.lse.copy_(tensors.sinks[:, None])

    def add(self, blocks: Iterable[ScoreBlock], k: Tensor, v: Tensor) -> None:
        for block in blocks:
            self.count += 1
            call = BlockCall.of(self.whole, self.tensors._replace(k=k, v=v), block, self.count)
            self._merge(block.rows, call)

    def _merge(self, rows: slice, call: BlockCall) -> None:
        new = call.forward()
        new.lse.sub_(call.row_penalties)
        out, lse = _tokens(self.out, rows, self.whole), self.lse[..., rows]
        lead = _per_token(new.lse - lse, self.whole)
        out.mul_(torch.sigmoid(-lead)).addcmul_(new.out, torch.sigmoid(lead))
        lse.copy_(torch.logaddexp(lse, new.lse))

    def result(self) -> Outputs:
        return Outputs(self.out.to(self.whole.dtype), self.lse)


class GradientSummer:
    """Sums the blocks' gradients. It numbers them as forward does, to repeat their dropout."""

    def __init__(
        self,
        whole: Problem,
        tensors: Tensors,
        outputs: Outputs,
        grad_out: Tensor,
        grad_lse: Tensor | None,
    ) -> None:
        self.whole, self.tensors, self.count = whole, tensors, 0
        self.outputs, self.grad_out, self.grad_lse = outputs, grad_out, grad_lse
        self.sums = {"q": self.zeros_like(tensors.q)}
        if tensors.alibi is not None:
            self.sums["alibi"] = self.zeros_like(tensors.alibi)
        if tensors.sinks is not None and "sinks" in whole.gradients:
            lse = outputs.lse
            weights = (tensors.sinks[:, None] - lse).exp().where(lse != -torch.inf, 0)
            lost = self._dot(grad_out, outputs.out) - (0 if grad_lse is None else grad_lse)
            self.sums["sinks"] = -(weights * lost).sum(dim=(0, 2))

    def zeros_like(self, x: Tensor) -> Tensor:
        return x.new_zeros(x.shape, dtype=lse_dtype(self.whole.dtype))

    def add(self, blocks: Iterable[ScoreBlock], k: Tensor, v: Tensor) -> list[Tensor]:
        """Returns what these blocks add to the gradients of k and v."""
        sums = [self.zeros_like(k), self.zeros_like(v)]
        for block in blocks:
            self.count += 1
            call = BlockCall.of(self.whole, self.tensors._replace(k=k, v=v), block, self.count)
            self._add(block, call, *sums)
        return sums

    def result(self, grad_k: Tensor, grad_v: Tensor) -> Gradients:
        sums, inputs = self.sums | {"k": grad_k, "v": grad_v}, self.tensors.differentiable()
        return {name: sums[name].to(inputs[name].dtype) for name in self.whole.gradients}

    def _add(self, block: ScoreBlock, call: BlockCall, grad_k: Tensor, grad_v: Tensor) -> None:
        grad_out, grad_lse, out, lse = self._rows(block.rows)
        choice = call.choice()
        if not (partial := _accepts_global_lse(choice, call, lse)):
            # Run the block again, and differentiate the merge to get its own incoming gradients.
            options = call.options._replace(return_lse=True, backend=choice.name)
            call = call._replace(options=options)
            own = call.forward()
            weights = (own.lse - call.row_penalties - lse).exp()
            grad_out = (grad_out * _per_token(weights, self.whole)).to(out.dtype)
            # Subtracting first keeps the bits that two large, nearly equal sums would lose.
            of_out = self._dot(grad_out, own.out.to(lse.dtype) - out)
            grad_lse = of_out if grad_lse is None else of_out + weights * grad_lse
            out, lse = own
        plan, results = prepare(call.tensors, call.options), (grad_out, grad_lse, out, lse)
        problem = plan.problem._replace(partial=partial)
        q, k, v, *slopes = running.backward_on(plan.choice, problem, results, call.tensors)
        _tokens(self.sums["q"], block.rows, self.whole).add_(q)
        _tokens(grad_k, block.keys, self.whole).add_(k)
        _tokens(grad_v, block.keys, self.whole).add_(v)
        for grad in slopes:
            total = self.sums["alibi"]
            if call.key_distances is not None and call.row_distances is not None:
                of_rows = (grad_lse * call.row_distances).sum(-1).sum_to_size(total.shape)
                grad = -(grad * call.key_distances).sum(dim=(-2, -1)) - of_rows
            total += grad

    def _rows(self, rows: slice) -> tuple[Tensor, Any, Tensor, Tensor]:
        """grad_out, grad_lse, out and lse."""
        return (
            _tokens(self.grad_out, rows, self.whole),
            None if self.grad_lse is None else self.grad_lse[..., rows],
            _tokens(self.outputs.out, rows, self.whole),
            self.outputs.lse[..., rows],
        )

    def _dot(self, a: Tensor, b: Tensor) -> Tensor:
        return as_bhsd(a.to(lse_dtype(a.dtype)) * b, self.whole.layout).sum(dim=-1)


def _asks_for_lse(whole: Problem) -> bool:
    """Whether blocks set `return_lse`. Merging always needs their lse.

    A training call returns it anyway, and asking would rule out kernels that have no gradient for
    it.
    """
    if whole.return_lse or not whole.training:
        return True
    # Checkpointing repeats a call with gradients, and needs the same backend's dropout mask.
    repeatable = bool(whole.dropout) and whole.backend is None
    return repeatable or whole.device.type not in ("cpu", "cuda")  # There, torch's kernel has none.


def _accepts_global_lse(choice: Choice, call: BlockCall, lse: Tensor) -> bool:
    """Whether a block's backward can take the merged lse and out, which cover all keys.

    Some backends normalise again over the keys that they see, for accuracy.
    """
    # The terms of a slope's gradient nearly cancel, so it needs that accuracy.
    if call.tensors.biases or "alibi" in call.options.gradients:
        return False
    if Trait.TRUSTS_LSE in (traits := choice.backend.traits):
        return True
    return Trait.ACCEPTS_GLOBAL_LSE in traits and not (lse.abs() > _COARSE_LSE).any()


def _tokens(x: Tensor, span: slice, whole: Problem) -> Tensor:
    return x[(slice(None),) * whole.layout.index("s") + (span,)]


def _per_token(x: Tensor, whole: Problem) -> Tensor:
    """From the shape of lse to one that broadcasts over out."""
    return from_bhsd(x[..., None], whole.layout)
