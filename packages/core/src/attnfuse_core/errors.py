"""attnfuse's own error and warning. Bad input raises ValueError or TypeError."""


class UnsupportedError(NotImplementedError):
    """The call is valid, but the backend that it asks for can't run it."""


class FallbackWarning(UserWarning):
    """No fused kernel takes a call, so it runs on the reference, in quadratic memory."""
