"""Undoes what a call does to a model, to its arguments and to the random generators."""

import contextlib
import functools
import inspect
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy


class ModelState:
    """State to restore. Parameters are large, so one is copied only by `keep`, before a write."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {}
        # Weak, so that the copy of an activation goes when that does.
        self._bytes: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    def keep(self, x: Any) -> None:
        """Copies a tensor's memory, unless that was done before."""
        if _is_dense(x) and (storage := x.untyped_storage()) not in self._bytes:
            self._bytes[storage] = _as_bytes(storage).clone()

    def add(self, x: Any, with_objects: bool = False) -> None:
        """Saves all that x holds. It enters plain objects only `with_objects`."""
        if id(x) in self._seen or isinstance(x, Parameter):
            return
        self._seen[id(x)] = x
        parts: list[Any] = []
        if isinstance(x, Tensor):
            self.keep(x)
            if _is_dense(x):
                self._undo.append(functools.partial(_restore_view, x, x.detach()))
        elif isinstance(x, torch.Generator):
            self._undo.append(functools.partial(x.set_state, x.get_state()))
        elif isinstance(x, Module):
            # A lazy module can't go back to having no weights.
            is_unbuilt = any(map(is_lazy, [*x.parameters(False), *x.buffers(False)]))
            parts, with_objects = [*x.children()] if is_unbuilt else [vars(x)], False
        elif isinstance(x, dict | list | set | tuple):
            parts = [*(x.values() if isinstance(x, dict) else x)]
            if not isinstance(x, tuple):
                items = [*x.items()] if isinstance(x, dict) else parts
                self._undo.append(functools.partial(_refill, x, items))
        elif with_objects:
            parts = _held_by(x)
        for part in parts:
            self.add(part, with_objects)

    def restore(self) -> None:
        for storage, saved in [*self._bytes.items()]:
            if storage.nbytes() < len(saved):
                storage.resize_(len(saved))
            # Through the storage, which neither inference mode nor autograd keeps track of.
            if not torch.equal(now := _as_bytes(storage)[: len(saved)], saved):
                now.copy_(saved)
        for undo in self._undo:
            undo()


@contextlib.contextmanager
def state_restored(*roots: Any) -> Iterator[ModelState]:
    """Puts the roots back as they were when the block ends, however it does."""
    snapshot = ModelState()
    snapshot.add(roots, with_objects=True)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus, device_type="cuda"), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(snapshot.restore)
        yield snapshot


def _held_by(x: Any) -> list[Any]:
    if inspect.ismethod(x):
        return [x.__self__]
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    if inspect.isfunction(x):
        named = [x.__globals__.get(name) for name in x.__code__.co_names]
        for cell in x.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                named.append(cell.cell_contents)
        return [*_models_among([*named, *(x.__defaults__ or ())])]
    is_instance = hasattr(x, "__dict__") and not inspect.ismodule(x) and not inspect.isclass(x)
    return [vars(x)] if is_instance else []


def _models_among(values: list[Any]) -> Iterator[Any]:
    """The modules and generators among a function's variables. The rest is not restored."""
    for value in values:
        items = value.values() if isinstance(value, dict) else [value]
        for x in value if isinstance(value, list | tuple) else items:
            if isinstance(x, Module | torch.Generator):
                yield x


def _is_dense(x: Any) -> bool:
    plain = type(x) in (Tensor, Parameter) and x.layout == torch.strided
    return plain and not (x.is_nested or x.is_meta or x.is_quantized)


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _restore_view(x: Tensor, was: Tensor) -> None:
    """After `resize_`, or an assignment to `data`."""
    if x.untyped_storage() is not was.untyped_storage() or x.shape != was.shape:
        x.data = was


def _refill(container: Any, items: list[Any]) -> None:
    """Writes only what changed: some containers are read-only, and a module's must stay full."""
    if isinstance(container, dict):
        saved = dict(items)
        for key in [key for key in container if key not in saved]:
            del container[key]
        for key, value in items:
            if key not in container or container[key] is not value:
                container[key] = value
    elif [*map(id, container)] != [*map(id, items)]:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
