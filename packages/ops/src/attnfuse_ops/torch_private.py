"""The private names of torch that this package needs, each with its reason."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.nn.attention import SDPBackend
from torch.utils._pytree import tree_leaves, tree_map  # torch has no public pytree yet.

__all__ = ["tree_leaves", "tree_map"]

F = TypeVar("F", bound=Callable[..., Any])

# Each dispatch mode, torch.func transform and tracer adds a key to those that its thread includes.
_Key, _KeySet = torch._C.DispatchKey, torch._C.DispatchKeySet
_ROUTINE_KEYS = _KeySet(_Key.BackendSelect).add(_Key.ADInplaceOrView)
_WATCHING_KEYS = ~_ROUTINE_KEYS.raw_repr()
_AUTOCAST_KEYS = functools.reduce(
    _KeySet.add,
    [key for name, key in _Key.__members__.items() if name.startswith("Autocast")],
    _KeySet(_Key.AutocastCPU),
)
_JVP = torch._C._functorch.TransformType.Jvp
_LEGACY_LEVELS = 64

# Opening a range for the profiler takes microseconds even when it is off.
is_profiling = torch.autograd._profiler_enabled
# An Autograd kernel has no public way to hand its call on to the next kernel.
below_autograd = torch._C._AutoDispatchBelowAutograd
# torch.func runs an Autograd kernel once for each of its levels, as it does torch's own. A public
# `autograd.Function` would try to handle every level each time.
SingleLevelFunction: Any = _SingleLevelFunction
allow_single_level_functions = enable_single_level_autograd_function
# Keeps Dynamo out of a function. Unlike the public one, this does not import it.
not_traced = torch._disable_dynamo
# A transform's wrappers look like plain tensors.
is_in_torch_func = torch._C._are_functorch_transforms_active
# `view` for a tensor that nobody else holds. Autograd takes the result for a tensor of its own.
untracked_view = torch.ops.aten._unsafe_view.default
# The public one needs a device.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled

# Native code reads these at each call. Each is a chain of built-in functions, which take the last
# one's result. The first list says whether anything expects to see this thread's ops.
WATCHERS: list[tuple[Callable[..., Any], ...]] = [
    (torch._C._dispatch_tls_local_include_set, _KeySet.raw_repr, _WATCHING_KEYS.__and__),
    (torch._C._is_torch_function_mode_enabled,),
    (is_profiling,),
    (functools.partial(getattr, forward_ad, "_current_level"), (0).__le__),
    (torch._C._dynamo.eval_frame.get_eval_frame_callback,),  # Dynamo would trace the backend.
]
# The settings that change what a call does, besides grad mode.
SWITCHES = [(is_any_autocast_enabled,), (torch._C._get_deterministic_algorithms,)]


def default_store() -> Any:
    """The ranks' key-value store. Unlike a collective, it doesn't need all of them to take part."""
    return torch.distributed.distributed_c10d._get_default_store()


def _fuses(q_shape: tuple[int, ...], kv_shape: tuple[int, ...]) -> bool:
    q, kv = (torch.empty(x, dtype=torch.float32, device="cpu") for x in (q_shape, kv_shape))
    return torch._fused_sdp_choice(q, kv, kv) == SDPBackend.FLASH_ATTENTION.value


# Newer releases of torch give more shapes to a fused kernel, which changes the output's strides.
FUSES_THREE_AXES = _fuses((2, 1, 8), (2, 1, 8))
FUSES_ONE_KV_HEAD = _fuses((1, 2, 1, 8), (1, 1, 1, 8))


def ragged_axis(x: Tensor) -> int:
    """A jagged tensor's shape shows it too, but not once every size is symbolic."""
    return x._ragged_idx  # type: ignore[attr-defined]


def known_extremes(x: Tensor) -> tuple[int | None, int | None]:
    """A jagged tensor's shortest and longest lengths, if it has them. A GPU must wait for them."""
    return x._maybe_min_seqlen, x._maybe_max_seqlen  # type: ignore[attr-defined]


def is_traced(x: object) -> bool:
    """Whether a compiler traces with x. `is_compiling` is also true while another thread does."""
    return isinstance(x, FakeTensor | FunctionalTensor)


def is_in_forward_mode() -> bool:
    """Whether a tensor can have a tangent. Asking each tensor is slow."""
    return forward_ad._current_level >= 0 or (
        is_in_torch_func() and torch._C._functorch.peek_interpreter_stack().key() == _JVP
    )


@contextlib.contextmanager
def forward_mode_announced() -> Iterator[None]:
    """Tells Python that forward mode is on. A compiled graph that turns it on tells only C++."""
    before, forward_ad._current_level = forward_ad._current_level, 0
    try:
        yield
    finally:
        forward_ad._current_level = before


def unaliased(x: Tensor) -> Tensor:
    """x, or a copy if it is a view: a `SingleLevelFunction` can't give one of those a tangent."""
    return x.clone() if x._is_view() else x


@contextlib.contextmanager
def for_outer_levels() -> Iterator[None]:
    """Inside a `SingleLevelFunction`, turns both modes of autograd back on for the other levels."""
    with torch.enable_grad(), for_outer_tangents():
        yield


def for_outer_tangents() -> contextlib.AbstractContextManager[None]:
    """The same for forward mode alone, which is all that is off in its `jvp`."""
    return forward_ad._set_fwd_grad_enabled(True)


@contextlib.contextmanager
def autograd_in_a_kernel() -> Iterator[None]:
    """Lets an op's kernel use autograd for its own ends, whatever its caller has turned off.

    The dispatcher shuts autograd out of a kernel, and nothing public lets it back in. A caller's
    hooks on saved tensors, such as a checkpoint's, must not see what the kernel saves.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # This turns grad mode on too.
        stack.enter_context(torch._C._ForceDispatchKeyGuard(_ROUTINE_KEYS, _AUTOCAST_KEYS))
        if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _itself))
        yield


def _itself(x: Tensor) -> Tensor:
    return x


def legacy_level(x: Tensor) -> int:
    """The innermost level of the older vmap that x has samples for, or 0.

    `is_grads_batched` and `gradcheck` still run on that vmap, which has no public names at all.
    """
    if not torch._C._functorch.is_legacy_batchedtensor(x):
        return 0
    # A level that x lacks comes out as an axis of the size that was asked for.
    sizes = (
        (level, legacy_samples(x, level, 1).shape[0], legacy_samples(x, level, 2).shape[0])
        for level in range(_LEGACY_LEVELS - 1, 0, -1)
    )
    return next(level for level, one, two in sizes if one == two)


def legacy_samples(x: Tensor, level: int, count: int) -> Tensor:
    """The samples of that level along a first axis. If x has none, it is repeated `count` times."""
    return torch._remove_batch_dim(x, level, count, 0)


def legacy_batched(samples: Tensor, level: int) -> Tensor:
    """The inverse of `legacy_samples`."""
    return torch._add_batch_dim(samples, 0, level)


def run_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def is_tracing_forward_mode() -> bool:
    """Dynamo must not guard on the level, which is another one outside the code that it traces."""
    return forward_ad._current_level >= 0


def mark_static_address(x: Tensor) -> None:
    """Lets a CUDA graph use x where it lies. Only parameters get that in a public way."""
    torch._dynamo.mark_static_address(x, guard=False)


def expect_any_length(x: Tensor) -> None:
    """`maybe_mark_dynamic(x, 0)`, which is private too, without importing Dynamo."""
    vars(x).update(_dynamo_weak_dynamic_indices={0}, _has_dynamo_dim_marking=True)


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """Each of a module's attributes takes about a microsecond to look up."""
    return module._buffers


get_buffers = operator.attrgetter("_buffers")  # The same with no Python frame, but not traceable.


def state_with_buffers(state: dict[str, Any], buffers: dict[str, Tensor]) -> dict[str, Any]:
    """What a module's `__getstate__` returned, with others in place of some of its buffers."""
    return state | {"_buffers": state["_buffers"] | buffers}


class ConvertingModule(torch.nn.Module):
    """`to`, `half` and their kin cast every float buffer, and have no public hook."""

    def _converter(self, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """What to do to each buffer in place of `convert`."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(self._converter(fn), recurse)  # type: ignore[no-untyped-call]


def argument_names(op: Any) -> list[str]:
    """An op's schema has no public name."""
    return [argument.name for argument in op._schema.arguments]


INDUCTORS_CUSTOM_CALLS = "torch._inductor.codegen.custom_extern_kernel_codegen"


def replace_in_generated_code(op: Any, module: str) -> None:
    """Has Inductor's Python code call the op's namesake in `module`. Its C++ still calls the op.

    Only keyword-only arguments are passed by name, and only if they don't have their defaults.
    """
    from torch._inductor.codegen import custom_extern_kernel_codegen as registry

    def write_call(node: Any, writeline: Callable[[Any], None]) -> None:
        from torch._inductor.codegen.wrapper import ExternKernelAllocLine
        from torch._inductor.virtualized import V

        if V.graph.cpp_wrapper or V.graph.fx_wrapper:
            return writeline(ExternKernelAllocLine(V.graph.wrapper_code, node))
        code = dict(zip(argument_names(op), node.codegen_args(), strict=False))
        code |= dict(x.split("=", 1) for x in node.codegen_kwargs())
        arguments = [
            f"{x.name}={code[x.name]}" if x.kwarg_only else code[x.name]
            for x in op._schema.arguments
            if not x.kwarg_only or code[x.name] != repr(x.default_value)
        ]
        V.graph.wrapper_code.add_import_once(f"import {module}")
        function = f"{module}.{op.overloadpacket.__name__}"
        return writeline(f"{node.get_name()} = {function}({', '.join(arguments)})")

    registry.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = registry.CustomCodegen(write_call)


def group_named(name: str) -> Any:
    """An op can take a process group only by name, and nothing public looks one up."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def is_tracing_collectives() -> bool:
    """As DTensor judges it. `is_compiling` misses `make_fx`, and AOTAutograd's own passes."""
    from torch.distributed._functional_collectives import _are_we_tracing

    return _are_we_tracing()
