"""The ways in: `fuse_attention`, the `torch.compile` backend, `report` and `incremental`."""

import contextvars
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from attnfuse_inductor.sites import Report, Site
from attnfuse_inductor.snapshot import ModelState, state_restored


def fuse_attention(graph_module: GraphModule | ExportedProgram) -> Report:
    """Replaces each attention in a Dynamo or `torch.export` graph, in place, where that is safe."""
    # The pass needs sympy and torch's tracing tools, which `import attnfuse` should not pay for.
    from attnfuse_inductor.fuse import rewrite

    if isinstance(graph_module, ExportedProgram):
        graph_module = graph_module.graph_module
    if not isinstance(graph_module, GraphModule):
        got = type(graph_module).__name__
        raise TypeError(f"graph_module must be a GraphModule or an ExportedProgram, got {got}")
    return rewrite(graph_module)


def backend(
    graph_module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Fuses attention, then hands the graph to Inductor with the same `mode` and `options`.

    The pass runs before autograd, so the op brings its own backward; and before Inductor looks in
    its caches, so they are keyed on the fused graph.
    """
    from attnfuse_inductor.torch_private import inductor

    fuse_attention(graph_module)
    return inductor(mode, options)(graph_module, example_inputs)


def report(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Returns a `Report` of what `backend="attnfuse"` would fuse. It generates no code.

    It calls the model once, and then restores the model's state, the arguments and the random
    generators of torch, Python and NumPy, for which it copies the buffers and arguments. A lazy
    module stays built, and any other object that the call changes stays changed.
    """
    from attnfuse_inductor.torch_private import count_graph_breaks, forget_compiled

    def call() -> Any:
        return model(*args, **kwargs)

    sites: list[Site] = []
    with state_restored(model, args, kwargs) as snapshot:
        token = _reporting.set((sites, snapshot, count_graph_breaks()))
        try:
            # Past this limit Dynamo runs a frame untraced, and its sites would go unreported.
            with torch.compiler.config.patch(recompile_limit=256):  # type: ignore[attr-defined]
                torch.compile(call, backend=_recording_backend, dynamic=False)()
        finally:
            _reporting.reset(token)
            forget_compiled(call)
    return Report(tuple(sites))


def incremental(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    last: int = 1,
    storage: torch.dtype | None = None,
) -> torch.nn.Module:
    """Gives a decoder a KV cache, for inference. The model itself is not changed.

    Call the result as you would the model, on whole sequences. It reuses any prefix it has seen.
    Its outputs have no gradients, and its `caches()` lists its caches, which you may only read.

    Args:
        model: A module in which only causal attention mixes tokens.
        args, kwargs: An example call, as for `torch.export`, with two tokens or more.
        last: Each output that has a token axis is cut to this many tokens at its end. To check n
            drafted tokens, pass n + 1.
        storage: A narrower dtype for the caches, as for `KVCache`.

    Raises:
        UnsupportedError: If a cache can't be proved to give the model's own result.
    """
    from attnfuse_inductor.decoding.module import Incremental

    for name, value, kind in (
        ("model", model, torch.nn.Module),
        ("args", args, tuple),
        ("kwargs", {} if kwargs is None else kwargs, dict),
        ("last", last, int),
    ):
        if not isinstance(value, kind) or isinstance(value, bool):
            raise TypeError(f"{name} must be of type {kind.__name__}, got {type(value).__name__}")
    if last < 1:
        raise ValueError(f"last must be at least 1, got {last}")
    fast = Incremental(model, last, storage)
    fast.prepare(args, kwargs or {})
    return fast


_reporting = contextvars.ContextVar[tuple[list[Site], ModelState, int]]("reporting")


def _recording_backend(graph_module: GraphModule, example_inputs: Sequence[Any]) -> Any:
    """Records sites as graphs run: after a graph break, one cached graph can serve many layers."""
    from attnfuse_inductor.breaks import with_graph_breaks
    from attnfuse_inductor.effects import written_inputs
    from attnfuse_inductor.torch_private import graph_breaks_after

    is_written = written_inputs(graph_module.graph)
    breaks = graph_breaks_after(_reporting.get()[2])
    sites = with_graph_breaks(fuse_attention(graph_module).sites, graph_module, breaks)

    def run(*inputs: Any) -> Any:
        sites_run, snapshot, _ = _reporting.get()
        sites_run.extend(sites)
        for x in itertools.compress(inputs, is_written):
            snapshot.keep(x)
        return graph_module(*inputs)

    return run
