"""Environment variables as this module's attributes, which compiled code follows.

Dynamo takes a variable that `os.environ` lacks to stay unset for ever. A module's attribute it
guards by looking it up again before each call, and that comes here.
"""

import os


def __getattr__(name: str) -> str:
    if not name.startswith("NVTE_"):
        raise AttributeError(name)
    return os.environ.get(name, "")
