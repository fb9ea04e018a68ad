"""attnfuse's own error and warning. Bad input raises ValueError or TypeError."""


class UnsupportedError(NotImplementedError):
    """The call is valid, but the backend that it asks for can't run it."""


class FallbackWarning(UserWarning):
    """A call runs on a slower path than it might, such as the reference. The message says why."""
