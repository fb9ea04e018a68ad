"""What a pass does to a module, in a form that can be undone.

A change is kept on its module, so it is copied and pickled with it, and `restore` finds it however
the model has been wrapped since. So a change must be picklable, and hold no closure.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import nn

_CHANGES = "_attnfuse_changes"


class Change(ABC):
    @abstractmethod
    def apply(self, module: nn.Module) -> None: ...

    @abstractmethod
    def undo(self, module: nn.Module) -> None: ...


def make_change(module: nn.Module, change: Change) -> None:
    change.apply(module)
    vars(module).setdefault(_CHANGES, []).append(change)


def changes_of(module: nn.Module) -> list[Change]:
    return vars(module).get(_CHANGES, [])


def undo_changes(module: nn.Module) -> None:
    for change in reversed(vars(module).pop(_CHANGES, ())):
        change.undo(module)


class MethodWrapper(Change):
    """Stands in for a method of one module, whose class and hooks stay as they are."""

    method = "forward"

    @abstractmethod
    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Runs in the method's place. `self.inner` is the method as it was."""

    def apply(self, module: nn.Module) -> None:
        self.module, self.is_undone = module, False
        self.displaced = vars(module).get(self.method)  # another wrapper, ours or a library's
        vars(module)[self.method] = self

    def undo(self, module: nn.Module) -> None:
        self.is_undone = True  # If a library has wrapped this since, it stays, and does nothing.
        if vars(module).get(self.method) is self:
            del vars(module)[self.method]
            if self.displaced is not None:
                vars(module)[self.method] = self.displaced

    def inner(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.displaced is not None:
            return self.displaced(*args, **kwargs)
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs) if self.is_undone else self.call(*args, **kwargs)

    # Libraries read a method's signature and name, to tell what to pass it.

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.displaced or getattr(type(self.module), self.method).__get__(self.module)

    @property
    def __name__(self) -> str:
        return self.method

    @property
    def __code__(self) -> Any:
        return inspect.unwrap(self).__code__
