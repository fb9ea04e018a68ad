import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

from attnfuse_ops.torch_private import mark_static_address
from attnfuse_te.torch_private import ORDERED_EFFECT, ModuleWithIgnoredState

CALLS = []


@torch.library.custom_op("attnfuse_test::note", mutates_args=())
def note(x: torch.Tensor, number: int) -> torch.Tensor:
    CALLS.append(number)
    return x.clone()


note.register_fake(lambda x, number: torch.empty_like(x))
note.register_effect(ORDERED_EFFECT)


def test_ordered_calls_are_neither_dropped_nor_merged():
    def function(x):
        note(x, 1)
        return note(x, 2) + note(x, 2)

    torch.compile(function, backend="aot_eager", fullgraph=True)(torch.ones(1))
    assert CALLS == [1, 2, 2]


def test_a_marked_tensor_is_a_static_input_that_another_can_replace():
    static = []

    def compiler(graph, inputs):
        static.append(torch._guards.TracingContext.get().fw_metadata.static_input_indices)
        return graph

    compiled = torch.compile(lambda x, y: x + y, backend=aot_autograd(fw_compiler=compiler))
    for marked in (torch.ones(2), torch.zeros(2)):
        mark_static_address(marked)
        assert torch.equal(compiled(torch.ones(2), marked), 1 + marked)
    assert static == [[1]]


def test_only_the_ignored_keys_are_ignored():
    class Layer(ModuleWithIgnoredState):
        _ignored_state = ("history",)

    model = torch.nn.Sequential(Layer())
    model[0].weight = torch.nn.Parameter(torch.zeros(1))
    saved = {"0.weight": torch.ones(1), "0.history": torch.ones(1)}
    model.load_state_dict(saved)
    assert model[0].weight.item() == 1 and "0.history" in saved
    with pytest.raises(RuntimeError, match=r"Unexpected key.*0\.other"):
        model.load_state_dict(saved | {"0.other": torch.ones(1)})
