"""The private names of torch that this package needs, each with its reason."""

from typing import Any

import torch
from torch._inductor.kernel.flex.flex_cpu import check_cpu_supported

# The public way to find out is to compile a kernel, and see whether that fails.
HAS_CPU_KERNEL: bool = check_cpu_supported()


def recompile_limit(graphs: int) -> Any:
    """A context that raises the limit for us alone. The public setting is the whole process's."""
    return torch._dynamo.config.patch(recompile_limit=graphs)
