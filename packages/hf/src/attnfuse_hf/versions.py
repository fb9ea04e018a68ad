"""The oldest transformers that works. The wheels ask for it only in their `hf` extra."""

import importlib.util
import re

# Older ones crop a cache to a length. Some also size caches and masks by other methods.
OLDEST = (5, 14)


def installed() -> tuple[int, ...]:
    import transformers

    return tuple(int(x) for x in re.findall(r"\d+", transformers.__version__)[:2])


def require_transformers() -> None:
    found = installed() if importlib.util.find_spec("transformers") else ()
    if found < OLDEST:
        raise ImportError(
            f"attnfuse's hook needs transformers {OLDEST[0]}.{OLDEST[1]} or later, and found "
            f"{'.'.join(map(str, found)) or 'none'}. Run: pip install --upgrade transformers"
        )
