"""Traces a model to a graph in which few ops are left, and attention is one of them.

The graph is functional ATen, and every size of an input that can vary is a symbol.
"""

import contextlib
import inspect
import io
import operator
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node
from torch.nn import Module

from attnfuse_inductor import torch_private
from attnfuse_inductor.axes import expression
from attnfuse_inductor.calls import TorchCall, is_plain_tensor, is_tensor, traced_size, value_of
from attnfuse_inductor.fuse import rewrite
from attnfuse_inductor.sites import Refusal, Site
from attnfuse_inductor.snapshot import state_restored
from attnfuse_inductor.tokens import rules
from attnfuse_inductor.tokens.decompositions import decompositions
from attnfuse_inductor.tokens.flow import symbols_in
from attnfuse_inductor.tokens.simplify import fold_views, simplify
from attnfuse_inductor.torch_private import (
    DIVISIONS,
    OpOverload,
    TreeSpec,
    tree_flatten,
    tree_unflatten,
)

PLAIN_VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


@dataclass(frozen=True)
class Template:
    """A nest of arguments or results, without its tensors."""

    spec: TreeSpec
    leaves: tuple[tuple[type, Any], ...]

    @classmethod
    def of(cls, nest: Any) -> tuple["Template", list[Tensor]]:
        leaves, spec = tree_flatten(nest)
        kinds = tuple((Tensor, None) if isinstance(x, Tensor) else (type(x), x) for x in leaves)
        return cls(spec, kinds), [x for x in leaves if isinstance(x, Tensor)]

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        leaves = [next(given) if kind is Tensor else x for kind, x in self.leaves]
        return tree_unflatten(leaves, self.spec)

    def check(self, role: str) -> None:
        for kind, _ in self.leaves:
            if not issubclass(kind, (Tensor, *PLAIN_VALUES)):
                hint = " (pass use_cache=False)" if "Cache" in kind.__name__ else ""
                raise Refusal(
                    f"the model's {role} must be tensors, plain values and containers of those, "
                    f"got a {kind.__name__}{hint}"
                )


@dataclass
class Trace:
    graph: Graph
    weights: dict[Node, Tensor]  # parameters, buffers and constants
    inputs: list[Node]
    result: Template
    unfused: list[Site]
    # Whether the graph holds for inputs of these sizes, in one list. A model may branch on them.
    admits: Callable[[Sequence[int]], bool]
    guards: dict[sympy.Basic, str]  # and the line of each

    def sizes_left_out(self, size: sympy.Symbol) -> list[int]:
        """Single values that it doesn't admit, such as the length that uses all of a table."""
        unequal = [x for x in self.guards if isinstance(x, sympy.Ne) and x.lhs == size]
        return [int(x.rhs) for x in unequal if x.rhs.is_Integer]

    def line_that_fixes(self, size: int) -> str | None:
        """The last line of the model's own that assumed a size to have this value."""
        lines = [at for x, at in self.guards.items() if isinstance(x, sympy.Eq) and x.rhs == size]
        return next((x for x in reversed(lines) if not x.startswith(torch.__path__[0])), None)

    @property
    def outputs(self) -> list[Node]:
        outputs: Any = self.graph.output_node().args[0]
        return list(outputs)


def trace(
    model: Module, call: Template, tensors: Sequence[Tensor], grad_enabled: bool = False
) -> Trace:
    """`call` is the template of `(args, kwargs)`. It leaves the model as it was."""
    call.check("arguments")
    if not tensors:
        raise Refusal("its arguments hold no tensor")
    results: list[Template] = []
    flat = _OnTensors(model, call, results.append)
    # Export would take an input that is given twice for one input.
    examples = tuple(x.detach().clone(memory_format=torch.contiguous_format) for x in tensors)
    dynamic = tuple({d: Dim.AUTO for d, n in enumerate(x.shape) if n > 1} for x in examples)
    with (
        state_restored(model),
        torch.no_grad(),
        torch_private.transformers_in_python(),
        _symbolic_len(model),
        _quietly(),
    ):
        try:
            with torch.set_grad_enabled(grad_enabled):
                program = torch.export.export(
                    flat, examples, dynamic_shapes=(dynamic,), strict=False
                )
            _tie_sizes(program)
            program = program.run_decompositions(decompositions())
        except Refusal:
            raise
        except Exception as error:
            raise _untraceable(error) from error

    graph = program.graph
    weights, inputs = _placeholders(program)
    simplify(graph)
    with torch.no_grad():
        sites = rewrite(program.graph_module, only_if_faster=False).sites
    simplify(graph)
    fold_views(graph)
    simplify(graph)
    for node in graph.nodes:
        _check_is_understood(node)
    admits, guards = torch_private.guards_on([*map(value_of, inputs)])
    unfused = [site for site in sites if not site.fused]
    return Trace(graph, weights, inputs, results[0], unfused, admits, guards)


class _OnTensors(Module):
    def __init__(self, model: Module, call: Template, record: Callable[[Template], None]) -> None:
        super().__init__()
        self.model, self.call, self.record = model, call, record

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        args, kwargs = self.call.filled(tensors)
        result, outputs = Template.of(self.model(*args, **kwargs))
        result.check("results")
        self.record(result)
        return outputs


@contextlib.contextmanager
def _symbolic_len(model: Module) -> Iterator[None]:
    """Python's `len` gives an int, which would fix the size. The model's own files get another."""

    def length(x: Any) -> Any:
        return x.shape[0] if isinstance(x, Tensor) and x.dim() else len(x)

    functions = {inspect.unwrap(type(module).forward) for module in model.modules()}
    with contextlib.ExitStack() as stack:
        for names in (getattr(function, "__globals__", {}) for function in functions):
            if "len" not in names and not names.get("__name__", "").startswith("torch."):
                names["len"] = length
                stack.callback(names.pop, "len")
        yield


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Export's advice is for those who call it, and it prints the whole graph if it fails."""
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stderr(io.StringIO()) as text,
    ):
        yield
    print(text.getvalue(), end="", file=sys.stderr)


def _untraceable(error: Exception) -> Refusal:
    libraries = {Path(torch.__file__).parent, Path(__file__).parents[1]}
    frames = traceback.extract_tb(error.__traceback__)
    frames_of_model = [x for x in frames if libraries.isdisjoint(Path(x.filename).parents)]
    frame = (frames_of_model or frames)[-1]
    reason = f"torch.export can't trace it: {str(error).strip().partition(chr(10))[0]}"
    if re.search("data.?dependent", f"{type(error)} {error}", re.IGNORECASE):
        reason = "Python reads the value of a tensor, which may differ in the next call"
    return Refusal(reason, source=f"{frame.filename}:{frame.lineno}")


def _tie_sizes(program: ExportedProgram) -> None:
    """Makes one symbol of two sizes that are equal in the example, if the code relates them.

    Export knows only that a sliced mask is long enough, or that one batch divides another.
    """
    names = program.graph_signature.user_inputs
    values = [value_of(x) for x in program.graph.find_nodes(op="placeholder") if x.name in names]
    sizes = {expression(n): n for x in values for n in x.shape if isinstance(n, torch.SymInt)}
    related = []
    for guard in torch_private.guards_on(values)[1]:
        if isinstance(guard, sympy.Le | sympy.Ge):
            related.append({abs(x) for x in sympy.Add.make_args(guard.lhs - guard.rhs)})
        related += [(x.args[0] / x.args[1]).free_symbols for x in guard.atoms(*DIVISIONS)]
    for pair in related:
        if len(pair) == 2 and pair <= sizes.keys():
            first, second = (sizes[symbol] for symbol in pair)
            if traced_size(first) == traced_size(second):
                bool(first == second)  # A guard, from which torch learns it.


def _placeholders(program: ExportedProgram) -> tuple[dict[Node, Tensor], list[Node]]:
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    outputs: Any = program.graph.output_node().args[0]
    for spec, node in zip(signature.output_specs, outputs, strict=True):
        if spec.kind != OutputKind.USER_OUTPUT:
            name = "an input" if spec.kind == OutputKind.USER_INPUT_MUTATION else spec.target
            raise Refusal(f"each call changes {name} in place", node)
    weights, inputs = {}, []
    nodes = program.graph.find_nodes(op="placeholder")
    for input_spec, node in zip(signature.input_specs, nodes, strict=True):
        if input_spec.kind == InputKind.USER_INPUT:
            inputs.append(node)
        elif node.users:
            weights[node] = stored[input_spec.target or ""]
    return weights, inputs


def _check_is_understood(node: Node) -> None:
    """That its shape and its op say all there is to know about the node."""
    name, op = TorchCall.of(node).spelling or node.target, node.target
    if isinstance(op, OpOverload):
        if op in rules.ops("as_strided as_strided_scatter sym_stride.int sym_storage_offset"):
            raise Refusal(f"{name} depends on how a tensor lies in memory", node)
    elif node.op == "call_function" and op is not operator.getitem and rules.tensor_inputs(node):
        raise Refusal(f"attnfuse has no rule for {name}", node)
    if any(map(torch_private.depends_on_data, symbols_in(node))):
        raise Refusal(f"{name} gives a size or a number that depends on a tensor's values", node)
    if node.users and is_tensor(node) and not is_plain_tensor(node):
        raise Refusal("it uses a sparse or nested tensor, or a subclass", node)
