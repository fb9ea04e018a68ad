"""What the subcommands share."""

import argparse

import torch
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class CommandError(Exception):
    """Ends the command with one line on stderr."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def progress() -> Progress:
    """A bar on stderr. It redraws once a second, so that it takes no time from what is measured."""
    columns = SpinnerColumn(), *Progress.get_default_columns()[:3], TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=1)
