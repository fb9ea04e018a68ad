"""The oldest transformers that works. pip does not stop a later install from going below it."""

import re

# Older ones crop a cache to a length. Some also size caches and masks by other methods.
OLDEST = (5, 14)


def installed() -> tuple[int, ...]:
    import transformers

    return tuple(int(x) for x in re.findall(r"\d+", transformers.__version__)[:2])


def require_transformers() -> None:
    if (found := installed()) < OLDEST:
        raise ImportError(
            f"attnfuse needs transformers {OLDEST[0]}.{OLDEST[1]} or later, and found "
            f"{found[0]}.{found[1]}. Run: pip install --upgrade transformers"
        )
