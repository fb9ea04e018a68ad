"""Lets `import flash_attn` find these adapters, in one process. No package of that name exists."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterator
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import Any

VERSION = "2.8.3"
"""The release of flash-attn whose interface this is. Callers choose their arguments by it."""

_PACKAGES = ("flash_attn", "flash_attn.layers")
_MODULES = (
    "flash_attn.bert_padding",
    "flash_attn.flash_attn_interface",
    "flash_attn.layers.rotary",
)


def stand_in() -> None:
    """From now on, `import flash_attn` and `importlib.metadata` find attnfuse's adapters.

    They take precedence over an installed flash-attn. Call this before importing a library that
    checks for it.
    """
    if _FINDER in sys.meta_path:
        return
    if (module := sys.modules.get("flash_attn")) is not None:
        raise RuntimeError(
            f"stand_in() must come before flash_attn is imported, but found {module}"
        )
    sys.meta_path.insert(0, _FINDER)


class _Finder(DistributionFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name not in (*_PACKAGES, *_MODULES):
            return None
        return ModuleSpec(name, self, origin="attnfuse", is_package=name in _PACKAGES)

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(module.__name__.replace("flash_attn", __package__, 1))
        vars(module).update(inspect.getmembers(home, inspect.isfunction))
        module.__file__ = home.__file__
        if module.__name__ == "flash_attn":
            vars(module)["__version__"] = VERSION
            importlib.import_module("flash_attn.flash_attn_interface")

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> Iterator[Distribution]:
        name = None if context is None else context.name
        if name is None or re.fullmatch(r"flash[-_.]+attn", name.lower()):
            yield _Distribution()


class _Distribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        fields = ["Metadata-Version: 2.1", "Name: flash_attn", f"Version: {VERSION}"]
        fields.append("Summary: attnfuse, standing in for flash-attn")
        return {"METADATA": "\n".join(fields), "top_level.txt": "flash_attn"}.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent.parent / path


_FINDER = _Finder()
