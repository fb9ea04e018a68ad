"""The pass for `unpad=True`: the model runs on the tokens that its mask calls real."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from attnfuse_ops.calls.activation import may_run_again
from attnfuse_optimize.changes import MethodWrapper
from attnfuse_optimize.survey import Survey
from attnfuse_optimize.torch_private import has_global_hooks, hooks_of, is_compiled

# The names of a [batch, tokens] mask, and what it holds for a real token. A wrong guess is safe:
# each call checks that attention hides the other tokens.
_MASKS = {
    "attention_mask": True,
    "mask": True,
    "src_key_padding_mask": False,
    "key_padding_mask": False,
    "padding_mask": False,
}
# transformers leaves these on a model. One collects `hidden_states`, which the trace returns too.
# The other serves reentrant checkpoints, which an unpadded model does not use.
_HARMLESS_HOOKS = {"output_capturing_hook", "make_inputs_require_grads"}


class Unpadded(MethodWrapper):
    """Only the outermost module is wrapped, so that all that reads its tokens is in the trace."""

    def __init__(self, report_refusal: Callable[[str], None]) -> None:
        self._report_refusal = report_refusal
        self._programs: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_programs": None}

    def apply(self, module: nn.Module) -> None:
        super().apply(module)
        self._names = [*inspect.signature(self.__wrapped__).parameters]

    def undo(self, module: nn.Module) -> None:
        super().undo(module)
        self._programs = None

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.inner(*args, **kwargs)
        from attnfuse_inductor.eager import can_record

        if not (found := self._mask_among(args, kwargs)):
            obstacle: str | None = "it has no [batch, tokens] mask of booleans or integers"
        elif not can_record() or may_run_again():
            obstacle = "it runs under a checkpoint, a tracer or torch.func"
        elif (real := found[0].bool() == found[1]).all():
            return self.inner(*args, **kwargs)
        elif not (obstacle := self._obstacle(real.device)):
            from attnfuse_inductor.sites import Refusal
            from attnfuse_inductor.unpadding import Programs

            self._programs = self._programs or Programs(self.module, self.inner)
            try:
                return self._programs(args, kwargs, found[0], real)
            except Refusal as refusal:
                obstacle = str(refusal)
        self._report_refusal(f"a call was not unpadded, as {obstacle}")
        return self.inner(*args, **kwargs)

    def _mask_among(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Tensor, bool] | None:
        named = dict(zip(self._names, args, strict=False)) | kwargs
        for group in (named, *(x for x in named.values() if isinstance(x, Mapping))):
            for name, for_real in _MASKS.items():
                x = group.get(name)
                if type(x) is Tensor and x.dim() == 2 and not (x.is_floating_point() or x.is_meta):
                    return x, for_real
        return None

    def _obstacle(self, device: torch.device) -> str | None:
        if torch.is_autocast_enabled(device.type):
            return "autocast is on"
        if has_global_hooks():
            return "there is a hook on all modules"
        for path, module in self.module.named_modules():
            if path and not all(map(_is_harmless, hooks_of(module))):
                return f"{path} has a hook, which expects the padded batch"
        return None


def _is_harmless(hook: Callable[..., Any]) -> bool:
    is_known = getattr(hook, "__name__", None) in _HARMLESS_HOOKS
    return is_known and hook.__module__.startswith("transformers.")


def run_on_real_tokens(survey: Survey) -> None:
    model = survey.model
    if is_compiled(model) or isinstance(model, torch.jit.ScriptModule):
        survey.leave(model, "it is not unpadded, as it is compiled")
    else:
        what = "a padded batch runs on its real tokens, if a trace shows that padding is unseen"
        survey.change(model, Unpadded(survey.leave_later(model)), what)
