"""Built plans, in a bounded cache, and cuDNN's verdict on each spec."""

import functools
import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from attnfuse_cudnn import _native
from attnfuse_cudnn.faults import Engines
from attnfuse_cudnn.graph import Graph, GraphVariant, describe
from attnfuse_cudnn.spec import GraphSpec

CACHED_PLANS = 256


def build(graph: Graph, spec: GraphSpec) -> _native.FrontendPlan:
    with torch.cuda.device(spec.device):
        plan = _native.FrontendPlan(graph, spec.gpu.arch, torch.cuda.current_device())
        build_first_sound(plan, () if graph.backward else spec.barred)
    return plan


def build_first_sound(plan: _native.FrontendPlan, barred: Sequence[tuple[Engines, str]]) -> None:
    """Builds the first engine in cuDNN's ranking that compiles and has no known bug."""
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


class ExecutionPlan:
    def __init__(self, spec: GraphSpec, variant: GraphVariant) -> None:
        self.graph = describe(spec, variant)
        self.names = tuple(operand.name for operand in self.graph.operands)
        self.native = build(self.graph, spec)
        self.workspace_size = self.native.workspace_size()

    def run(self, operands: Mapping[str, Tensor], stream: int) -> None:
        # Safe to free at once: torch's allocator reuses it only for later work on this stream.
        workspace = operands["q"].new_empty(self.workspace_size, dtype=torch.uint8)
        addresses = [operands[name].data_ptr() for name in self.names]
        self.native.execute(addresses, workspace.data_ptr(), stream)


@functools.lru_cache(maxsize=CACHED_PLANS)
def find(spec: GraphSpec, variant: GraphVariant) -> ExecutionPlan | str:
    """The plan, or why cuDNN rejects its graph."""
    try:
        return ExecutionPlan(spec, variant)
    except _native.Rejected as rejection:
        return summary(str(rejection))


# Never emptied: backward finds forward's backend by asking again, and must get the same answer.
# It grows slowly, since each entry takes the building of a plan.
_verdicts: dict[GraphSpec, list[str]] = {}


def rejections(spec: GraphSpec) -> list[str]:
    """Builds the spec's plans for contiguous tensors. Only a build shows that they compile."""
    if spec not in _verdicts:
        _verdicts.setdefault(spec, _first_rejection(spec))
    return list(_verdicts[spec])


def _first_rejection(spec: GraphSpec) -> list[str]:
    if (driver := _native.driver_version()) // 1000 < _native.RUNTIME_VERSION // 1000:
        return [f"needs a driver for CUDA {_native.RUNTIME_VERSION // 1000}, not {driver // 1000}"]
    for backward in (True, False) if spec.training else (False,):
        if isinstance(plan := find(spec, GraphVariant(backward)), str):
            return [f"cuDNN rejects the {'backward' if backward else 'forward'} graph: {plan}"]
    return []


def summary(message: str) -> str:
    """cuDNN gives a stack of reasons for each engine that it tried. The first is the cause."""
    causes = re.findall(r'"engineId".*?Reason: (.*?)(?: at: |$)', message, re.DOTALL | re.MULTILINE)
    return " ".join(("; ".join(dict.fromkeys(causes)) or message).split())
