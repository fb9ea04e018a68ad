"""The ops' schemas, spelled out from the table of arguments.

Exported programs name these ops and their arguments, so a schema may only ever be extended.
"""

import json
from collections.abc import Collection, Iterable
from typing import Any

import torch

from attnfuse_core import Options
from attnfuse_core.call import OPTIONS, RESULTS, TENSORS

LIBRARY = torch.library.Library("attnfuse", "DEF")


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


def define(name: str, arguments: str, results: str) -> Any:
    LIBRARY.define(f"{name}({arguments}) -> {results}", tags=[torch.Tag.pt2_compliant_tag])
    return getattr(torch.ops.attnfuse, name).default


# A gradient for lse arrives only if the caller used it.
RESULT_ARGUMENTS = ", ".join(f"Tensor{'?' * (name == 'grad_lse')} {name}" for name in RESULTS)

attention_forward = define("attention_forward", call_arguments(), "(Tensor, Tensor)")
attention_backward = define(
    "attention_backward", f"{RESULT_ARGUMENTS}, {call_arguments()}", "Tensor[]"
)
# `attention_forward`, with two of its arguments moved to the front. Only stored programs call it.
attention_fp8 = define(
    "attention_fp8",
    f"Tensor descale, ScalarType out_dtype, {call_arguments(without=('descale', 'out_dtype'))}",
    "(Tensor, Tensor)",
)
