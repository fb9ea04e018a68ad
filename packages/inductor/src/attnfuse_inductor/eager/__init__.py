"""The rewriter for eager code, with no compiler.

While a module runs, a matrix product that may give attention scores is recorded and not run, and
so is each step on its result. At the product with the values, the rewriter fuses the recorded
steps. Whatever else needs one of those tensors has it computed then, by the code's own steps.

This loads sympy and torch's tracing tools, so nothing that `import attnfuse` runs may import it.
"""

from attnfuse_inductor.eager.recorder import Recorder, can_record

__all__ = ["Recorder", "can_record"]
