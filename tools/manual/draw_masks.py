"""Draws the weights that `attention` gives under each kind of mask, when all scores are equal."""

import argparse
from pathlib import Path
from typing import Any

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure

import attnfuse
from attnfuse_core import as_bhsd, from_bhsd

OFFSETS = torch.tensor([0, 3, 8, 12])
# A title, the number of queries, and the arguments.
PICTURES: list[tuple[str, int, dict[str, Any]]] = [
    ("causal=True", 12, {"causal": True}),
    ("causal=True\nwith fewer queries", 7, {"causal": True}),
    ('causal=True,\nalign="top_left"', 7, {"causal": True, "align": "top_left"}),
    ("window=(3, 0)", 12, {"window": (3, 0)}),
    ("window=(1, 4)", 12, {"window": (1, 4)}),
    (
        "causal=True,\nq_lens=[6], kv_lens=[9]",
        12,
        {"causal": True, "q_lens": torch.tensor([6]), "kv_lens": torch.tensor([9])},
    ),
    (
        'causal=True, layout="thd",\noffsets [0, 3, 8, 12]',
        12,
        {"causal": True, "layout": "thd", "cu_seqlens_q": OFFSETS, "cu_seqlens_kv": OFFSETS},
    ),
    ("causal=True,\nalibi=[0.3]", 12, {"causal": True, "alibi": torch.tensor([0.3])}),
]


def weights(queries: int, arguments: dict[str, Any], keys: int = 12) -> torch.Tensor:
    """Relative to the largest in each row. With v the identity, the output is the weights."""
    layout = arguments.get("layout", "bhsd")
    qkv = torch.zeros(queries, keys), torch.zeros(keys, keys), torch.eye(keys)
    out = attnfuse.attention(*(from_bhsd(x[None, None], layout) for x in qkv), **arguments)
    rows = as_bhsd(out, layout)[0, 0]
    return (rows / rows.amax(dim=1, keepdim=True)).where(rows > 0, torch.nan)


def draw(path: Path) -> None:
    figure = Figure(figsize=(9, 5.4), layout="constrained")
    colours = colormaps["Blues"].with_extremes(bad="0.93")
    for axes, (title, queries, arguments) in zip(figure.subplots(2, 4).flat, PICTURES, strict=True):
        axes.pcolormesh(weights(queries, arguments), cmap=colours, vmin=-0.3, vmax=1.3, ec="white")
        axes.set(aspect="equal", anchor="N", xticks=[], yticks=[], frame_on=False)
        axes.set_title(title, family="monospace", size=9)
        axes.invert_yaxis()
    figure.supxlabel("keys", size=10)
    figure.supylabel("queries", size=10)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    draw(parser.parse_args().file)
