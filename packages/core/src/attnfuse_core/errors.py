"""attnfuse's own errors and warning. Bad input raises ValueError or TypeError."""


class UnsupportedError(NotImplementedError):
    """The call is valid, but attnfuse, or the backend that it asks for, can't run it."""


class OutOfPagesError(ValueError):
    """A cache's pool has too few pages for a call, which has changed nothing.

    Attributes:
        needed: How many pages had to be free.
        free: How many were.
    """

    needed: int
    free: int

    def __init__(self, needed: int, free: int) -> None:
        super().__init__(needed, free)
        self.needed, self.free = needed, free

    def __str__(self) -> str:
        return f"the cache's pool is out of pages: it needs {self.needed}, and has {self.free} free"


class FallbackWarning(UserWarning):
    """A call runs on a slower path than it might, such as the reference. The message says why."""
