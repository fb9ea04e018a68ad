from attnfuse_hf import *  # noqa: F403
