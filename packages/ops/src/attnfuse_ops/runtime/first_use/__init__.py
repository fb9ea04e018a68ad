"""Holds a backend to the reference before it serves a new kind of call on a device.

A kernel can be right on every chip that we know, and wrong on the next one or with the next driver.
A backend asks for this check with `Support.checked_on`.
"""

from attnfuse_ops.runtime.first_use.verdicts import (
    FAILED,
    Verdict,
    check,
    check_again,
    is_capturing,
    verdict_on,
    verdict_on_bookkeeper,
)

__all__ = [
    "FAILED",
    "Verdict",
    "check",
    "check_again",
    "is_capturing",
    "verdict_on",
    "verdict_on_bookkeeper",
]
