"""Notices changes to a model between calls: to its attributes, and to what its tensors hold."""

import contextlib
import inspect
import itertools
import operator
import threading
import weakref
from collections.abc import Collection, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module

from attnfuse_inductor import torch_private
from attnfuse_inductor.tokens.tracing import PLAIN_VALUES

Path = tuple[Any, ...]

# Beyond these, what a module holds is data, such as a tokenizer's tables, and not a setting.
_MOST_ITEMS, _MOST_OBJECTS_DEEP = 1024, 2
_SAMPLES = 256


class Attributes:
    """All that a model holds now: modules, hooks, flags, numbers, configurations and tensors.

    Attributes:
        settings: What a trace could depend on. Of a tensor, that is all but its values.
    """

    def __init__(self, model: Module) -> None:
        self.settings: dict[Path, Any] = {}
        self.objects: dict[Path, Any] = {}
        self._first_paths: dict[int, Path] = {}
        self._containers: list[Collection[Any]] = []  # live views
        self._add((), model, 0)
        self._contents = self._current_contents()

    def are_current(self) -> bool:
        """Whether every attribute is still the same object."""
        now = self._current_contents()
        return len(now) == len(self._contents) and all(map(operator.is_, now, self._contents))

    def path_of(self, x: Tensor) -> Path | None:
        return self._first_paths.get(id(x))

    def forget_tensors(self) -> None:
        """Lets go of the model's weights. Settings that go by identity keep their objects."""
        by_identity = {path for path, x in self.settings.items() if isinstance(x, tuple)}
        self.objects = {
            path: x
            for path, x in self.objects.items()
            if path in by_identity and not isinstance(x, Tensor | Module)
        }
        self._containers, self._contents = [], []

    def _current_contents(self) -> list[Any]:
        return [*itertools.chain.from_iterable(self._containers)]

    def _add(self, path: Path, x: Any, depth: int) -> None:
        self.objects[path] = x
        if isinstance(x, PLAIN_VALUES):
            self.settings[path] = type(x), repr(x)
        elif not isinstance(x, tuple) and self._first_paths.setdefault(id(x), path) != path:
            self.settings[path] = "the same as", self._first_paths[id(x)]
        elif isinstance(x, Tensor):
            self.settings[path] = type(x), x.shape, x.dtype, x.device
        elif (parts := _parts_of(x, depth)) is None:
            self.settings[path] = type(x), id(x)
        else:
            self.settings[path] = type(x)
            is_dict = isinstance(parts, dict)
            self._containers.append(parts.values() if is_dict else parts)
            depth = 0 if isinstance(x, Module) else depth + (parts is not x)
            for key, part in parts.items() if is_dict else enumerate(parts):
                if not (isinstance(x, Module) and key in torch_private.IDLE_IN_FORWARD):
                    self._add((*path, key), part, depth)


def _parts_of(x: Any, depth: int) -> Any:
    if isinstance(x, Module):
        return vars(x)
    if isinstance(x, dict | list | tuple | set):
        is_setting = len(x) <= _MOST_ITEMS
        items = x.values() if isinstance(x, dict) else x
        return x if is_setting or isinstance(next(iter(items)), Module | Tensor) else None
    is_instance = hasattr(x, "__dict__") and not (callable(x) or inspect.ismodule(x))
    return vars(x) if is_instance and depth < _MOST_OBJECTS_DEEP else None


class Weights:
    """Notices any write to some tensors, without reading them.

    Version counters miss writes through `.data`, and inference tensors have none. So each storage
    is marked copy-on-write, with no other owner: the first write removes the mark, and copies
    nothing. Memory that others can reach, as that of a mapped file or of NumPy, is sampled instead.
    """

    _all: ClassVar[weakref.WeakSet["Weights"]] = weakref.WeakSet()
    _lock = threading.Lock()

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = [x for x in tensors if x.layout == torch.strided and x.numel()]
        self._aliases = [x.detach() for x in self._tensors]
        self._counted = [x for x in self._tensors if not x.is_inference()]
        self._versions = torch_private.versions_of(self._counted)
        self._storages = {id(x.untyped_storage()) for x in self._aliases}
        self._is_stale = False
        with self._lock:
            unmarked = itertools.filterfalse(torch_private.is_copy_on_write, self._aliases)
            # Marking a storage again would hide a write from the others who watch it.
            written = {id(x.untyped_storage()) for x in [*unmarked] if _try_to_mark(x)}
            for other in self._all:
                other._is_stale |= not written.isdisjoint(other._storages)
            self._all.add(self)
        self._marked: list[Tensor] = []
        self._sampled: dict[Any, list[Tensor]] = {}
        for x in self._aliases:
            if torch_private.is_copy_on_write(x):
                self._marked.append(x)
            else:
                self._sampled.setdefault((x.dtype, x.device), []).append(_sample_of(x))
        self._samples = [torch.cat(views) for views in self._sampled.values()]

    def are_unchanged(self) -> bool:
        samples = map(torch.cat, self._sampled.values())
        return (
            not self._unmarked()
            and not self._is_stale
            and all(map(Tensor.is_set_to, self._tensors, self._aliases))
            and self._versions == torch_private.versions_of(self._counted)
            and all(map(torch.equal, samples, self._samples))
        )

    def forget_reads(self) -> None:
        """After a step of our own. Some kernels ask for write access, and only read."""
        for x in self._unmarked():
            torch_private.mark_copy_on_write(x)

    def _unmarked(self) -> list[Tensor]:
        return [*itertools.filterfalse(torch_private.is_copy_on_write, self._marked)]


def _try_to_mark(x: Tensor) -> bool:
    if x.untyped_storage().resizable():  # Lending it to NumPy ends that.
        with contextlib.suppress(RuntimeError):  # torch did not allocate it in the plain way.
            torch_private.mark_copy_on_write(x)
    return torch_private.is_copy_on_write(x)


def _sample_of(x: Tensor) -> Tensor:
    """A view of elements that are spread over the tensor's memory."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    step = span // _SAMPLES | 1  # An odd step doesn't stay in one column.
    return x.as_strided([(span - 1) // step + 1], [step])
