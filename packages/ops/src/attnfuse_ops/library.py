"""The ops' schemas, kernels and fakes. Exported programs name these schemas: only ever extend them.

Selection happens in here, on real shapes, so it costs a compiled caller no guards.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfuse_core import (
    Options,
    Outputs,
    Problem,
    Tensors,
    check_call,
    check_outputs,
    empty_outputs,
)
from attnfuse_ops import selection
from attnfuse_ops.checked import describe

# The fields of `Tensors` and then those of `Options`, with the same defaults: the dispatcher
# leaves out arguments that have their default value.
_CALL = """
    Tensor q, Tensor k, Tensor v, Tensor[] biases, Tensor? alibi=None, Tensor? sinks=None,
    Tensor? mask=None, Tensor? q_lens=None, Tensor? kv_lens=None, Tensor? cu_seqlens_q=None,
    Tensor? cu_seqlens_kv=None, Tensor? page_table=None, Tensor? seed=None,
    *, str layout="bhsd", float? scale=None, bool causal=False, SymInt? window_left=None,
    SymInt? window_right=None, str align="bottom_right", float? softcap=None, float dropout=0.0,
    SymInt? max_seqlen_q=None, SymInt? max_seqlen_kv=None, int? reset_after=None,
    bool return_lse=False,
    str? backend=None, str gradients="", bool deterministic=False, str? backward=None
"""

LIBRARY = torch.library.Library("attnfuse", "DEF")


def define(name: str, arguments: str, results: str) -> Any:
    """A new op. In its `arguments`, "{call}" stands for those of `attention_forward`."""
    schema = f"{name}({arguments.format(call=_CALL.strip())}) -> {results}"
    LIBRARY.define(" ".join(schema.split()), tags=[torch.Tag.pt2_compliant_tag])
    return getattr(torch.ops.attnfuse, name).default


attention_forward = define("attention_forward", "{call}", "(Tensor, Tensor)")
attention_backward = define(
    "attention_backward",
    "Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, {call}",
    "Tensor[]",
)


def _invoke(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)  # Dynamo can't trace `operator.call`.


def draw_seed(device: torch.device, call: Callable[..., Any] = _invoke) -> Any:
    """A dropout seed from torch's generator. A graph builder passes its own way to `call` an op."""
    # Inductor swaps other overloads of randint for a generator of its own. It keeps this one,
    # so compiled and eager code drop the same elements.
    return call(torch.ops.aten.randint.generator, 2**63 - 1, [], generator=None, device=device)


def explain_call(tensors: Tensors, options: Options) -> selection.Explanation:
    """What `attention_forward` would do with these arguments, in the current grad mode."""
    problem = describe(tensors, options._asdict() | training_settings(tensors))
    return selection.explain_problem(problem)


def training_settings(tensors: Tensors) -> dict[str, Any]:
    """The options that autograd fills in. Empty if no gradient will be asked for."""
    wanted = [name for name, x in tensors.differentiable().items() if x.requires_grad]
    if not wanted or not torch.is_grad_enabled():
        return {}
    deterministic = torch.are_deterministic_algorithms_enabled()
    return {"gradients": ",".join(wanted), "deterministic": deterministic}


def kernels_in_profile(profile: torch.profiler.profile) -> Counter[tuple[str, str]]:
    """How often each (backend, kernel) ran while the profiler was recording."""
    found = (re.fullmatch(r"attnfuse\[(\w+):(.+)\]", event.name) for event in profile.events())
    return Counter((match[1], match[2]) for match in found if match)


def run(problem: Problem, function: str, *args: Any) -> Any:
    """Calls a function of the problem's backend, in a range that names it if the profiler is on."""
    name, backend = selection.select(problem)
    if not torch.autograd._profiler_enabled():
        return getattr(backend, function)(problem, *args)
    with torch.profiler.record_function(f"attnfuse[{name}:{backend.kernel_name(problem)}]"):
        return getattr(backend, function)(problem, *args)


def forward_problem(problem: Problem, tensors: Tensors) -> tuple[Tensor, Tensor]:
    out, lse = run(problem, "forward", tensors)
    return out.contiguous(), lse.contiguous()


def backward_problem(
    problem: Problem, tensors: Tensors, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
) -> list[Tensor]:
    gradients = run(problem, "backward", tensors, outputs, grad_out, grad_lse)
    return [gradients[name].contiguous() for name in problem.gradients]


def _forward(*inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    tensors = Tensors(*inputs)
    return forward_problem(describe(tensors, settings), tensors)


def forward_fake(*inputs: Any, **settings: Any) -> tuple[Tensor, Tensor]:
    tensors, options = Tensors(*inputs), Options(**settings)
    check_call(tensors, options)
    selection.check_backend_name(options.backend)
    out, lse = empty_outputs(tensors, options.layout)
    return out, lse


def _backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    *inputs: Any,
    **settings: Any,
) -> list[Tensor]:
    tensors = Tensors(*inputs)
    problem = describe(tensors, settings)
    check_outputs(tensors, problem.layout, out=out, lse=lse, grad_out=grad_out, grad_lse=grad_lse)
    return backward_problem(problem, tensors, Outputs(out, lse), grad_out, grad_lse)


def _backward_fake(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    *inputs: Any,
    **settings: Any,
) -> list[Tensor]:
    tensors, options = Tensors(*inputs), Options(**settings)
    check_call(tensors, options)
    named, wanted = tensors.differentiable(), filter(None, options.gradients.split(","))
    return [named[name].new_empty(named[name].shape) for name in wanted]


LIBRARY.impl("attention_forward", _forward, "CompositeExplicitAutograd")
LIBRARY.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(attention_forward, forward_fake, lib=LIBRARY)
torch.library.register_fake(attention_backward, _backward_fake, lib=LIBRARY)
