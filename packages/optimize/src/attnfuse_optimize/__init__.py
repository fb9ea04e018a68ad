"""Chooses a way into attnfuse for each part of a model. It adds no path of its own."""

from collections.abc import Callable

from torch import nn

from attnfuse_optimize import handwritten, huggingface, sdpa
from attnfuse_optimize.changes import undo_changes
from attnfuse_optimize.report import OptimizationReport
from attnfuse_optimize.survey import Survey
from attnfuse_optimize.unpad import run_on_real_tokens

__all__ = ["OptimizationReport", "optimize", "restore"]

# In order. Each looks at the modules that no earlier one has settled.
PASSES: tuple[Callable[[Survey], None], ...] = (
    huggingface.use_our_attention_and_cache,
    handwritten.rewrite_modules,
    sdpa.activate_in_callers,
)


def optimize(model: nn.Module, *, unpad: bool = False) -> OptimizationReport:
    """Changes a model in place, so that its attention runs on attnfuse.

    A second call starts again from the original model. If it raises, the model is restored.

    Args:
        model: Any module.
        unpad: Whether to compute only the real tokens of a padded batch. Padded positions of the
            output then become zeros.

    Returns:
        What was changed, and what was left and why.
    """
    restore(model)
    survey = Survey(model)
    try:
        for run in PASSES:
            run(survey)
        if unpad:  # Last, so that its wrapper is the outermost.
            run_on_real_tokens(survey)
    except BaseException:
        restore(model)
        raise
    return survey.report


def restore(model: nn.Module) -> None:
    """Undoes `optimize`, on a copy of an optimized model too. It leaves any other model alone."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        undo_changes(module)
