"""What `optimize` did to a model, and what it left."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple


class Entry(NamedTuple):
    path: str  # as in `named_modules`
    kind: str  # the name of the module's class
    text: str  # what was done, or why nothing was


@dataclass(repr=False)
class OptimizationReport:
    """What `optimize` did to a model. It prints as one line for each group of similar modules.

    Attributes:
        model: The name of the model's class.
        changed, left: An entry for each module that was changed, or left as it was. Each has the
            module's `path`, its class name as `kind`, and as `text` what was done or why not.
    """

    model: str
    changed: list[Entry] = field(default_factory=list)
    left: list[Entry] = field(default_factory=list)

    def __repr__(self) -> str:
        if not self.changed and not self.left:
            return f"{self.model}: found no attention, and changed nothing"
        lines = [f"{self.model}:"]
        for title, entries in (("changed", self.changed), ("left", self.left)):
            groups: dict[tuple[str, str], list[str]] = {}
            for path, kind, text in entries:
                groups.setdefault((kind, text), []).append(path)
            for (kind, text), paths in groups.items():
                lines.append(f"  {title} {_describe(kind, paths)}: {text}")
        return "\n".join(lines)


def _describe(kind: str, paths: list[str]) -> str:
    if len(paths) == 1:
        return f"{kind} ({paths[0]})" if paths[0] else kind
    first, *others = dict.fromkeys(re.sub(r"\b\d+\b", "*", path) for path in paths)
    return f"{len(paths)} x {kind} ({first}{', ...' if others else ''})"
