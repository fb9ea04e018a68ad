"""Run a transformers model as it is, activated, optimized, and compiled by torch and by us."""

import argparse
import contextlib
import dataclasses
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import rich
import torch
from rich.markup import escape
from rich.table import Table
from torch import Tensor

import attnfuse_inductor
from attnfuse_cli.benchmark.timing import latency, peak_bytes, take_turns
from attnfuse_cli.common import DTYPES, CommandError, first_line, is_too_large, positive, progress
from attnfuse_cli.models import (
    blaming_positions,
    check_room,
    find_device,
    load_model,
    positions_of,
    sharing_weights,
)
from attnfuse_cli.samples import has_length, sample_inputs
from attnfuse_cli.torch_private import fused_sdpa_kernels
from attnfuse_inductor import backend
from attnfuse_ops import activate, kernels_in_profile
from attnfuse_optimize import optimize

T = TypeVar("T")

_STOCK, _ACTIVATED, _OPTIMIZED = "SDPA", "SDPA, activate()", "optimize()"
_UNCOMPILED = _STOCK, _ACTIVATED, _OPTIMIZED


class _Default(int):
    """Marks a flag's default, which may be lowered to the model's limit."""


@dataclasses.dataclass
class RunResult:
    name: str
    seconds: float
    sites_fused: int
    max_difference: float
    peak_bytes: int
    # Each is {"backend": ..., "kernel": ...}; on a CPU, the kernel is an instruction set.
    kernels: list[dict[str, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", default="google-t5/t5-small", help="a hub name or a folder")
    add("--batch", type=positive, default=1, help="sequences (default: 1)")
    add(
        "--length",
        type=positive,
        default=_Default(512),
        help="tokens, or frames of speech (default: 512)",
    )
    add("--dtype", choices=DTYPES, default="float32", help="default: float32")
    add("--device", default="cpu", help="default: cpu")
    add("--encoder", action="store_true", help="run only the encoder of an encoder-decoder")
    add("--sdpa", action="store_true", help="also compile the model as written for torch's SDPA")
    add("--no-compile", action="store_true", help="leave out the runs that compile")
    add("--generate", type=positive, metavar="TOKENS", help="time generating these, uncompiled")
    add("--rounds", type=positive, default=3, help="turns that each run takes (default: 3)")


@torch.no_grad()
def run(args: argparse.Namespace) -> None:
    device = find_device(args.device)
    compiles = not (args.no_compile or args.generate)
    if args.sdpa and not compiles:
        raise CommandError("--sdpa compiles, so it excludes --no-compile and --generate")
    with progress() as bar:
        task = bar.add_task("", total=None)

        def announce(step: str) -> None:
            bar.update(task, description=step)
            bar.console.print(f"{step}...", markup=False, highlight=False)

        model = _load(args, "eager", device)
        inputs = _inputs(model, args)
        expected = _first_result(model, inputs, args)
        stock = _load(args, None, device)
        models = {"eager": model, _STOCK: stock, _ACTIVATED: stock}
        models[_OPTIMIZED] = sharing_weights(stock)
        changes = optimize(models[_OPTIMIZED])
        report = None
        if compiles:
            announce("Finding attention")
            report = attnfuse_inductor.report(model, **inputs)
            models["torch.compile"] = torch.compile(model)
            if args.sdpa:
                models["torch.compile, SDPA"] = torch.compile(stock)
            models["attnfuse"] = torch.compile(model, backend=backend)
        calls = {name: _call(each, inputs, args.generate) for name, each in models.items()}

        differences = {"eager": 0.0}
        for name in list(calls)[1:]:
            announce(f"{'Running' if name in _UNCOMPILED else 'Compiling'}: {name}")
            differences[name] = (_in_mode_of(name, calls[name]) - expected).abs().max().item()
        announce("Timing")
        turns = {
            name: partial(_in_mode_of, name, latency, call, device) for name, call in calls.items()
        }
        seconds = take_turns(turns, args.rounds)
        runs = [
            _in_mode_of(x, _profile, x, calls[x], device, seconds[x], differences[x]) for x in calls
        ]

    if args.json:
        settings = {x: getattr(args, x) for x in ("model", "batch", "length", "dtype", "device")}
        results = {"inputs": _shapes(inputs), "runs": [*map(dataclasses.asdict, runs)]}
        if report is not None:
            sites = [{**dataclasses.asdict(site), "fused": site.fused} for site in report.sites]
            results |= {"sites_found": len(sites), "sites": sites}  # type: ignore[dict-item]
        print(json.dumps({**settings, **results}, indent=2))
    else:
        _show(args, inputs, runs, report)
        print(f"\noptimize() on {changes}")


def _in_mode_of(name: str, function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function in the state that the named run needs. Switching is not timed."""
    with activate() if name == _ACTIVATED else contextlib.nullcontext():
        return function(*arguments)


def _load(args: argparse.Namespace, attention: str | None, device: torch.device) -> Any:
    model = load_model(args.model, attention, DTYPES[args.dtype])
    if args.encoder and not model.config.is_encoder_decoder:
        raise CommandError(f"--encoder needs an encoder-decoder model, and {args.model} is not one")
    model.config.use_cache = False
    model = (model.get_encoder() if args.encoder else model).to(device).eval()
    if args.generate and not (model.main_input_name == "input_ids" and model.can_generate()):
        raise CommandError(f"--generate needs a language model, and {args.model} is not one")
    return model


def _inputs(model: Any, args: argparse.Namespace) -> dict[str, Any]:
    limit = positions_of(model) if has_length(model) else None
    if isinstance(args.length, _Default):
        args.length = min(args.length, limit or args.length)
    elif not has_length(model):
        print(f"{args.model} takes inputs of one size, whatever --length says", file=sys.stderr)
    if args.length > (limit or args.length):
        raise CommandError(f"--length must be at most {limit} for {args.model}, got {args.length}")
    check_room(model, args.batch, args.length)
    return sample_inputs(model, args.batch, args.length)


def _first_result(model: Any, inputs: dict[str, Any], args: argparse.Namespace) -> Tensor:
    flags = "--length or --generate" if args.generate else "--length"
    try:
        with blaming_positions(model, args.length + (args.generate or 0), flags):
            return _call(model, inputs, args.generate)()
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        if is_too_large(error):
            raise
        message = f"{args.model} does not run on {_shapes(inputs)}: {first_line(error)}"
        raise CommandError(message) from error


def _call(model: Any, inputs: dict[str, Any], new_tokens: int | None) -> Callable[[], Tensor]:
    """The model's first output, or the logits of each token that it generates."""
    if new_tokens is None:
        return lambda: model(**inputs)[0]
    prompt = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    settings = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "do_sample": False}
    settings |= {"use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    return lambda: torch.stack(model.generate(**prompt, **settings).logits)


def _shapes(inputs: dict[str, Any]) -> dict[str, list[int]]:
    return {name: list(x.shape) for name, x in inputs.items() if isinstance(x, Tensor)}


def _profile(
    name: str, call: Callable[[], Tensor], device: torch.device, seconds: float, difference: float
) -> RunResult:
    """Counts the fused kernels that really ran, whoever put them there."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        call()
    kernels = kernels_in_profile(profile)
    if not kernels:
        kernels = Counter(("torch", name) for name in fused_sdpa_kernels(profile))
    described = [{"backend": backend, "kernel": kernel} for backend, kernel in kernels]
    return RunResult(
        name, seconds, kernels.total(), difference, peak_bytes(profile, device), described
    )


def _show(
    args: argparse.Namespace,
    inputs: dict[str, Any],
    runs: list[RunResult],
    report: attnfuse_inductor.Report | None,
) -> None:
    name, sizes = next(iter(_shapes(inputs).items()))
    what = f"{sizes[1]} tokens" if name == "input_ids" else f"{name} {sizes[1:]}"
    shape = f"batch {args.batch}, {what}, {args.dtype}, {args.device}"
    table = Table("", title=escape(f"{args.model}: {shape}"), box=None)
    for heading in ("time", "speed-up", "sites fused", "max diff", "peak memory"):
        table.add_column(heading, justify="right")
    for each in runs:
        table.add_row(
            each.name,
            f"{each.seconds * 1e3:.1f} ms",
            f"{runs[0].seconds / each.seconds:.2f}x",
            f"{each.sites_fused}" + ("" if report is None else f" of {len(report.sites)}"),
            f"{each.max_difference:.1e}",
            f"{each.peak_bytes / 2**20:.0f} MiB",
        )
    rich.print(table)
    _, stock, activated, optimized, *_ = runs
    if activated.kernels:
        print(f"\nactivate() makes it {stock.seconds / activated.seconds:.2f}x as fast as {_STOCK}")
    else:
        print("\nactivate() can't reach this model, which does not call SDPA")
    print(f"optimize() makes it {stock.seconds / optimized.seconds:.2f}x as fast as {_STOCK}")
    ran = ", ".join(f"{x['backend']} ({x['kernel']})" for x in runs[-1].kernels)
    print(f"attnfuse ran on: {ran or 'no kernel of its own'}")
    for site, count in Counter(() if report is None else report.sites).items():
        print(f"  {count} x", re.sub(r"[^\s(]*site-packages/", "", str(site)))
