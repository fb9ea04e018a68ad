"""Writes support.md from what each backend says when `attnfuse explain` forces it."""

import argparse
import contextlib
import io
from pathlib import Path

import attnfuse_cli as cli

CUDNN = "9.24"
TARGETS = {
    "`cpu`": "--backend cpu --device cpu",
    "`sdpa`, CPU": "--backend sdpa --device cpu",
    "`sdpa`, sm90": "--backend sdpa --arch sm90",
    "`triton`, sm90": "--backend triton --arch sm90",
    **{
        f"`cudnn`, {arch}": f"--backend cudnn --arch {arch} --cudnn {CUDNN}"
        for arch in ("sm80", "sm90", "sm100")
    },
}
VARIANTS = {
    "Plain": "",
    "float32": "--dtype float32",
    "float16": "--dtype float16",
    "Causal": "--causal",
    "Window": "--window 255 0",
    "Grouped heads": "--kv-heads 2",
    "Head dim 256": "--head-dim 256",
    "Head dims 192 and 128": "--head-dim 192 --v-head-dim 128",
    "Head dims 576 and 512": "--head-dim 576 --v-head-dim 512",
    "Softcap": "--softcap 30",
    "Sinks": "--sinks",
    "ALiBi": "--alibi --causal",
    "Bias": "--bias",
    "Boolean mask": "--mask",
    "`SparseMask`": "--sparse",
    "Lengths": "--lengths",
    "Packed": "--layout thd",
    "Paged": "--page-size 16",
    "Paged, one query": "--page-size 16 --q-len 1",
    "int8 keys and values": "--int8",
    "Dropout of 0.1": "--dropout 0.1",
    "`return_lse`": "--lse",
    "Deterministic": "--deterministic",
}

INTRODUCTION = f"""\
# Support matrix

Each cell is a backend's own answer for one variant: in bfloat16, with 1,024 tokens and head dim 128
unless the row says otherwise, and with cuDNN {CUDNN}. "Yes" covers training too. A number points
to the reason for a refusal. `reference` takes everything, and the [README](../README.md#limits)
says which paths have run on hardware.

For any other combination, ask `attnfuse explain --arch sm90 --softcap 30 --training`.
`tools/bazel run //tools/manual:support_matrix -- docs/support.md` rewrites this page.
"""


def page() -> str:
    reasons: list[str] = []

    def cell(flags: str) -> str:
        for verdict, mode in (("No", ""), ("Inference", "--training")):
            if reason := _refusal(f"{flags} {mode}"):
                if reason not in reasons:
                    reasons.append(reason)
                return f"{verdict} <sup>{reasons.index(reason) + 1}</sup>"
        return "Yes"

    rows = [["", *TARGETS], ["---"] * (len(TARGETS) + 1)]
    for name, variant in VARIANTS.items():
        rows.append([name, *(cell(f"{target} {variant}") for target in TARGETS.values())])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    notes = "".join(f"{n}. {reason}\n" for n, reason in enumerate(reasons, start=1))
    return f"{INTRODUCTION}\n{table}\n## Reasons\n\n{notes}"


def _refusal(flags: str) -> str | None:
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as why,
    ):
        refused = cli.main(["explain", *flags.split()])
    return why.getvalue().split(" refuses: ")[-1].strip() if refused else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.parse_args().file.write_text(page())
