"""The pass for modules that spell attention out, as `nn.MultiheadAttention` does for weights."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from attnfuse_ops.calls.activation import may_run_again
from attnfuse_optimize.bytecode import MATMUL_OPERATOR, names_used
from attnfuse_optimize.changes import MethodWrapper, changes_of
from attnfuse_optimize.survey import Survey
from attnfuse_optimize.torch_private import has_hooks, is_compiled

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_MULTIHEAD_PARAMETERS = "query", "key", "value", "key_padding_mask", "need_weights", "attn_mask"
_PRODUCTS = {MATMUL_OPERATOR, "matmul", "bmm", "baddbmm", "einsum"}
_SOFTMAXES = {"softmax", "Softmax"}
_SDPA = "scaled_dot_product_attention"
# People hook these to see the weights, and to take gradients with respect to them.
_PROBES = (nn.Softmax, nn.Dropout, nn.Identity)

# Recording takes about half a millisecond. Fusing this many scores saves that much.
FEWEST_SCORES = 2**18

_MOST_KINDS = 4096
# After this many calls in a row whose weights were read, so many calls run as they are written.
_LATE_USES, _PAUSE = 2, 32


class Rewritten(MethodWrapper):
    """Runs a module under the rewriter's recorder, on the calls where that pays."""

    def __init__(self, report_refusal: Callable[[str], None]) -> None:
        self._report_refusal = report_refusal
        self.last_refusal = ""
        self._fuses: dict[Hashable, bool] = {}  # for each kind of call, whether its first did
        self._fused_calls = 0
        self._late_uses = 0
        self._last_late_use = -1
        self._paused_for = 0

    def apply(self, module: nn.Module) -> None:
        super().apply(module)
        self._has_windows = isinstance(getattr(module, "window_size", None), tuple | list)
        self._probes = [x for x in module.children() if isinstance(x, _PROBES)]

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.inner(*args, **kwargs)
        kind = self._kind(args, kwargs)
        # A recomputation must do as its forward did, whatever has been learned in between.
        if (self._paused_for > 0 or not self._fuses.get(kind, True)) and not may_run_again():
            self._paused_for -= 1
            return self.inner(*args, **kwargs)
        if not self.may_fuse(args, kwargs):
            return self.inner(*args, **kwargs)

        from attnfuse_inductor.eager import Recorder

        self._fused_calls += 1
        recorder = Recorder(self.fewest_scores(args, kwargs), self._note_late_use)
        result = recorder.run(self.inner, args, kwargs)
        for refusal in recorder.refusals:
            self._report_refusal(refusal)
            self.last_refusal = refusal
        if kind and len(self._fuses) < _MOST_KINDS:
            self._fuses.setdefault(kind, recorder.fused > 0)
        return self.laid_out(result, args, kwargs)

    def may_fuse(self, args: Arguments, kwargs: Keywords) -> bool:
        from attnfuse_inductor.eager import can_record

        is_probed = any(map(has_hooks, self._probes))
        is_nested = any(isinstance(x, Tensor) and x.is_nested for x in (*args, *kwargs.values()))
        return not (is_probed or is_nested or kwargs.get("output_attentions")) and can_record()

    def fewest_scores(self, args: Arguments, kwargs: Keywords) -> int:
        """Windows of an image, as in Swin, are many small matrices, on which torch is slow."""
        return FEWEST_SCORES // 8 if self._has_windows else FEWEST_SCORES

    def laid_out(self, result: Any, args: Arguments, kwargs: Keywords) -> Any:
        return result

    def _kind(self, args: Arguments, kwargs: Keywords) -> Hashable:
        """Sizes count only roughly past the first tensor's, as a cache grows at each step."""
        kind: list[Hashable] = []
        for x in (*args, *kwargs.values()):
            if isinstance(x, Tensor) and not x.is_nested:
                kind.append(x.numel().bit_length() if kind else (x.shape, x.dtype, x.is_cpu))
            elif kind:
                kind.append(x if type(x) is bool else type(x).__name__)
        return (self.module.training, *kind) if kind else ()

    def _note_late_use(self) -> None:
        """Computing the weights afterwards costs more than not fusing."""
        if self._fused_calls != self._last_late_use:
            is_in_a_row = self._fused_calls == self._last_late_use + 1
            self._late_uses = self._late_uses + 1 if is_in_a_row else 1
            self._last_late_use = self._fused_calls
        if self._late_uses >= _LATE_USES:
            self._paused_for = _PAUSE


class WeightsOnDemand(Rewritten):
    """For `nn.MultiheadAttention`. Without `need_weights` it calls SDPA, and needs no recorder."""

    def may_fuse(self, args: Arguments, kwargs: Keywords) -> bool:
        need_weights = _named(args, kwargs).get("need_weights", True)
        return bool(need_weights) and super().may_fuse(args, kwargs)

    def fewest_scores(self, args: Arguments, kwargs: Keywords) -> int:
        """With no mask, torch's fast path makes few passes over the scores."""
        given = _named(args, kwargs)
        has_mask = bool(_masks(given))
        is_fast = self._may_take_fast_path(given) and not (has_mask or torch.is_grad_enabled())
        return FEWEST_SCORES * (8 if is_fast else 1)

    def laid_out(self, result: Any, args: Arguments, kwargs: Keywords) -> Any:
        """The recorder keeps torch off its fast path, whose output alone is contiguous."""
        out, weights = result
        is_fast = self._may_take_fast_path(_named(args, kwargs)) and not out.requires_grad
        return (out.contiguous(), weights) if is_fast else result

    def _may_take_fast_path(self, given: Keywords) -> bool:
        module: Any = self.module
        return (
            given.get("query") is given.get("key") is given.get("value")
            and module.batch_first
            and module.num_heads % 2 == 0
            and module.in_proj_bias is not None
            and not (module.training or module.add_zero_attn or module.bias_k is not None)
            and not any(mask.is_floating_point() for mask in _masks(given))
        )


def _masks(given: Keywords) -> list[Tensor]:
    return [given[x] for x in ("attn_mask", "key_padding_mask") if given.get(x) is not None]


def _named(args: Arguments, kwargs: Keywords) -> Keywords:
    return dict(zip(_MULTIHEAD_PARAMETERS, args, strict=False), **kwargs)


def rewrite_modules(survey: Survey) -> None:
    for module in survey.unsettled():
        if type(module).forward is nn.MultiheadAttention.forward:
            survey.change(
                module,
                WeightsOnDemand(survey.leave_later(module)),
                "its weights are computed only if they are read",
            )
        elif spells_attention_out(module):
            survey.change(
                module,
                Rewritten(survey.leave_later(module)),
                "its hand-written attention is fused as it runs",
            )


def last_refusal(module: nn.Module) -> str | None:
    """Why the rewriter last left attention in the module, or "". None if it is not rewritten."""
    for change in changes_of(module):
        if isinstance(change, Rewritten):
            return change.last_refusal
    return None


def spells_attention_out(module: nn.Module) -> bool:
    """Whether its code names a softmax and a matrix product, and it is no stack of layers.

    The recorder slows each call under it, and keeps torch's modules off their fast path.
    """
    if is_compiled(module) or not _names_attention(module):
        return False
    if any(isinstance(child, nn.MultiheadAttention) for child in module.children()):
        return False
    deeper = (x for child in module.children() for x in child.modules() if x is not child)
    return not any(_names_attention(x) or _SDPA in names_used(x) for x in deeper)


def _names_attention(module: nn.Module) -> bool:
    names = names_used(module)
    return bool(names & _SOFTMAXES and names & _PRODUCTS) or "multi_head_attention_forward" in names
