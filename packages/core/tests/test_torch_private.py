"""Each private name of torch still does what we use it for."""

import pytest
import torch

from attnfuse_core import torch_private


def test_an_assertion_gives_its_message():
    torch_private.assert_async(torch.tensor(True), "never")
    with pytest.raises(RuntimeError, match="the rule"):
        torch_private.assert_async(torch.tensor(False), "the rule")


def test_autocast_is_turned_off():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"), torch_private.no_autocast():
        assert (x @ x).dtype == torch.float32
