"""What the rewriter tells its user."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.fx import Node

Shapes = tuple[tuple[int | None, ...], ...]

RETURNED = "the scores or probabilities are also returned"


class Refusal(Exception):
    """Code must be left as it is. The message is the reason that its user is given."""

    def __init__(self, reason: str, step: Node | None = None, source: str | None = None) -> None:
        super().__init__(reason)
        self.step = step  # the one at fault
        self.source = source  # or its `file:line`, if it is not in a graph


@contextlib.contextmanager
def blame_on(step: Node) -> Iterator[None]:
    """Attributes to `step` any refusal in the block that names no step yet."""
    try:
        yield
    except Refusal as refusal:
        refusal.step = refusal.step or step
        raise


@dataclass(frozen=True)
class Site:
    """One attention that the rewriter found in a graph.

    Attributes:
        source: The `file:line` of its softmax.
        features: What a fused site does, such as causal masking.
        reason: Why it was left alone, or None if it was fused.
        shapes: Those of q, k and v in the trace, as [batch, heads, tokens, head dim]. For a site
            that could not be read as attention, those of its operands as the code has them.
        backend: The backend that would run it on this machine at those shapes. It is None if the
            site was left, or if a size depends on data.
        fault: For a site that was left, the `file:line` of the step at fault.
    """

    source: str
    features: tuple[str, ...] = ()
    reason: str | None = None
    shapes: Shapes = ()
    backend: str | None = None
    fault: str | None = None

    @property
    def fused(self) -> bool:
        """Whether it was replaced by attnfuse's op."""
        return self.reason is None

    def __str__(self) -> str:
        shapes = ", ".join(f"{x} {[*shape]}" for x, shape in zip("qkv", self.shapes, strict=False))
        if self.fused:
            where = f" on {self.backend}" if self.backend else ""
            verdict = f"fused ({', '.join(self.features) or 'plain'}){where}"
        else:
            verdict = f"left, because {self.reason}"
        return f"{self.source}: {verdict}{f'; {shapes}' if shapes else ''}"


@dataclass(frozen=True)
class Report:
    """What the rewriter found in a graph. Print it to read it.

    Attributes:
        sites: A `Site` for each attention, in the order of the graph.
    """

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
