"""Writes a new fixture and its results. Use the oldest torch, which may not read a newer one's."""

import argparse
import os

import torch

from tests.compatibility import programs
from tests.compatibility.replay import FOLDER, load, replay, save


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a function of programs.py")
    name = parser.parse_args().name
    os.chdir(os.environ.get("BUILD_WORKSPACE_DIRECTORY", "."))
    if (FOLDER / f"{name}.results.pt").exists():
        parser.error(f"{name} exists, and a fixture is never written again")

    torch.manual_seed(0)
    saved, inputs = getattr(programs, name)()
    save(name, saved)
    torch.save({"inputs": inputs, **replay(load(name), inputs)}, FOLDER / f"{name}.results.pt")


if __name__ == "__main__":
    main()
