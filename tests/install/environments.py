"""New venvs that hold only what is asked for. torch is too large to install, so it is linked in."""

import functools
import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path


def run(*command, cwd, **variables):
    """What it prints. Nothing of the checkout is on its PYTHONPATH."""
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "ATTNFUSE_CPU_ISA")}
    return subprocess.check_output(command, cwd=cwd, env=env | variables, text=True)


@functools.cache
def _top_level(name):
    distribution = metadata.distribution(name)
    tops = {line.split(",")[0].split("/")[0] for line in distribution.read_text("RECORD").split()}
    return [Path(distribution.locate_file(top)) for top in tops - {"..", "__pycache__"}]


class Environment:
    def __init__(self, prefix):
        venv.create(prefix, symlinks=True)
        self.prefix, self.bin = prefix, prefix / "bin"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))

    def link(self, names):
        """Gives it these distributions, from the interpreter that runs the test."""
        for path in (path for name in names for path in _top_level(name)):
            if not (self.site / path.name).exists():  # NVIDIA's wheels share a folder.
                (self.site / path.name).symlink_to(path)

    def unlink(self, name):
        for path in _top_level(name):
            (self.site / path.name).unlink()

    def install(self, *arguments, **variables):
        """pip fails if a requirement is neither here already nor among the arguments."""
        pip = [sys.executable, "-m", "pip", "--isolated", "--python", self.bin / "python"]
        settings = {"PIP_CONFIG_FILE": os.devnull, "ATTNFUSE_GPU": "0", **variables}
        run(*pip, "install", "--no-index", *arguments, cwd=self.prefix, **settings)

    def run(self, program, *arguments, **variables):
        return run(self.bin / program, *arguments, cwd=self.prefix, **variables)
