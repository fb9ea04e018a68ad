"""Finds the backends. Ours are plug-ins like anyone's, and no list of them exists."""

from importlib import metadata

from attnfuse_core import Backend, Support
from attnfuse_core.call import parse_backends
from attnfuse_ops.torch_private import run_while_tracing

GROUP = "attnfuse.backends"
_FUNCTIONS = ("priority", "kernel_name", "forward")

_BACKENDS: dict[str, Backend] = {}
_searched = False


def installed_backends() -> dict[str, Backend]:
    """Every backend, by name. One that is installed but broken raises."""
    return {name: _BACKENDS[name] for name in backend_names()}


@run_while_tracing
def backend_names() -> tuple[str, ...]:
    """The first call imports them, which a plug-in that imports us could not survive any sooner."""
    global _searched
    if not _searched:
        for entry in metadata.entry_points(group=GROUP):
            try:
                add(entry.name, entry.load())
            except Exception as error:
                error.add_note(f"It came from attnfuse's backend {entry.name!r}, {entry.value}.")
                raise
        _searched = True
    return tuple(sorted(_BACKENDS))


def add(name: str, backend: Backend) -> None:
    if not name.isidentifier():
        raise ValueError(f"a backend's name must be an identifier, got {name!r}")
    if not isinstance(getattr(backend, "SUPPORT", None), Support):
        raise TypeError(f"backend {name!r} must have an attnfuse_core.Support called SUPPORT")
    if missing := [x for x in _FUNCTIONS if not callable(getattr(backend, x, None))]:
        raise TypeError(f"backend {name!r} must have the functions {', '.join(missing)}")
    if _BACKENDS.setdefault(name, backend) is not backend:
        raise ValueError(f"two backends are called {name!r}: {_BACKENDS[name]} and {backend}")


def check_backend_name(option: str | None) -> None:
    """Checks the `backend` option."""
    named, ruled_out = parse_backends(option)
    if any(name not in backend_names() for name in named + ruled_out):
        raise ValueError(f"backend must be None or one of {backend_names()}, got {option!r}")


def allowed_backends(option: str | None) -> dict[str, Backend]:
    """Those that the `backend` option lets attend. If it names any, they come in its order."""
    check_backend_name(option)
    named, ruled_out = parse_backends(option)
    return {name: _BACKENDS[name] for name in named or backend_names() if name not in ruled_out}
