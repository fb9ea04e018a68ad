from attnfuse_flash import *  # noqa: F403
