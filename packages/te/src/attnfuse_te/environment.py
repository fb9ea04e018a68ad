"""Environment variables as this module's attributes, which compiled code follows.

Dynamo puts no guard on a variable that `os.environ` lacks, so it would miss one that is set later.
It does guard a module's attribute, by looking it up before each call.
"""

import os


def __getattr__(name: str) -> str:
    if not name.startswith("NVTE_"):
        raise AttributeError(name)
    return os.environ.get(name, "")
