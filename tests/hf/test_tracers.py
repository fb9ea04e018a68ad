"""A traced model must not keep what its example's tensors happened to hold."""

import pytest
import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from tests.hf.pairs import assert_close, left_padded, pair, tokens

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")

TRACERS = {
    "jit": lambda function, *example: torch.jit.trace(function, example, check_trace=False),
    "make_fx": lambda function, *example: make_fx(function)(*example),
    "pre_dispatch": lambda function, *example: make_fx(function, pre_dispatch=True)(*example),
}
UNPADDED = tokens(2, 9), torch.ones(2, 9, dtype=torch.long)


def functions(name, keyword="attention_mask", **more):
    """Eager attention's and ours."""

    def function(model):
        model.requires_grad_(False)
        return lambda ids, x: model(ids, **{keyword: x}, use_cache=False, **more)[0]

    return [function(model) for model in pair(name)]


def check_padded(eager, ours, length=9):
    ids, mask = left_padded(length).values()
    assert_close(ours(ids, mask)[mask.bool()], eager(ids, mask)[mask.bool()])


@pytest.mark.parametrize("name", ["llama", "mistral", "bert"])
@pytest.mark.parametrize("tracer", TRACERS)
def test_an_example_with_no_padding_keeps_the_mask(tracer, name):
    eager, ours = functions(name)
    check_padded(eager, TRACERS[tracer](ours, *UNPADDED))


@pytest.mark.parametrize("weights", [False, True], ids=["fused", "output_attentions"])
def test_a_short_example_keeps_the_window(weights):
    eager, ours = functions("mistral", output_attentions=weights)
    check_padded(eager, TRACERS["jit"](ours, *(x[:, :3] for x in UNPADDED)), length=30)


def test_an_example_with_no_packing_keeps_longer_documents_apart():
    eager, ours = functions("llama", "position_ids")
    traced = TRACERS["jit"](ours, tokens(1, 5), torch.arange(5)[None])
    packed = tokens(1, 12), torch.tensor([[*range(3), *range(9)]])
    assert_close(traced(*packed), eager(*packed))


def test_a_step_serves_a_longer_past():
    def step(model):
        def run(ids, keys, values):
            cache = transformers.DynamicCache()
            for layer in range(model.config.num_hidden_layers):
                cache.update(keys, values, layer)
            return model(ids, past_key_values=cache)[0]

        model.requires_grad_(False)
        return run

    models = pair("llama")
    (eager, ours), config = map(step, models), models[0].config
    short, long = (
        torch.randn(2, 1, config.num_key_value_heads, n, config.head_dim) for n in (3, 8)
    )
    traced = TRACERS["jit"](ours, tokens(1, 2), *short)
    assert_close(traced(tokens(1, 2), *long), eager(tokens(1, 2), *long))


def test_vmap_gives_each_sample_its_own_padding():
    eager, ours = functions("bert")
    check_padded(eager, torch.vmap(lambda ids, mask: ours(ids[None], mask[None])[0]))


def test_fake_and_meta_tensors_give_the_shape():
    eager, ours = pair("llama")
    shape = eager(*UNPADDED)[0].shape
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert ours(*map(mode.from_tensor, UNPADDED))[0].shape == shape
    assert ours.to("meta")(*(x.to("meta") for x in UNPADDED))[0].shape == shape
