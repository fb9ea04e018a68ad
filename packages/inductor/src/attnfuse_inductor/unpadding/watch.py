"""Notices what a model does, while it is traced, that its graph would leave out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from attnfuse_inductor.calls import traced_size
from attnfuse_inductor.decoding.model_state import Attributes
from attnfuse_inductor.sites import Refusal
from attnfuse_inductor.tokens.tracing import Template
from attnfuse_inductor.torch_private import tree_flatten
from attnfuse_ops.calls.activation import may_run_again

_EDIT_GRADIENTS = {"detach", "detach_", "data", "register_hook", "retain_grad"}


class Notes:
    """A trace puts back all that a module holds, but does not look into this."""

    # The argument that the model fills in and returns, as sentence-transformers' do.
    returned: int | None = None
    checkpoints = False


class Watched(Module):
    """Calls `forward`, which runs `model`. `mask` is the mask's index among the tensors."""

    def __init__(
        self, model: Module, forward: Callable[..., Any], mask: int, tensors: Sequence[Tensor]
    ) -> None:
        super().__init__()
        self.model, self.run, self.mask = model, forward, mask
        self.by_inputs = any(x.requires_grad for x in tensors)
        self.notes = Notes()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call, tensors = Template.of((args, kwargs))
        _tie_to(tensors[self.mask], tensors)
        for module in self.model.modules():  # transformers' switch. The trace puts it back.
            if getattr(module, "gradient_checkpointing", False) is True:
                self.notes.checkpoints |= module.training and torch.is_grad_enabled()
                vars(module)["gradient_checkpointing"] = False
        before = Attributes(self.model)
        if torch.is_grad_enabled():
            with _Gradients(self.by_inputs, self.notes) as gradients:
                result = self.run(*args, **kwargs)
                gradients.check(Template.of(result)[1])
        else:
            result = self.run(*args, **kwargs)
        if not before.are_current():
            raise Refusal("each call changes one of its attributes")
        returned = (n for n, x in enumerate(args) if x is result and isinstance(x, dict))
        self.notes.returned = next(returned, None)
        if self.notes.returned is None:
            after, now = Template.of((args, kwargs))
            if after != call or any(x is not y for x, y in zip(tensors, now, strict=True)):
                raise Refusal("it changes its arguments")
        return result


def _tie_to(mask: Tensor, tensors: Sequence[Tensor]) -> None:
    """Ids, labels and embeddings get the mask's symbols. Each comparison adds a guard."""
    shape = [*map(traced_size, mask.shape)]
    for x in tensors:
        is_per_token = x.dim() > 2 or not x.is_floating_point()  # unlike [rows, classes]
        if is_per_token and [*map(traced_size, x.shape[:2])] == shape:
            bool(x.shape[0] == mask.shape[0] and x.shape[1] == mask.shape[1])


class _Gradients(TorchFunctionMode):
    """Refuses all that makes a gradient differ from that of the graph's ops."""

    def __init__(self, by_inputs: bool, notes: Notes) -> None:
        super().__init__()
        self.by_inputs, self.notes = by_inputs, notes
        self.from_ops: set[Any] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        inputs = [x for x in tree_flatten((args, kwargs))[0] if isinstance(x, Tensor)]
        self.check(inputs)
        self.notes.checkpoints |= may_run_again()
        result = func(*args, **kwargs or {})
        outputs = [x for x in tree_flatten(result)[0] if isinstance(x, Tensor)]
        self.from_ops |= {x.grad_fn for x in outputs}
        # A property's function is its descriptor's `__get__`.
        name = getattr(getattr(func, "__self__", None), "__name__", None)
        names = {name, getattr(func, "__name__", None)}
        is_edit = names & _EDIT_GRADIENTS or (outputs and not torch.is_grad_enabled())
        if is_edit and any(map(self._has_gradient, inputs)):
            raise Refusal("it stops or watches a gradient, as detach and no_grad do")
        return result

    def check(self, tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            if isinstance(x.grad_fn, BackwardCFunction) and x.grad_fn not in self.from_ops:
                raise Refusal("it has an autograd.Function, whose backward a trace leaves out")

    def _has_gradient(self, x: Tensor) -> bool:
        """A trace's inputs need none, so any tensor may stand for one that does."""
        return x.requires_grad or (self.by_inputs and x.is_floating_point())
