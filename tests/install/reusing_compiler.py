"""A C++ compiler that repeats no compile of Bazel's: `reusing_compiler.py FOLDER CXX ARGUMENT...`.

It always preprocesses, so a missing source or header still fails. If the text and the flags are
those of an object under FOLDER, it copies that object. Everything else goes to CXX, such as a
pybind11 module, whose text holds the paths of its headers.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path


def compiler_for_tests(scratch, folder="packages"):
    """A value for CXX. By default it reuses the `:objects` among the test's data."""
    real = os.environ["CXX"]
    if os.environ.get("ATTNFUSE_EXHAUSTIVE"):
        return real
    command = [sys.executable, "-I", "-S", os.path.abspath(__file__), os.path.abspath(folder), real]
    script = scratch / "c++"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    script.chmod(0o755)
    return str(script)


def without(arguments, *options):
    """Drops these options, each with the word after it."""
    pairs = zip([None, *arguments], arguments, strict=False)
    return [word for before, word in pairs if word not in options and before not in options]


def same_object(folder, cxx, arguments):
    flags = without(arguments, "-c", "-o", "-isystem")
    text = subprocess.run([cxx, *without(arguments, "-o"), "-E", "-P"], capture_output=True)
    for record in folder.rglob("*.o.arguments"):
        same_flags = without(json.loads(record.read_text()), "-c", "-isystem") == flags
        if same_flags and record.with_suffix(".text").read_bytes() == text.stdout:
            return None if text.returncode else record.with_suffix("")
    return None


def main(folder, cxx, *arguments):
    os.environ["PATH"] += os.pathsep + os.path.dirname(cxx)  # for its assembler and linker
    if "-c" in arguments and (found := same_object(Path(folder), cxx, arguments)):
        shutil.copyfile(found, arguments[arguments.index("-o") + 1])
    else:
        os.execvp(cxx, [cxx, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
