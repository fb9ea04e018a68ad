"""What a call does in place of an op if its `score_mod` stays a function, which no op can take.

Dynamo traces the whole route for it, the backend included, and autograd records what that does.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import Options, Problem, Tensors, check_call, lse_dtype
from attnfuse_core.call import INTEGERS, TENSORS
from attnfuse_core.contents import is_traced
from attnfuse_ops.library import batching
from attnfuse_ops.library.autograd import training_settings
from attnfuse_ops.library.schemas import call_arguments
from attnfuse_ops.namespace import LIBRARY, define
from attnfuse_ops.runtime import selection
from attnfuse_ops.runtime.arguments import op_settings, typed
from attnfuse_ops.runtime.plans import prepare

_INDICES = tuple(name for name, row in TENSORS.items() if row.dtypes == INTEGERS)

# Checks a call, and returns copies of its lengths, offsets and pages. Code that indexes with the
# copies can't be scheduled ahead of the check.
_checked_indices = define("checked_indices", call_arguments(), "Tensor[]")


def prepared(tensors: Tensors, options: Options, contents: bool = True) -> tuple[Problem, Tensors]:
    """The problem, with its gradients, and the tensors to run it on. `contents` is `prepare`'s."""
    options = typed(tensors, options)
    if tensors.descale is not None:  # Refuses its gradients.
        check_call(tensors, options._replace(**training_settings(tensors)))
    if contents:
        problem, tensors = checked(tensors, options)
    else:
        problem = traced_problem(tensors, options)
    return with_gradients(problem, tensors), tensors


def choice_for(problem: Problem) -> selection.Choice:
    selection.announce(choice := selection.select(problem))
    return choice


def checked(tensors: Tensors, options: Options) -> tuple[Problem, Tensors]:
    """`prepare`, in a form that Dynamo can trace: the problem, and the tensors to run it on."""
    if not is_traced():
        return prepare(tensors, options).problem, tensors
    for_an_op = options._replace(score_mod=None, untraced=None)
    copies = _checked_indices(*tensors, **op_settings(tensors, for_an_op))
    tensors = tensors._replace(**dict(zip(_indices(tensors), copies, strict=True)))
    return traced_problem(tensors, options), tensors


def traced_problem(tensors: Tensors, options: Options) -> Problem:
    check_call(tensors, options)
    if Problem.reads_values(tensors, options):
        raise ValueError(
            "attention_weights or score_mod with layout 'thd' needs max_seqlen_q and max_seqlen_kv "
            "when it is compiled or traced"
        )
    return Problem.of(tensors, options, lambda device: None)


def with_gradients(problem: Problem, tensors: Tensors) -> Problem:
    """Adds those that autograd will want, where "score_mod" stands for the tensors it captures."""
    names = training_settings(tensors).get("gradients", "")
    wanted = [name for name in names.split(",") if name]
    if any(x.requires_grad for x in _probe(problem)) and torch.is_grad_enabled():
        wanted.append("score_mod")
    return problem._replace(gradients=tuple(wanted))


def _probe(problem: Problem) -> list[Tensor]:
    """The first score, if there is one. It shows whether a captured tensor wants a gradient."""
    score_mod, sizes = (
        problem.score_mod,
        (problem.batch, problem.q_heads, problem.q_len, problem.kv_len),
    )
    if score_mod is None or any(n == 0 for n in sizes):
        return []

    def first_score(score: Tensor, *indices: Tensor) -> Tensor:
        result = score_mod(score, *indices)
        if not isinstance(result, Tensor):
            raise TypeError(f"score_mod must return a tensor, got {type(result).__name__}")
        if result.dim() != 0:
            raise ValueError(f"score_mod must return one score, got shape {tuple(result.shape)}")
        return result

    score = torch.zeros(1, dtype=lse_dtype(problem.dtype), device=problem.device)
    return [torch.vmap(first_score)(score, *[score.long() for _ in range(4)])]


def _indices(tensors: Tensors) -> dict[str, Tensor]:
    return {name: x for name in _INDICES if (x := getattr(tensors, name)) is not None}


def _check(*inputs: Any, **settings: Any) -> list[Tensor]:
    prepare(Tensors(*inputs), Options(**settings))
    return index_copies(*inputs, **settings)


def index_copies(*inputs: Any, **settings: Any) -> list[Tensor]:
    tensors = Tensors(*inputs)
    check_call(tensors, Options(**settings))
    return [x.new_empty(x.shape).copy_(x) for x in _indices(tensors).values()]


LIBRARY.impl("checked_indices", _check, "CompositeExplicitAutograd")
LIBRARY.impl("checked_indices", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(_checked_indices, index_copies, lib=LIBRARY)
torch.library.register_vmap(
    _checked_indices, functools.partial(batching.loop, _checked_indices), lib=LIBRARY
)
