"""Lets `import flash_attn` find these adapters, in one process. No package of that name exists."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterator
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, NamespaceLoader
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import Any

VERSION = "2.8.3"
"""The release of flash-attn whose interface this is. Callers choose their arguments by it."""

# Each distribution's version, and then its top-level modules.
_DISTRIBUTIONS = {
    "flash_attn": (VERSION, "flash_attn"),
    "flash_attn_3": ("3.0.0", "flash_attn_3", "flash_attn_interface"),
}
# The module of this package that answers for each name.
_HOMES = {
    "flash_attn": ".",
    "flash_attn.bert_padding": ".bert_padding",
    "flash_attn.flash_attn_interface": ".flash_attn_interface",
    "flash_attn.layers": ".layers",
    "flash_attn.layers.rotary": ".layers.rotary",
    "flash_attn.ops": ".ops",
    "flash_attn.ops.triton": ".ops.triton",
    "flash_attn.ops.triton.rotary": ".ops.triton.rotary",
    "flash_attn_3": ".flash_attn_3",
    "flash_attn_3.flash_attn_interface": ".flash_attn_3",
    "flash_attn_interface": ".flash_attn_3",
}
_PACKAGES = {name.rpartition(".")[0] for name in _HOMES if "." in name}
_CUTE = "flash_attn.cute"  # flash-attn-4, a distribution of its own inside flash-attn's folder


def stand_in() -> None:
    """Makes this process find attnfuse's adapters wherever it looks for flash-attn 2 or 3.

    From now on, `import flash_attn`, `import flash_attn_interface`, `importlib.util.find_spec` and
    `importlib.metadata` find them, ahead of any installed flash-attn. An installed
    `flash_attn.cute` stays importable. Importing a module that attnfuse lacks raises an
    `ImportError` that says so. Call this before importing a library that checks for flash-attn.

    Raises:
        RuntimeError: If the real flash-attn has been imported already.
    """
    if _FINDER in sys.meta_path:
        return
    module = sys.modules.get("flash_attn")
    # With only flash-attn-4 installed, `flash_attn` is an empty namespace that we can fill.
    if module is not None and not isinstance(module.__loader__, NamespaceLoader):
        raise RuntimeError(
            f"stand_in() must come before flash_attn is imported, but found {module}"
        )
    sys.meta_path.insert(0, _FINDER)
    if module is not None:
        importlib.reload(module)


class _Finder(DistributionFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name in _HOMES:
            return ModuleSpec(name, self, origin="attnfuse", is_package=name in _PACKAGES)
        if name.rpartition(".")[0] not in _PACKAGES:
            return None
        if name == _CUTE and (spec := self._installed_cute()) is not None:
            return spec
        if not _is_importing():
            return None
        root = name.partition(".")[0]
        known = ", ".join(x for x in _HOMES if x.startswith(f"{root}.") and x not in _PACKAGES)
        advice = "Install flash-attn-4 for it" if name == _CUTE else f"It has {known}"
        raise ModuleNotFoundError(
            f"No module named {name!r}: attnfuse stands in for {root} here, and lacks that "
            f"module. {advice}",
            name=name,
        )

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(_HOMES[module.__name__], __package__)
        vars(module).update(inspect.getmembers(home, inspect.isfunction))
        vars(module).update(inspect.getmembers(home, inspect.isclass))
        module.__file__ = home.__file__
        for version, *modules in _DISTRIBUTIONS.values():
            if module.__name__ in modules:
                vars(module)["__version__"] = version
        if module.__name__ == "flash_attn":
            importlib.import_module("flash_attn.flash_attn_interface")

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> Iterator[Distribution]:
        wanted = None if context is None else context.name
        for name in _DISTRIBUTIONS:
            if wanted is None or re.sub(r"[-_.]+", "_", wanted.lower()) == name:
                yield _Distribution(name)

    def _installed_cute(self) -> ModuleSpec | None:
        """Our `flash_attn` has no folders, so this names those that an installed one would have."""
        folders = [os.path.join(entry, "flash_attn") for entry in sys.path]
        specs = (x.find_spec(_CUTE, folders) for x in sys.meta_path if x is not self)
        return next(filter(None, specs), None)


def _is_importing() -> bool:
    """Whether an import asks. `importlib.util.find_spec` does too, and must get None, not an error.

    The finder protocol does not tell them apart, so this finds the nearer one among the callers.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "importlib.util":
        if frame.f_code.co_name == "_find_and_load":
            return True
        frame = frame.f_back
    return False


class _Distribution(Distribution):
    def __init__(self, name: str) -> None:
        version, *modules = _DISTRIBUTIONS[name]
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        fields.append("Summary: attnfuse, standing in for flash-attn")
        self._texts = {"METADATA": "\n".join(fields), "top_level.txt": "\n".join(modules)}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent.parent / path


_FINDER = _Finder()
