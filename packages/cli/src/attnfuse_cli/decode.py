"""Time a transformers model's decoding on attnfuse and its cache, against sdpa and theirs."""

import argparse
import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import rich
import torch
from rich.markup import escape
from rich.table import Table

from attnfuse_cli.benchmark.generation import BASELINE, STEPS_PER_TURN, time_decoding
from attnfuse_cli.benchmark.measure import WrongResult
from attnfuse_cli.benchmark.serving import STEP_TOKENS, mixed_prompts, time_serving
from attnfuse_cli.common import DTYPES, CommandError, positive, progress
from attnfuse_cli.models import blaming_positions, check_room, find_device, load_model, positions_of
from attnfuse_hf.versions import require_transformers

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STORAGES = ("bfloat16", "float16", "int8", "float8_e4m3fn")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", default=_MODEL, help="a hub name or a folder")
    add("--batch", type=positive, default=1, help="sequences (default: 1)")
    add("--context", type=positive, default=4096, help="tokens already cached (default: 4096)")
    add("--turns", type=positive, default=4, help="of 8 steps, for each contender (default: 4)")
    add("--compile", action="store_true", help="also compile the model for each fixed cache")
    add("--storage", nargs="+", choices=_STORAGES, default=[], help="also keep our cache in these")
    add(
        "--incremental",
        action="store_true",
        help="also run it with no cache: as it is, which is slow, and in attnfuse.incremental",
    )
    add("--window", type=positive, help="give the model this sliding window")
    add("--layers", type=positive, help="run only the model's first layers")
    add(
        "--requests",
        type=positive,
        help="time generate_batch instead, on so many prompts of up to --context tokens",
    )
    add("--dtype", choices=DTYPES, default="float32", help="default: float32")
    add("--device", default="cpu", help="default: cpu")


def run(args: argparse.Namespace) -> None:
    try:
        require_transformers()
    except ImportError as error:
        raise CommandError(str(error)) from error
    device = find_device(args.device)
    if args.requests and (args.batch > 1 or args.compile or args.storage or args.incremental):
        raise CommandError(
            "--requests can't be combined with --batch, --compile, --storage or --incremental"
        )
    if args.dtype != "float32" and (wide := DTYPES.keys() & args.storage):
        raise CommandError(f"--storage {min(wide)} needs --dtype float32")
    measure, tabulate = (_serving, _serving_table) if args.requests else (_steps, _steps_table)
    with progress() as bar:
        task = bar.add_task("Decoding", total=2 * len(STEP_TOKENS) if args.requests else args.turns)
        edit = functools.partial(_edited, layers=args.layers, window=args.window)
        model = load_model(args.model, "sdpa", DTYPES[args.dtype], edit).eval()
        is_text = model.main_input_name == "input_ids"
        if model.config.is_encoder_decoder or not (is_text and model.can_generate()):
            raise CommandError(f"{args.model} is not a decoder-only language model")
        tokens, flags = args.context + args.turns * STEPS_PER_TURN, "--context or --turns"
        with blaming_positions(model, tokens, flags):
            _try_position(model, tokens - 1)
        check_room(model.to(device), args.requests or args.batch, tokens)
        try:
            with blaming_positions(model, tokens, flags):  # Not every model reads `position_ids`.
                results = measure(model, args, lambda: bar.advance(task))
        except WrongResult as error:
            raise CommandError(f"can't time {args.model} at this context: {error}") from error

    if args.json:
        names = "model", "batch", "context", "dtype", "device", "layers", "window", "requests"
        settings = {name: getattr(args, name) for name in names}
        runs = [{"name": name, **result._asdict()} for name, result in results.items()]
        print(json.dumps({**settings, "threads": torch.get_num_threads(), "runs": runs}, indent=2))
    else:
        rich.print(tabulate(results, args))


def _steps(model: Any, args: argparse.Namespace, advance: Callable[[], None]) -> dict[str, Any]:
    storages = [getattr(torch, name) for name in args.storage]
    sizes = args.batch, args.context, args.turns
    return time_decoding(model, *sizes, args.compile, storages, args.incremental, advance)


def _serving(model: Any, args: argparse.Namespace, advance: Callable[[], None]) -> dict[str, Any]:
    prompts = mixed_prompts(model, args.requests, args.context)
    return time_serving(model, prompts, args.turns * STEPS_PER_TURN, advance)


def _steps_table(timings: dict[str, Any], args: argparse.Namespace) -> Table:
    shape = f"batch {args.batch}, {args.context} tokens cached"
    table = _table(args, shape, "median step", "speed-up", "max diff", "cache")
    for name, (seconds, difference, size) in timings.items():
        speed_up = timings[BASELINE].seconds / seconds
        cells = f"{seconds * 1e3:.1f} ms", f"{speed_up:.2f}x", f"{difference:.1e}"
        table.add_row(name, *cells, f"{size / 2**20:.1f} MiB")
    return table


def _serving_table(throughputs: dict[str, Any], args: argparse.Namespace) -> Table:
    shape = f"{args.requests} prompts of up to {args.context} tokens"
    table = _table(args, shape, "tokens a second", "against sdpa's best", "same answers")
    best = min(x.seconds for name, x in throughputs.items() if name.startswith("sdpa"))
    for name, (seconds, rate, same) in throughputs.items():
        table.add_row(name, f"{rate:.0f}", f"{best / seconds:.2f}x", f"{same} of {args.requests}")
    return table


def _table(args: argparse.Namespace, shape: str, *headings: str) -> Table:
    edits = [f"{name} {size}" for name in ("layers", "window") if (size := getattr(args, name))]
    title = f"{args.model}: {', '.join([*edits, shape, args.dtype, args.device])}"
    table = Table("", title=escape(title), box=None)
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def _edited(config: Any, layers: int | None, window: int | None) -> Any:
    """Its answers may then be nonsense, but they take as long as good ones."""
    import transformers

    if window and config.model_type == "llama":  # Mistral is Llama with a window.
        fields = {name: x for name, x in config.to_dict().items() if name != "model_type"}
        config = transformers.MistralConfig(**fields)
    text = config.get_text_config()
    if layers:
        if layers > text.num_hidden_layers:
            raise CommandError(f"--layers must be at most {text.num_hidden_layers}, got {layers}")
        text.num_hidden_layers = layers
        if getattr(text, "layer_types", None):
            text.layer_types = text.layer_types[:layers]
    if window:
        kinds = getattr(text, "layer_types", None) or ["sliding_attention"]
        if not hasattr(text, "sliding_window") or "sliding_attention" not in kinds:
            raise CommandError("--window needs a Llama, or a model with sliding layers")
        text.sliding_window = window
    return config


@torch.no_grad()
def _try_position(model: Any, position: int) -> None:
    """Fails before a long prefill, and on the CPU, where a bad index can be caught."""
    limit = positions_of(model)
    takes_ids = "position_ids" in inspect.signature(model.forward).parameters
    if limit is not None and position >= limit and takes_ids:
        model(torch.tensor([[0]]), position_ids=torch.tensor([[position]]), use_cache=False)
