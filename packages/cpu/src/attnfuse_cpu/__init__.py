"""attnfuse's CPU backend: a tiled, online-softmax C++ kernel that never stores the score matrix."""

from attnfuse_cpu.backend import (
    SUPPORT,
    backward,
    bind,
    bind_step,
    forward,
    kernel_name,
    priority,
    tangents,
)
from attnfuse_cpu.builds import (
    current_instruction_set,
    fall_back,
    instruction_sets,
    measure_ceiling,
    needs_check,
)

__all__ = [
    "SUPPORT",
    "backward",
    "bind",
    "bind_step",
    "current_instruction_set",
    "fall_back",
    "forward",
    "instruction_sets",
    "kernel_name",
    "measure_ceiling",
    "needs_check",
    "priority",
    "tangents",
]
