"""The one route of a call: prepare, select, run. Every way in ends here.

The three steps run at once if nothing is watching, and otherwise inside the op.
"""

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from attnfuse_core import Options, Tensors
from attnfuse_ops.library import score_mod
from attnfuse_ops.library.autograd import bind, training_settings
from attnfuse_ops.library.schemas import attention_forward, attention_in_forward_mode
from attnfuse_ops.runtime import running, selection
from attnfuse_ops.runtime.arguments import op_settings
from attnfuse_ops.runtime.memo import enter
from attnfuse_ops.runtime.plans import prepare
from attnfuse_ops.torch_private import is_tracing_forward_mode


def attend(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    """Takes unchecked arguments, and returns out and lse."""
    if not is_dynamo_compiling() and (outputs := enter(bind, (tensors, options))) is not None:
        return outputs
    if options.score_mod is not None:
        problem, tensors = score_mod.prepared(tensors, options)
        return running.forward_on(score_mod.choice_for(problem), problem, tensors)
    is_dual = is_compiling() and is_tracing_forward_mode()
    op = attention_in_forward_mode if is_dual else attention_forward
    return op(*tensors, **op_settings(tensors, options))


def explain_call(tensors: Tensors, options: Options) -> selection.Explanation:
    """What `attend` would do with these arguments, in the current grad mode."""
    if options.score_mod is not None:
        return selection.explain_problem(score_mod.prepared(tensors, options)[0])
    plan = prepare(tensors, options._replace(**training_settings(tensors)))
    return selection.explain_problem(plan.problem)
