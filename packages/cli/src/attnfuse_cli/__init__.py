"""The `attnfuse` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from attnfuse_cli import bench, compare, decode, doctor, explain, run
from attnfuse_cli.common import CommandError, first_line, is_too_large
from attnfuse_core import UnsupportedError

COMMANDS = {
    "run": run,
    "compare": compare,
    "explain": explain,
    "bench": bench,
    "decode": decode,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="attnfuse", description="Fused attention for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON instead of a table")
    args = parser.parse_args(argv)
    if args.command == "run":  # Its errors are the program's, and not ours to reword.
        run.run(args)
        return 0
    try:
        return COMMANDS[args.command].run(args) or 0
    except (CommandError, UnsupportedError) as error:
        message = str(error)
    except (MemoryError, RuntimeError) as error:
        if not is_too_large(error):
            raise
        message = f"these sizes are too large for memory: {first_line(error)}"
    print(f"attnfuse {args.command}: {message}", file=sys.stderr)
    return 1
