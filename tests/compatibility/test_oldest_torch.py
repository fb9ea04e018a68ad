"""For --config=oldest_torch."""

import re
from importlib import metadata

import torch


def test_this_is_the_oldest_torch_that_the_wheels_declare():
    wheels = [x for x in metadata.distributions() if x.name.startswith("attnfuse")]
    declared = {text for wheel in wheels for text in wheel.requires if re.match(r"torch\b", text)}
    assert declared == {"torch>=" + torch.__version__.partition("+")[0].removesuffix(".0")}
