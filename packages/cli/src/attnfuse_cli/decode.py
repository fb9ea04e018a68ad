"""Time a transformers model's decoding on attnfuse and its cache, against sdpa and theirs."""

import argparse
import inspect
import json
from typing import Any

import rich
import torch
from rich.markup import escape
from rich.table import Table

from attnfuse_cli.benchmark.generation import BASELINE, STEPS_A_TURN, time_decoding
from attnfuse_cli.benchmark.measure import WrongResult
from attnfuse_cli.common import DTYPES, CommandError, positive, progress
from attnfuse_cli.models import blaming_positions, check_room, find_device, load_model, positions_of

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", default=_MODEL, help="a hub name or a folder")
    add("--batch", type=positive, default=1, help="sequences (default: 1)")
    add("--context", type=positive, default=4096, help="tokens already cached (default: 4096)")
    add("--turns", type=positive, default=4, help="of 8 steps, for each contender (default: 4)")
    add("--compile", action="store_true", help="also compile the model for each fixed cache")
    add("--dtype", choices=DTYPES, default="float32", help="default: float32")
    add("--device", default="cpu", help="default: cpu")


def run(args: argparse.Namespace) -> None:
    device = find_device(args.device)
    with progress() as bar:
        task = bar.add_task("Decoding", total=args.turns)
        model = load_model(args.model, "sdpa", DTYPES[args.dtype]).eval()
        is_text = model.main_input_name == "input_ids"
        if model.config.is_encoder_decoder or not (is_text and model.can_generate()):
            raise CommandError(f"{args.model} is not a decoder-only language model")
        tokens, flags = args.context + args.turns * STEPS_A_TURN, "--context or --turns"
        with blaming_positions(model, tokens, flags):
            _try_position(model, tokens - 1)
        check_room(model.to(device), args.batch, tokens)
        sizes = args.batch, args.context, args.turns, args.compile
        try:
            with blaming_positions(model, tokens, flags):  # Not every model reads `position_ids`.
                timings = time_decoding(model, *sizes, lambda: bar.advance(task))
        except WrongResult as error:
            raise CommandError(f"can't time {args.model} at this context: {error}") from error

    if args.json:
        settings = {x: getattr(args, x) for x in ("model", "batch", "context", "dtype", "device")}
        runs = [{"name": name, **timing._asdict()} for name, timing in timings.items()]
        print(json.dumps({**settings, "threads": torch.get_num_threads(), "runs": runs}, indent=2))
        return
    shape = f"batch {args.batch}, {args.context} tokens cached, {args.dtype}, {args.device}"
    table = Table("", title=escape(f"{args.model}: {shape}"), box=None)
    for heading in ("median step", "speed-up", "max diff"):
        table.add_column(heading, justify="right")
    for name, (seconds, difference) in timings.items():
        speed_up = timings[BASELINE].seconds / seconds
        table.add_row(name, f"{seconds * 1e3:.1f} ms", f"{speed_up:.2f}x", f"{difference:.1e}")
    rich.print(table)


@torch.no_grad()
def _try_position(model: Any, position: int) -> None:
    """Fails before a long prefill, and on the CPU, where a bad index can be caught."""
    limit = positions_of(model)
    takes_ids = "position_ids" in inspect.signature(model.forward).parameters
    if limit is not None and position >= limit and takes_ids:
        model(torch.tensor([[0]]), position_ids=torch.tensor([[position]]), use_cache=False)
