"""Developer commands. This file lets mypy name them as Python does, such as tools.gpu.main."""
