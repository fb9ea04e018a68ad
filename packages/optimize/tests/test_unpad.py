"""`unpad=True` against the same model as it was."""

import copy
import io
import random

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from attnfuse_optimize import optimize, restore

MASKS = {
    "right": ["1111111", "1111000", "1100000"],
    "left": ["11111", "00111", "00001", "01111"],
    "holes": ["110101", "101100"],
    "empty row": ["111100", "000000", "110000"],
}
SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "initializer_range": 0.3,
}


def mask_of(rows):
    return torch.tensor([[int(x) for x in row] for row in rows])


def built(name, **settings):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**SMALL | settings)).eval()


def batch_for(model, rows):
    mask = mask_of(rows)
    ids = torch.randint(3, 50, mask.shape).where(mask.bool(), model.config.pad_token_id)
    return {"input_ids": ids, "attention_mask": mask}


def pair(model):
    """The model under `optimize` alone, the model unpadded, and the report."""
    plain = copy.deepcopy(model)
    optimize(plain)
    return plain, model, optimize(model, unpad=True)


def zeroed(x, mask):
    if isinstance(x, tuple):
        return tuple(zeroed(each, mask) for each in x)
    return x * mask[..., None] if x.dim() == 3 else x


def gradients(model, loss):
    return torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)


def reasons(report):
    return " ".join(entry.text for entry in report.left)


@pytest.mark.parametrize("name", ["BertModel", "MPNetModel"])
@torch.no_grad()
def test_real_tokens_and_the_pooler_are_as_before(name):
    model = built(name)
    stock = copy.deepcopy(model)
    report = optimize(model, unpad=True)
    for rows in MASKS.values():
        batch = batch_for(model, rows)
        found, expected = (x(**batch, output_hidden_states=True) for x in (model, stock))
        assert type(found) is type(expected)
        mask = batch["attention_mask"]
        assert_close(found.to_tuple(), zeroed(expected.to_tuple(), mask), atol=2e-5, rtol=1e-5)
    assert not report.left


@pytest.mark.parametrize(
    "name", ["RobertaForSequenceClassification", "MPNetForTokenClassification"]
)
def test_losses_and_gradients_are_as_before(name):
    plain, model, report = pair(built(name))
    for rows in MASKS.values():
        batch = batch_for(model, rows)
        mask = batch["attention_mask"]
        labels = torch.randint(2, mask.shape).where(mask.bool(), -100)
        labels[-1, -1] = 1  # A padded token with a label counts in the loss.
        batch["labels"] = labels if "Token" in name else torch.randint(2, mask.shape[:1])
        found, expected = model(**batch), plain(**batch)
        assert_close(found.to_tuple(), zeroed(expected.to_tuple(), mask), atol=2e-5, rtol=1e-5)
        assert_close(
            gradients(model, found.loss), gradients(plain, expected.loss), atol=2e-5, rtol=1e-4
        )
    assert not report.left


def test_checkpoints_recompute_with_the_same_dropout():
    model = built("BertModel").train()
    report, batch = optimize(model, unpad=True), batch_for(model, MASKS["right"])

    def step():
        torch.manual_seed(0)
        out = model(**batch).pooler_output
        with FlopCounterMode(display=False) as counter:
            found = gradients(model, out.sum())
        return out, found, counter.get_total_flops()

    *expected, work = step()
    assert not torch.equal(model(**batch).pooler_output, expected[0])
    model.gradient_checkpointing_enable()
    *found, more_work = step()
    assert_close(found, expected)
    assert more_work > work and not report.left


class Encoder(nn.Module):
    def __init__(self, finish, between=None, hides=True):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)
        self.conv = nn.Conv1d(8, 8, 3, padding=1)
        self.finish, self.between, self.hides = finish, between, hides
        self.calls = 0

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        keys = mask[:, None, None] == self.hides
        x = F.scaled_dot_product_attention(q, k, v, keys).transpose(1, 2).flatten(2)
        return self.finish(self.out(self.between(self, x) if self.between else x), mask)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def tokens(x, mask):
    return x


def counted(model, x):
    model.calls += 1
    return x * model.calls


def inputs(rows=MASKS["holes"]):
    mask = mask_of(rows).bool()
    return torch.randn(*mask.shape, 8), mask


POOLS = {
    "mean": lambda x, mask: (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
    "max": lambda x, mask: x.masked_fill(~mask[..., None], -1e9).amax(1),
    "last": lambda x, mask: x[:, -1],
    "indexed": lambda x, mask: x[torch.arange(len(x)), mask.sum(1)],
}


@pytest.mark.parametrize("pool", POOLS)
def test_a_pool_gets_the_tokens_that_it_reads(pool):
    plain, model, report = pair(Encoder(POOLS[pool]))
    given = inputs()
    found, expected = model(*given), plain(*given)
    assert_close(found, expected)
    assert_close(gradients(model, found.sum()), gradients(plain, expected.sum()))
    assert not report.left


LEFT = {
    "mean may read padded": Encoder(lambda x, mask: x.mean(1)),
    "convolution may read padded": Encoder(tokens, lambda m, x: m.conv(x.mT).mT),
    "each row alone": Encoder(tokens, lambda m, x: x - x.mean(0)),
    "see padded ones": Encoder(tokens, hides=False),
    "stops or watches a gradient": Encoder(tokens, lambda m, x: x + x.detach()),
    "as detach and no_grad": Encoder(tokens, lambda m, x: x + torch.no_grad()(m.out)(x)),
    "watches a gradient": Encoder(tokens, lambda m, x: x + x.data),
    "a gradient": Encoder(tokens, lambda m, x: Reversed.apply(x)),
    "changes one of its attributes": Encoder(tokens, counted),
    "outside torch": Encoder(tokens, lambda m, x: x if random.random() < 2 else -x),
    "reads the value": Encoder(tokens, lambda m, x: x if x.sum() > 0 else -x),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_not_proved_is_left(reason):
    plain, model, report = pair(LEFT[reason])
    for _ in range(2):
        given = inputs()
        found, expected = model(*given), plain(*given)
        assert torch.equal(found, expected)
        assert_close(gradients(model, found.sum()), gradients(plain, expected.sum()))
    assert reason in reasons(report)


def test_a_checkpoint_inside_the_model():
    plain, model, report = pair(
        Encoder(tokens, lambda m, x: checkpoint(m.out, x, use_reentrant=False))
    )
    x, mask = inputs()
    found, expected = model(x, mask), zeroed(plain(x, mask), mask)
    assert_close(found, expected)
    assert_close(gradients(model, found.sum()), gradients(plain, expected.sum()))
    assert not report.left


def test_only_real_tokens_are_multiplied():
    plain, model, _ = pair(Encoder(tokens))
    x, mask = inputs()
    work = []
    for each in (model, model, plain):
        with torch.profiler.profile(with_flops=True) as profile:
            each(x, mask)
        work.append(sum(event.flops for event in profile.events() if event.name == "aten::addmm"))
    assert work[1] * mask.numel() == work[2] * mask.sum()


class Features(nn.Module):
    """As in sentence-transformers."""

    def __init__(self):
        super().__init__()
        self.encoder = Encoder(tokens)

    def forward(self, features):
        features["tokens"] = self.encoder(features["x"], features["attention_mask"])
        return features


@pytest.mark.parametrize("rows", [MASKS["left"], ["01101"]])
def test_it_fills_in_a_dictionary(rows):
    plain, model, _ = pair(Features())
    x, mask = inputs(rows)
    features = transformers.BatchEncoding({"x": x, "attention_mask": mask})
    assert model(features) is features
    expected = plain({"x": x, "attention_mask": mask})
    assert_close(dict(features), expected | {"tokens": zeroed(expected["tokens"], mask)})


@torch.no_grad()
def test_it_follows_changes_to_the_model():
    plain, model, report = pair(Encoder(tokens))
    x, mask = inputs()
    model(x, mask)
    for each in (plain, model):
        each.qkv.weight.mul_(2)
        each.out.bias = nn.Parameter(torch.ones(8))
    assert_close(model(x, mask), zeroed(plain(x, mask), mask))
    for each in (plain, model):
        each.out = nn.Sequential(each.out, nn.Tanh())
    assert_close(model(x, mask), zeroed(plain(x, mask), mask))

    shapes = []
    with model.out.register_forward_hook(lambda module, args, out: shapes.append(out.shape)):
        assert torch.equal(model(x, mask), plain(x, mask))
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert torch.equal(model(x, mask), plain(x, mask))
    assert shapes == [x.shape]
    assert "out has a hook" in reasons(report) and "on all modules" in reasons(report)


@torch.no_grad()
def test_copies_compiling_and_restore():
    model = Encoder(tokens)
    x, mask = inputs()
    expected, names = model(x, mask), [*model.state_dict()]
    optimize(model, unpad=True)
    model(x, mask)
    torch.save(model, file := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        twin.out.bias.add_(1)
        assert_close(twin(x, mask), zeroed(expected + 1, mask))
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x, mask), expected)
    assert [*model.state_dict()] == names
    restore(model)
    assert torch.equal(model(x, mask), expected)
