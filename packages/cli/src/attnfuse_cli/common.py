"""What the subcommands share."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn
from rich.table import Column, Table

from attnfuse_core.validation import MAX_LENGTH

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# On the CPU torch has no type of its own for these errors.
_TOO_LARGE = re.compile(
    r"can't allocate memory|bad_alloc|(calculation|multiplication) overflow", re.IGNORECASE
)


class CommandError(Exception):
    """Ends the command with one line on stderr."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    if int(text) > MAX_LENGTH:
        raise argparse.ArgumentTypeError(f"must be at most {MAX_LENGTH}, got {text}")
    return int(text)


def check_output_file(flag: str, path: Path, suffixes: Sequence[str]) -> None:
    """Finds out before a long run whether its result can be written, and changes nothing."""
    if os.path.isdir(path):
        raise CommandError(f"{flag} must name a file, and {path} is a folder")
    if path.suffix not in suffixes:
        raise CommandError(
            f"{flag} must name a file that ends in {', '.join(suffixes)}, got {path}"
        )
    existed = os.path.lexists(path)
    try:
        path.open("ab").close()
    except OSError as error:
        raise CommandError(f"{flag} can't write {path}: {error.strerror}") from error
    if not existed:
        path.unlink()


def is_too_large(error: Exception) -> bool:
    """Whether a tensor was too large for memory, or for torch to count its elements."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and _TOO_LARGE.search(first_line(error)) is not None


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def progress() -> Progress:
    """A bar on stderr. It redraws once a second, so that it takes no time from what is measured."""
    columns = SpinnerColumn(), *Progress.get_default_columns()[:3], TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=1)


def new_table(title: str, labels: Sequence[str], figures: Sequence[str]) -> Table:
    """Columns of labels, and after them columns of figures, which are aligned right."""
    columns = [Column(heading, justify="right") for heading in figures]
    return Table(*labels, *columns, title=escape(title), box=None)
