"""The ops' schemas, spelled out from the table of arguments.

Exported programs name these ops and their arguments, so a schema may only ever be extended.
"""

import json
from collections.abc import Collection, Iterable

from attnfuse_core import Options
from attnfuse_core.call import OPTIONS, RESULTS, TENSORS
from attnfuse_ops.namespace import LIBRARY as LIBRARY
from attnfuse_ops.namespace import define as define


def option_arguments(names: Iterable[str]) -> str:
    """These options in a schema. The dispatcher leaves out those that have their default value."""

    def default(name: str) -> str:
        value = Options._field_defaults[name]
        return json.dumps(value) if isinstance(value, str) else str(value)

    return ", ".join(f"{OPTIONS[name].kind} {name}={default(name)}" for name in names)


def call_arguments(without: Collection[str] = ()) -> str:
    """The fields of `Tensors`, and then by keyword those of `Options`."""
    tensors = [
        f"{row.kind} {name}{'=None' if row.kind.endswith('?') else ''}"
        for name, row in TENSORS.items()
        if name not in without
    ]
    options = [name for name, row in OPTIONS.items() if row.kind and name not in without]
    return f"{', '.join(tensors)}, *, {option_arguments(options)}"


# A gradient for lse arrives only if the caller used it.
RESULT_ARGUMENTS = ", ".join(f"Tensor{'?' * (name == 'grad_lse')} {name}" for name in RESULTS)

attention_forward = define("attention_forward", call_arguments(), "(Tensor, Tensor)")
attention_backward = define(
    "attention_backward", f"{RESULT_ARGUMENTS}, {call_arguments()}", "Tensor[]"
)
# Any other derivative, which derivatives.py names by a path.
_DERIVATIVE_ARGUMENTS = (
    f"str path, Tensor[] directions, Tensor? grad_out, Tensor? grad_lse, {call_arguments()}"
)
attention_derivative = define("attention_derivative", _DERIVATIVE_ARGUMENTS, "Tensor[]")
# `out` and `lse`, and then the forward-mode product, so that one kernel can give both.
attention_with_tangents = define("attention_with_tangents", _DERIVATIVE_ARGUMENTS, "Tensor[]")
# `attention_forward`, in a graph that turns forward mode on, which an op could not otherwise tell.
attention_in_forward_mode = define(
    "attention_in_forward_mode", call_arguments(), "(Tensor, Tensor)"
)
# `attention_forward`, with two of its arguments moved to the front. Only stored programs call it.
attention_fp8 = define(
    "attention_fp8",
    f"Tensor descale, ScalarType out_dtype, {call_arguments(without=('descale', 'out_dtype'))}",
    "(Tensor, Tensor)",
)
