"""Run a transformers model eagerly, with stock torch.compile and with attnfuse, side by side."""

import argparse
import dataclasses
import json
import os
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import rich
import torch
from rich.markup import escape
from rich.table import Table
from torch import Tensor

import attnfuse_inductor
from attnfuse_cli.benchmark.timing import best_times, peak_bytes
from attnfuse_cli.common import DTYPES, CommandError, positive, progress
from attnfuse_cli.models import blaming_positions, check_room, find_device, load_model, positions_of
from attnfuse_cli.torch_private import fused_sdpa_kernels
from attnfuse_inductor import backend
from attnfuse_ops import kernels_in_profile


@dataclasses.dataclass
class Run:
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
    add("--length", type=positive, default=512, help="tokens a sequence (default: 512)")
    add("--dtype", choices=DTYPES, default="float32", help="default: float32")
    add("--device", default="cpu", help="default: cpu")
    add("--encoder", action="store_true", help="run only the encoder of an encoder-decoder")
    add("--sdpa", action="store_true", help="also compile the model as written for torch's SDPA")


@torch.no_grad()
def run(args: argparse.Namespace) -> None:
    device = find_device(args.device)
    with progress() as bar:
        task = bar.add_task("", total=5 + args.sdpa)

        def announce(step: str) -> None:
            bar.update(task, description=step, advance=1)
            bar.console.print(f"{step}...", markup=False, highlight=False)

        model = _load(args, "eager", device)
        inputs = _inputs(model, args, device)
        with blaming_positions(model, args.length, "--length"):
            expected = _first_output(model, inputs)()
        announce("Finding attention")
        report = attnfuse_inductor.report(model, **inputs)

        models = {"eager": model, "torch.compile": torch.compile(model)}
        if args.sdpa:
            models["torch.compile, SDPA"] = torch.compile(_load(args, "sdpa", device))
        models["attnfuse"] = torch.compile(model, backend=backend)
        calls = {name: _first_output(each, inputs) for name, each in models.items()}
        differences = {"eager": 0.0}
        for name in list(calls)[1:]:
            announce(f"Compiling: {name}")
            differences[name] = (calls[name]() - expected).abs().max().item()
        announce("Timing")
        seconds = best_times(calls, device, rounds=3)
        runs = [_profile(x, calls[x], device, seconds[x], differences[x]) for x in calls]

    if args.json:
        settings = {x: getattr(args, x) for x in ("model", "batch", "length", "dtype", "device")}
        sites = [{**dataclasses.asdict(site), "fused": site.fused} for site in report.sites]
        results = {"sites_found": len(sites), "runs": [*map(dataclasses.asdict, runs)]}
        print(json.dumps({**settings, **results, "sites": sites}, indent=2))
    else:
        _show(args, runs, report)


def _load(args: argparse.Namespace, attention: str, device: torch.device) -> Any:
    model = load_model(args.model, attention, DTYPES[args.dtype])
    if args.encoder and not model.config.is_encoder_decoder:
        raise CommandError(f"--encoder needs an encoder-decoder model, and {args.model} is not one")
    model.config.use_cache = False
    return (model.get_encoder() if args.encoder else model).to(device).eval()


def _inputs(model: Any, args: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    if args.length > (limit := positions_of(model) or args.length):
        raise CommandError(f"--length must be at most {limit} for {args.model}, got {args.length}")
    check_room(model, args.batch, args.length)
    config = model.config
    generator = torch.Generator().manual_seed(0)
    shape = (args.batch, args.length)
    tokens = torch.randint(config.get_text_config().vocab_size, shape, generator=generator)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if config.is_encoder_decoder and not args.encoder:
        inputs["decoder_input_ids"] = tokens.clone()
    return {name: x.to(device) for name, x in inputs.items()} | {"use_cache": False}


def _first_output(model: Any, inputs: dict[str, Any]) -> Callable[[], Tensor]:
    return lambda: model(**inputs)[0]


def _profile(
    name: str, call: Callable[[], Tensor], device: torch.device, seconds: float, difference: float
) -> Run:
    """Counts the fused kernels that really ran, whoever put them there."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        call()
    kernels = kernels_in_profile(profile)
    if not kernels:
        kernels = Counter(("torch", name) for name in fused_sdpa_kernels(profile))
    described = [{"backend": backend, "kernel": kernel} for backend, kernel in kernels]
    return Run(name, seconds, kernels.total(), difference, peak_bytes(profile, device), described)


def _show(args: argparse.Namespace, runs: list[Run], report: attnfuse_inductor.Report) -> None:
    shape = f"batch {args.batch}, {args.length} tokens, {args.dtype}, {args.device}"
    table = Table("", title=escape(f"{args.model}: {shape}"), box=None)
    for heading in ("time", "speed-up", "sites fused", "max diff", "peak memory"):
        table.add_column(heading, justify="right")
    for each in runs:
        table.add_row(
            each.name,
            f"{each.seconds * 1e3:.1f} ms",
            f"{runs[0].seconds / each.seconds:.2f}x",
            f"{each.sites_fused} of {len(report.sites)}",
            f"{each.max_difference:.1e}",
            f"{each.peak_bytes / 2**20:.0f} MiB",
        )
    rich.print(table)
    ran = ", ".join(f"{x['backend']} ({x['kernel']})" for x in runs[-1].kernels)
    print(f"\nattnfuse ran on: {ran or 'no kernel of its own'}")
    for site, count in Counter(report.sites).items():
        print(f"  {count} x", re.sub(r"[^\s(]*site-packages/", "", str(site)))
