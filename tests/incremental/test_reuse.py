"""Whatever changes between calls, the result is the model's own."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from attnfuse_core import FallbackWarning, UnsupportedError
from attnfuse_inductor import incremental
from attnfuse_inductor.decoding import verified
from attnfuse_inductor.decoding.layers import Layer
from tests.incremental.decoders import (
    GPT,
    POSITIONS,
    VOCAB,
    WIDTH,
    assert_matches,
    causal_sdpa,
    future,
    tokens,
    tokens_appended,
)

IDS = tokens(2, POSITIONS)


def warm(model, **options):
    fast = incremental(model, (IDS[:, :4],), **options)
    fast(IDS[:, :6])
    return fast


def counting_traces():
    return mock.patch.object(verified, "trace", wraps=verified.trace)


def train_a_step(model):
    model(IDS).square().mean().backward()
    torch.optim.AdamW(model.parameters(), lr=0.05, fused=True).step()


def shifted_state(model):
    return {
        n: x if "tril" in n else x + torch.randn_like(x) / 9 for n, x in model.state_dict().items()
    }


UPDATES = {
    "in place": lambda m: m.blocks[0].qkv.bias.detach().add_(1),
    "one element through data": lambda m: m.embedding.weight.data[IDS[0, 1], 3].add_(5),
    "new data": lambda m: setattr(m.positions.weight, "data", m.positions.weight.data * 2),
    "new parameter": lambda m: setattr(m.blocks[0].qkv, "bias", nn.Parameter(torch.randn(48))),
    "new module": lambda m: setattr(m, "embedding", nn.Embedding(VOCAB, WIDTH).eval()),
    "load_state_dict": lambda m: m.load_state_dict(shifted_state(m)),
    "assigned state": lambda m: m.load_state_dict(shifted_state(m), assign=True),
    "optimizer": train_a_step,
    "numpy": lambda m: m.embedding.weight.detach().numpy().__imul__(2),
}


def test_new_weights_are_noticed_without_a_new_trace():
    model = GPT()
    fast = warm(model)
    with counting_traces() as trace:
        for name, update in UPDATES.items():
            update(model)
            assert [assert_matches(fast, model, IDS[:, :n]) for n in (7, 8)] == [7, 1], name
    assert not trace.called


def test_memory_that_numpy_holds_and_inference_tensors():
    with torch.inference_mode():
        model = GPT()
        shared = model.positions.weight.detach().numpy()
        fast = warm(model)
        model.embedding.weight[IDS[0, 0], 0] += 3
    assert assert_matches(fast, model, IDS[:, :7]) == 7
    shared *= 2
    assert [assert_matches(fast, model, IDS[:, :n]) for n in (8, 9)] == [8, 1]


def test_two_of_them_on_one_model_both_see_a_write():
    model = GPT()
    both = warm(model), warm(model)
    model.embedding.weight.data[IDS[0, 0], 0] += 3
    for length, computed in ((7, 7), (8, 1)):
        assert [assert_matches(x, model, IDS[:, :length]) for x in both] == [computed] * 2


def scaled(self, x, ids):
    return x * self.number * self.tensor.item() * self.config.scale + self.table[: x.shape[1]]


class Config:
    scale = 1.0


def test_a_model_that_now_computes_something_else_is_traced_again():
    model = GPT(place=scaled)
    model.number, model.tensor, model.config = 1.0, torch.tensor(1.0), Config()
    model.table = torch.randn(POSITIONS, WIDTH, requires_grad=True)
    fast = warm(model)
    for change in (
        lambda: setattr(model, "number", 2.0),
        lambda: model.tensor.mul_(0.7),
        lambda: setattr(model.config, "scale", 1.5),
        lambda: setattr(model, "table", torch.randn(POSITIONS, WIDTH, requires_grad=True)),
        lambda: model.blocks[0].register_forward_hook(lambda module, args, x: x.tanh()),
        lambda: model.blocks[1].tril.triu_(-2),
        model.double,
    ):
        change()
        assert [assert_matches(fast, model, IDS[:, :n]) for n in (7, 8)] == [7, 1]


def test_training_mode_is_refused_until_eval():
    model = GPT()
    fast = warm(model)
    with pytest.raises(UnsupportedError, match="random numbers"):
        fast.train()(IDS[:, :7])
    with counting_traces() as trace:
        assert assert_matches(fast.eval(), model, IDS[:, :7]) == 1
    assert not trace.called


def test_autocast():
    model = GPT()
    fast = warm(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert [assert_matches(fast, model, IDS[:, :n], tolerance=0.03) for n in (7, 8)] == [7, 1]
    assert_matches(fast, model, IDS[:, :9])


def test_a_branch_on_the_length():
    model = GPT(
        between=lambda s, x: (
            x if x.shape[1] < 8 else x.tanh() if x.shape[1] < 11 else x / x.shape[1]
        )
    )
    fast = warm(model)
    assert [assert_matches(fast, model, IDS[:, :n]) for n in (7, 8, 9, 7)] == [1, 8, 1, 7]
    with counting_traces() as trace, pytest.warns(FallbackWarning, match="depends on the length"):
        for n in (11, 12):
            torch.testing.assert_close(fast(IDS[:, :n]), model(IDS[:, :n])[:, -1:].detach())
    assert trace.call_count == 1


def test_a_model_that_crops_its_own_context():
    model = GPT(causal_sdpa, place=lambda s, x, ids: x[:, -7:] if x.shape[1] > 7 else x)
    fast = warm(model)
    with pytest.warns(FallbackWarning, match="length of 7 only"):
        torch.testing.assert_close(fast(IDS[:, :9]), model(IDS[:, :9])[:, -1:].detach())


def test_a_full_context_as_the_example_and_cropped():
    model, long = GPT(), tokens(2, POSITIONS + 2)
    fast = incremental(model, (IDS,))
    with counting_traces() as trace:
        for end in range(POSITIONS - 2, POSITIONS + 3):
            assert_matches(fast, model, long[:, :end][:, -POSITIONS:])
    assert not trace.called
    with pytest.raises(IndexError):
        fast(long)


def test_inputs_that_are_edited_in_place_and_a_new_memory():
    layer = nn.TransformerDecoderLayer(WIDTH, 2, 32, batch_first=True)
    model = nn.TransformerDecoder(layer, 2).eval()
    x, memory = torch.randn(4, 12, WIDTH), torch.randn(4, 9, WIDTH)

    def computed(length, memory):
        return assert_matches(fast, model, x[:, :length], memory, future(length))

    # The batch and both lengths are equal here, which must tie none of them to another.
    fast = incremental(model, (x[:, :4], memory[:, :4], future(4)))
    with counting_traces() as trace:
        assert [computed(5, memory), computed(6, memory.clone())] == [5, 1]
        memory.data[1, 2, 3] += 1
        assert computed(7, memory) == 7
        x.data[0, 5, 0] += 1
        assert computed(8, memory) == 3
        x, memory = x[[3, 3, 0, 1]], memory[[3, 3, 0, 1]]
        assert [computed(9, memory), computed(10, memory[:, :6])] == [1, 10]
        x, memory = x[:3], memory[:3]
        computed(11, memory)
    assert not trace.called


def test_writing_to_a_result_changes_no_later_one():
    model = GPT(finish=lambda s, x: (x, s.head.weight * 2))
    fast = warm(model)
    for x in fast(IDS[:, :7]):
        x.zero_()
    torch.testing.assert_close(fast(IDS[:, :7])[1], model.head.weight.detach() * 2)


def test_an_interrupt_between_two_layers():
    model = GPT()
    fast, attend = warm(model), Layer.attend

    def interrupted(self, *args, **kwargs):
        attend(self, *args, **kwargs)
        raise KeyboardInterrupt

    with mock.patch.object(Layer, "attend", interrupted), pytest.raises(KeyboardInterrupt):
        fast(IDS[:, :7])
    assert_matches(fast, model, IDS[:, :8])


def test_copies_and_pickles_are_on_their_own():
    model = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True).eval()
    x = torch.randn(2, 6, WIDTH)
    fast = incremental(model, (x, future(6)), last=2)
    fast(x[:, :5], future(5))
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        twin.model.linear1.weight.data.mul_(2)
        assert_matches(twin, twin.model, x[:, :1], future(1))
        assert_matches(twin, twin.model, x, future(6))
    assert_matches(fast, model, x, future(6))


def test_threads_with_their_own_sequences():
    model = GPT()
    fast = warm(model)
    prompts = [tokens(2, 20, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda ids: [fast(ids[:, :n]) for n in range(1, 21)], prompts)
    for ids, steps in zip(prompts, results, strict=True):
        torch.testing.assert_close(torch.cat(steps, 1), model(ids).detach())


def windowed(self, q, k, v):
    index = torch.arange(q.shape[2])
    back = index[:, None] - index
    k, v = (x[:, :2, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, (back >= 0) & (back <= 5) & (back != 2))


@pytest.mark.parametrize(("attend", "last"), [(causal_sdpa, 1), (windowed, 3)])
def test_a_seeded_mix_of_everything(attend, last):
    model, rng = GPT(attend, positions=2000), random.Random(0)
    fast, ids = warm(model, last=last), tokens(3, 2)
    for step in range(150):
        batch, length = ids.shape
        match rng.choices(
            ["grow", "edit", "reorder", "cut", "crop", "batch", "update"], [12, 3, 4, 3, 1, 1, 1]
        ):
            case ["grow"]:
                ids = torch.cat([ids, tokens(batch, rng.choice([1, 1, 1, 4, 70]), step)], 1)
            case ["edit"]:
                ids[rng.randrange(batch), rng.randrange(length)] = rng.randrange(VOCAB)
            case ["reorder"]:
                ids = torch.cat(
                    [ids[rng.choices(range(batch), k=batch)], tokens(batch, 1, step)], 1
                )
            case ["cut"]:
                ids = ids[:, : max(1, length - rng.choice([1, 3, 100]))]
            case ["crop"]:
                ids = ids[:, rng.randrange(length) :]
            case ["batch"]:
                ids = ids[rng.choices(range(batch), k=rng.randint(1, 4))]
            case ["update"]:
                rng.choice([*model.parameters()]).data.mul_(0.9)
        assert_matches(fast, model, ids)


def test_a_window_bounds_the_cache_and_grouped_heads_are_stored_once():
    model, ids = GPT(windowed, positions=2000), tokens(2, 1200)
    fast = warm(model, storage=torch.int8)
    assert_matches(fast, model, ids, tolerance=0.02)
    assert len(fast.caches()) == 2
    for cache in fast.caches():
        keys, _ = cache.read(0)
        assert len(keys) == 2 and keys.shape[1] < 100 and cache.keys.dtype == torch.int8


def test_a_steps_products_do_not_grow_with_the_length():
    model, ids = GPT(positions=400), tokens(2, 301)
    fast, counts = warm(model), []
    for length in (30, 300):
        fast(ids[:, :length])
        with FlopCounterMode(display=False) as counter:
            fast(ids[:, : length + 1])
        flops = counter.get_flop_counts()["Global"]
        counts.append(sum(n for op, n in flops.items() if "attention" not in str(op)))
    weights = sum(x.weight.numel() for x in model.modules() if isinstance(x, nn.Linear))
    assert counts == [2 * len(ids) * weights] * 2


def test_torch_compile_makes_a_few_graphs_for_all_lengths():
    model, ids, graphs = GPT(positions=400), tokens(2, 300), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled, expected = torch.compile(warm(model), backend=backend), model(ids).detach()
    for length in (*range(1, 9), *range(9, 300, 29), 299, 300):
        torch.testing.assert_close(compiled(ids[:, :length]), expected[:, length - 1 : length])
    assert 1 <= len(graphs) <= 3
    assert all("attend" in graph.code for graph in graphs)


def test_inductor_compiles_the_step():
    model = GPT(windowed)
    compiled, expected = torch.compile(warm(model)), model(IDS).detach()
    with tokens_appended() as counts:
        for length in range(7, 11):
            torch.testing.assert_close(compiled(IDS[:, :length]), expected[:, length - 1 : length])
    assert set(counts) == {1}
