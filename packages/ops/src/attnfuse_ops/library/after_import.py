"""Extends a module that is slow to import, once somebody else has imported it."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_after(trigger: str, follower: str) -> None:
    """Imports the module `follower` as soon as the module `trigger` is there."""
    if trigger in sys.modules:
        importlib.import_module(follower)
    else:
        sys.meta_path.insert(0, _Watcher(trigger, follower))


class _Watcher:
    """Finds nothing itself. It adds a last step to the loader that the other finders give."""

    def __init__(self, trigger: str, follower: str) -> None:
        self.trigger, self.follower, self.searching = trigger, follower, False

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self.trigger or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            self.loader: Any = spec.loader
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        importlib.import_module(self.follower)
