"""What the rewriter tells its user."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.fx import Node


class Refusal(Exception):
    """A site must be left as it is. The message is the reason that its report gives."""


@dataclass(frozen=True)
class Site:
    """One attention in a graph: its `file:line`, and what it does or why it was left alone."""

    source: str
    features: tuple[str, ...] = ()
    reason: str | None = None

    @property
    def fused(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        if not self.fused:
            return f"{self.source}: left, because {self.reason}"
        return f"{self.source}: fused ({', '.join(self.features) or 'plain'})"


@dataclass(frozen=True)
class Report:
    """Every attention found, in the order of the graph."""

    sites: tuple[Site, ...]

    def __str__(self) -> str:
        fused = sum(site.fused for site in self.sites)
        lines = [f"fused {fused} of {len(self.sites)} attention sites", *map(str, self.sites)]
        return "\n  ".join(lines)


def source_of(node: Node) -> str:
    """The innermost line that made the node, torch's wrappers and ours aside."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    wrappers = {Path(torch.__file__).parent, Path(__file__).parent}
    frames = [frame for frame in frames if wrappers.isdisjoint(Path(frame[0]).parents)] or frames
    return ":".join(frames[-1]) if frames else f"<graph>:{node.name}"
