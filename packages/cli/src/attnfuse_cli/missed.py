"""Finds the modules of a running program that do attention without attnfuse, and times them."""

import dataclasses
import inspect
import threading
import time
import traceback
import warnings
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from attnfuse_ops.runtime import tally
from attnfuse_optimize import optimize
from attnfuse_optimize.handwritten import last_refusal, spells_attention_out

_PRODUCTS = {"matmul", "__matmul__", "bmm", "baddbmm", "einsum"}
_NOT_THE_PROGRAM = (
    "torch",
    "attnfuse_cli",
    "attnfuse_inductor",
    "attnfuse_ops",
    "attnfuse_optimize",
)


@dataclasses.dataclass
class Miss:
    """The calls of like modules that did attention some other way."""

    kind: str
    source: str  # the `file:line` of the softmax, or of the call that asks for the weights
    fix: str  # a line of Python, if one would reach them
    reason: str  # or why `optimize` did not
    modules: int = 0
    calls: int = 0
    seconds: float = 0.0
    share: float = 0.0  # of the time in the forward of outermost modules


class _SoftmaxFinder(TorchFunctionMode):
    """Finds the line of a softmax over a batch of matrices that a matrix product follows."""

    def __init__(self) -> None:
        super().__init__()
        self.source: str | None = None
        self._softmax: str | None = None

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = "" if torch.compiler.is_compiling() else getattr(func, "__name__", "")
        if name == "softmax" and result.dim() > 2:
            self._softmax = _programs_line()
        elif name in _PRODUCTS:
            self.source = self.source or self._softmax
        return result


@dataclasses.dataclass
class _Call:
    module: nn.Module
    began: float = 0.0
    calls: tally.Tally | None = None  # of attention inside it, if it is a suspect
    finder: _SoftmaxFinder | None = None
    cleanup: ExitStack = dataclasses.field(default_factory=ExitStack)


class _Stack(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []


class ModuleWatch:
    """Watches every module's forward until it is stopped, and optimizes each model if asked to.

    It uses torch's global hooks. A module's own would be saved with it, and end its fast path.
    """

    def __init__(self, optimizes: bool) -> None:
        self._optimizes = optimizes
        self._stack = _Stack()
        self._optimized: WeakSet[nn.Module] = WeakSet()
        self._reasons: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        # For each module, the line of its attention. That is "" if it has none.
        self._sources: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._misses: dict[tuple[str, ...], tuple[Miss, set[int]]] = {}
        self._seconds = 0.0
        self._counting = threading.Lock()
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        self._hooks = [
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._exit, always_call=True),
        ]

    def stop(self) -> list[Miss]:
        """The slowest first."""
        for hook in self._hooks:
            hook.remove()
        misses = [
            dataclasses.replace(
                miss, modules=len(modules), share=miss.seconds / max(self._seconds, miss.seconds)
            )
            for miss, modules in self._misses.values()
        ]
        return sorted(misses, key=lambda miss: -miss.seconds)

    def _enter(self, module: nn.Module, args: Any) -> None:
        # A module that compares by value can't be a key.
        if torch.compiler.is_compiling() or type(module).__hash__ is None:
            return
        calls = self._stack.calls
        if self._optimizes and not calls and module not in self._optimized:
            self._optimize(module)
        source = self._sources.get(module)
        if calls and source == "":
            return
        calls.append(call := _Call(module))
        if source is None and not isinstance(module, nn.MultiheadAttention):
            source = self._sources[module] = ""
            if spells_attention_out(module):  # Its first call shows whether that is so.
                call.finder = call.cleanup.enter_context(_SoftmaxFinder())
        if source != "" or call.finder is not None:
            call.calls = tally.start()
        call.began = time.perf_counter()

    def _exit(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        calls = self._stack.calls
        if not calls or calls[-1].module is not module:
            return
        call = calls.pop()
        seconds = time.perf_counter() - call.began
        if call.finder is not None:
            call.cleanup.close()
            self._sources[module] = call.finder.source or _line_if_refused(module)
        backends = {x.backend for x in tally.stop(call.calls)} if call.calls is not None else set()
        if isinstance(module, nn.MultiheadAttention):
            has_weights = isinstance(output, tuple) and isinstance(output[-1], Tensor)
            source = _programs_line() if has_weights and backends <= {"torch"} else ""
        else:
            source = "" if backends else self._sources[module]
        with self._counting:
            self._seconds += 0.0 if calls else seconds
            if source:
                self._count(module, source, seconds, output)

    def _optimize(self, model: nn.Module) -> None:
        for entry in optimize(model).left:
            self._reasons[model.get_submodule(entry.path)] = entry.text
        self._optimized.update(x for x in model.modules() if type(x).__hash__ is not None)

    def _count(self, module: nn.Module, source: str, seconds: float, output: Any) -> None:
        out = output[0] if isinstance(output, tuple) and output else output
        fix = reason = ""
        if isinstance(out, Tensor) and not out.is_cpu:
            fix = 'model = torch.compile(model, backend="attnfuse")'
        elif (refusal := last_refusal(module)) is not None:
            reason = refusal or "these calls are small, or their weights are read"
        elif not (reason := self._reasons.get(module, "")):
            fix = "attnfuse.optimize(model)  # or attnfuse run --optimize"
        key = type(module).__name__, source, fix, reason
        miss, modules = self._misses.setdefault(key, (Miss(*key), set()))
        modules.add(id(module))
        miss.calls += 1
        miss.seconds += seconds


def _line_if_refused(module: nn.Module) -> str:
    """The finder does not see the steps that the rewriter has recorded."""
    code = inspect.unwrap(type(module).forward).__code__
    return f"{code.co_filename}:{code.co_firstlineno}" if last_refusal(module) else ""


def _programs_line() -> str:
    """The innermost line on the stack that is neither torch's nor ours."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_PROGRAM:
            return f"{frame.f_code.co_filename}:{line}"
    return "<unknown>"
