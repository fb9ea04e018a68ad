"""One run of `optimize`, as its passes see it."""

import functools
from collections.abc import Callable, Iterator

from torch import nn

from attnfuse_optimize.changes import Change, make_change
from attnfuse_optimize.report import Entry, OptimizationReport


class Survey:
    """A pass makes its changes through this, which keeps them for `restore` and the report."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.report = OptimizationReport(type(model).__name__)
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._settled: set[int] = set()

    def unsettled(self) -> Iterator[nn.Module]:
        """The modules that are still open to a pass, parents first."""
        return (module for module in self.model.modules() if id(module) not in self._settled)

    def settle(self, module: nn.Module) -> None:
        """All of the module's own attention is dealt with, so later passes skip it."""
        self._settled.add(id(module))

    def change(self, module: nn.Module, change: Change, what: str) -> None:
        make_change(module, change)
        self.report.changed.append(self._entry(module, what))

    def leave(self, module: nn.Module, why: str) -> None:
        self.report.left.append(self._entry(module, why))

    def leave_later(self, module: nn.Module) -> Callable[[str], None]:
        """`leave`, for a change that learns its reasons as the model runs."""
        return functools.partial(_add_once, self.report.left, self._entry(module, ""))

    def _entry(self, module: nn.Module, text: str) -> Entry:
        return Entry(self._paths[id(module)], type(module).__name__, text)


def _add_once(entries: list[Entry], entry: Entry, text: str) -> None:
    if (entry := entry._replace(text=text)) not in entries:
        entries.append(entry)
