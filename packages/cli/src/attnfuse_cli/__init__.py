"""The `attnfuse` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import sys
from collections.abc import Container, Sequence
from importlib import metadata

# Their modules import torch, which takes seconds, so only the chosen one is loaded.
COMMANDS = {
    "run": "run a Python program on attnfuse, and list its attention calls",
    "compare": "time a transformers model with and without attnfuse",
    "explain": "say which backend would run a call, and why the others refuse",
    "bench": "measure the CPU kernel against this machine's limits and its peers",
    "decode": "time a transformers model's decoding with and without attnfuse",
    "doctor": "list devices, versions and backends, and check each backend",
}


def make_parser(loaded: Container[str]) -> argparse.ArgumentParser:
    """It lists every subcommand, but knows the arguments only of those in `loaded`."""
    parser = argparse.ArgumentParser(prog="attnfuse", description="Fused attention for PyTorch.")
    parser.add_argument("--version", action="version", version=f"attnfuse {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name in loaded:
            module = importlib.import_module(f"{__name__}.{name}")
            command.description = module.__doc__
            module.add_arguments(command)
            command.add_argument(
                "--json", action="store_true", help="print JSON instead of a table"
            )
    return parser


def _version() -> str:
    """This package has a wheel of its own, but `pip install .` makes it a part of `attnfuse`."""
    found = (x for name in ("attnfuse-cli", "attnfuse") for x in metadata.distributions(name=name))
    return next((x.version for x in found), "(not installed)")


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    args = make_parser([word for word in words if word != "--"][:1]).parse_args(words)

    from attnfuse_cli.common import CommandError, first_line, is_too_large
    from attnfuse_core import UnsupportedError

    module = importlib.import_module(f"{__name__}.{args.command}")
    if args.command == "run":  # Its errors are the program's, and not ours to reword.
        module.run(args)
        return 0
    try:
        return module.run(args) or 0
    except (CommandError, UnsupportedError) as error:
        message = str(error)
    except (MemoryError, RuntimeError) as error:
        if not is_too_large(error):
            raise
        message = f"these sizes are too large for memory: {first_line(error)}"
    print(f"attnfuse {args.command}: {message}", file=sys.stderr)
    return 1
