"""The private names of torch that this package needs, each with its reason."""

# `run_decompositions` retraces a program under this mode, so a rule for it sees each op, even one
# that mutates. Its public table would not do: the ONNX exporter takes none from its caller, and
# an entry in the global one would also change what fake tensors and Inductor do with the op.
from torch._subclasses.functional_tensor import FunctionalTensorMode as RetracingMode

__all__ = ["RetracingMode"]
