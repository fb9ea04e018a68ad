"""Built plans, in a bounded cache, and cuDNN's verdict on each form."""

import functools
import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from attnfuse_cudnn import _native
from attnfuse_cudnn.faults import Engines
from attnfuse_cudnn.form import Form
from attnfuse_cudnn.graph import Graph, Variant, describe

CACHED_PLANS = 256


def build(graph: Graph, form: Form) -> _native.Plan:
    with torch.cuda.device(form.device):
        plan = _native.Plan(graph, form.gpu.arch, torch.cuda.current_device())
        build_first_sound(plan, () if graph.backward else form.barred)
    return plan


def build_first_sound(plan: _native.Plan, barred: Sequence[tuple[Engines, str]]) -> None:
    """Builds cuDNN's favourite among the engines that compile and have no known fault."""
    reasons: list[str] = []
    for index, name in enumerate(plan.engines()):
        if faults := [reason for engines, reason in barred if engines.include(name)]:
            reasons += faults
            continue
        try:
            return plan.build(index)
        except _native.Rejected as rejection:
            reasons.append(summary(str(rejection)))
    raise _native.Rejected("; ".join(dict.fromkeys(reasons)))


class Plan:
    def __init__(self, form: Form, variant: Variant) -> None:
        self.graph = describe(form, variant)
        self.names = tuple(operand.name for operand in self.graph.operands)
        self.native = build(self.graph, form)
        self.workspace_size = self.native.workspace_size()

    def run(self, operands: Mapping[str, Tensor], stream: int) -> None:
        # torch's allocator lends this memory again only to later work on the same stream.
        workspace = operands["q"].new_empty(self.workspace_size, dtype=torch.uint8)
        addresses = [operands[name].data_ptr() for name in self.names]
        self.native.execute(addresses, workspace.data_ptr(), stream)


@functools.lru_cache(maxsize=CACHED_PLANS)
def find(form: Form, variant: Variant) -> Plan | str:
    """The plan, or why cuDNN rejects its graph."""
    try:
        return Plan(form, variant)
    except _native.Rejected as rejection:
        return summary(str(rejection))


# Never emptied: backward finds forward's backend by asking again, and must get the same answer.
# It grows slowly, since each entry takes the building of a plan.
_verdicts: dict[Form, list[str]] = {}


def rejections(form: Form) -> list[str]:
    """Builds the form's plans for contiguous tensors. Only a build shows that they compile."""
    if form not in _verdicts:
        _verdicts.setdefault(form, _first_rejection(form))
    return list(_verdicts[form])


def _first_rejection(form: Form) -> list[str]:
    if (driver := _native.driver_version()) // 1000 < _native.RUNTIME_VERSION // 1000:
        return [f"needs a driver for CUDA {_native.RUNTIME_VERSION // 1000}, not {driver // 1000}"]
    for backward in (True, False) if form.training else (False,):
        if isinstance(plan := find(form, Variant(backward)), str):
            return [f"cuDNN rejects the {'backward' if backward else 'forward'} graph: {plan}"]
    return []


def summary(message: str) -> str:
    """cuDNN gives a stack of reasons for each engine that it tried. The first is the cause."""
    causes = re.findall(r'"engineId".*?Reason: (.*?)(?: at: |$)', message, re.DOTALL | re.MULTILINE)
    return " ".join(("; ".join(dict.fromkeys(causes)) or message).split())
