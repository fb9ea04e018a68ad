"""Makes `attnfuse.hf.cache` another name for `attnfuse_hf.cache`, and so on.

Programs import these names, and pickles store them, so a row is never taken out.
"""

import importlib
import importlib.util
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

_HOMES = {
    "benchmark": "attnfuse_cli.benchmark",
    "cli": "attnfuse_cli",
    "distributed": "attnfuse_distributed",
    "drop_in": "attnfuse_ops.calls.drop_in",
    "flash_attn": "attnfuse_flash",
    "functional": "attnfuse_ops.calls.functional",
    "hf": "attnfuse_hf",
    "te": "attnfuse_te",
}


class Aliases(MetaPathFinder, Loader):
    """Both names give the same module object, so its classes and its ops exist only once."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        home = _home_of(name)
        return ModuleSpec(name, self) if home and importlib.util.find_spec(home) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_home_of(module.__name__))

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        run = f"runpy.run_module({_home_of(name)!r}, run_name='__main__', alter_sys=True)"
        return compile(f"import runpy; {run}", name, "exec")


def _home_of(name: str) -> str:
    """The module's real name, or "" if it is no alias."""
    match name.split("."):
        case ["attnfuse", part, *rest] if part in _HOMES:
            return ".".join([_HOMES[part], *rest])
    return ""
