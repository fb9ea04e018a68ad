"""Whole jobs, as users run them. `jobs.py` times them."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from attnfuse_cli.models import load_model

Call = Callable[[], Tensor]

FIRST_TOKENS = torch.arange(4)[None]


class Job(NamedTuple):
    name: str
    size: str
    load: Callable[[], nn.Module]
    # Sets up one run, untimed. The run returns a result that can be checked.
    prepare: Callable[[Any], Call]
    way: Literal["optimize", "unpad", "activate", "incremental"] = "optimize"
    is_training: bool = False


def pretrained(name: str, dtype: torch.dtype = torch.float32) -> nn.Module:
    model: nn.Module = load_model(name, None, dtype)
    return model


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _padded(model: Any, lengths: Tensor) -> dict[str, Tensor]:
    """Random tokens, none of them special, padded on the right to the longest."""
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    vocabulary = model.config.vocab_size
    ids = torch.randint(vocabulary // 8, vocabulary // 2, mask.shape, generator=_seeded())
    return {
        "input_ids": ids.where(mask, model.config.pad_token_id or 0),
        "attention_mask": mask.long(),
    }


def encode(model: Any, texts: int, median: int, spread: float = 0.7) -> Call:
    """As sentence-transformers does once it has tokens: longest first, 32 at a time, then means."""
    lengths = (median * (spread * torch.randn(texts, generator=_seeded())).exp()).clamp(3, 384)
    batches = [_padded(model, x) for x in lengths.long().sort(descending=True).values.split(32)]

    def embed(batch: dict[str, Tensor]) -> Tensor:
        real = batch["attention_mask"][..., None]
        return nn.functional.normalize((model(**batch)[0] * real).sum(1) / real.sum(1))

    return lambda: torch.cat([embed(batch) for batch in batches])


def fine_tune(model: Any, batch: int, length: int) -> Call:
    """One step of a classifier. Its learning rate is 0, so that each step is the same."""
    inputs = _padded(model, torch.linspace(2, length, batch).long())
    head = torch.randn(model.config.hidden_size, 2, generator=_seeded())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    for parameter in model.parameters():  # The first step allocates the optimizer's state.
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()

    def step() -> Tensor:
        with torch.enable_grad():
            logits = model(**inputs).pooler_output @ head
            loss: Any = nn.functional.cross_entropy(logits, torch.arange(batch) % 2)
            loss.backward()
        optimizer.step()
        gradient: Tensor = model.embeddings.position_embeddings.weight.grad
        return gradient

    return step


def _generate(model: Any, inputs: dict[str, Any], new: int, **settings: Any) -> Any:
    settings |= {"min_new_tokens": new, "max_new_tokens": new, "do_sample": False}
    return model.generate(**inputs, **settings, return_dict_in_generate=True, output_logits=True)


def generate(model: Any, length: int, new: int, beams: int = 1) -> Call:
    inputs = _padded(model, torch.tensor([length]))
    # Beams whose scores tie may change places, which the largest logit among them does not show.
    return lambda: torch.stack(_generate(model, inputs, new, num_beams=beams).logits).amax(1)


def generate_a_fixed_text(model: Any, length: int, new: int) -> Call:
    """For 16-bit models, whose rounding could send two runs down different texts."""

    def dictate(tokens: Tensor, scores: Tensor) -> Tensor:
        return scores.index_fill(1, tokens[0, -length], torch.inf)

    inputs = _padded(model, torch.tensor([length]))
    return lambda: torch.stack(_generate(model, inputs, new, logits_processor=[dictate]).logits)


def decode(model: Any, batch: int, context: int, new: int) -> Call:
    """`generate` after its prefill, in its own default cache, which is filled with noise."""
    first = _generate(model, _padded(model, torch.full((batch,), 1)), 1)
    keyword, cache = next((name, x) for name, x in first.items() if hasattr(x, "layers"))
    for layer in cache.layers:
        _, heads, _, head_dim = layer.keys.shape
        noise = torch.randn(2, 1, heads, context - 2, head_dim, generator=_seeded())
        layer.update(*noise.expand(-1, batch, -1, -1, -1))
    inputs = _padded(model, torch.full((batch,), context)) | {keyword: cache}
    return lambda: torch.stack(_generate(model, inputs, new).logits)


def run_on_noise(model: Any, shape: tuple[int, ...]) -> Call:
    return partial(model, torch.randn(shape, generator=_seeded()))


def encode_document(model: Any, length: int) -> Call:
    inputs = _padded(model, torch.tensor([length]))
    return lambda: model(**inputs)[0].mean(1)


def train_on_noise(model: Any, shape: tuple[int, ...]) -> Call:
    """Forward and backward."""
    x, grad = torch.randn(2, *shape, generator=_seeded())

    @torch.enable_grad()
    def step() -> Tensor:
        return torch.autograd.grad(model(x), [*model.parameters()], grad)[0]

    return step


def decode_whole_sequences(model: Any, new: int) -> Call:
    """Greedy decoding, as written for a model that has no cache."""

    def loop() -> Tensor:
        tokens, logits = FIRST_TOKENS, []
        for _ in range(new):
            logits.append(model(tokens)[:, -1].clone())
            tokens = torch.cat([tokens, logits[-1].argmax(-1, keepdim=True)], dim=1)
        return torch.stack(logits)

    return loop


class UncachedDecoder(nn.Module):
    def __init__(self, width: int, layers: int, words: int = 1000, positions: int = 512) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(words, width), nn.Embedding(positions, width)
        layer = nn.TransformerEncoderLayer(width, 6, 4 * width, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(width, words)

    def forward(self, tokens: Tensor) -> Any:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        x = self.words(tokens) + self.positions(torch.arange(length))
        return self.head(self.layers(x, mask, is_causal=True))


def _torchs_encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True)
    return nn.TransformerEncoder(layer, 4)


def _built_by(package: str, function: str, *args: Any, **kwargs: Any) -> nn.Module:
    model: nn.Module = getattr(importlib.import_module(package), function)(*args, **kwargs)
    return model


_MINILM = partial(pretrained, "sentence-transformers/all-MiniLM-L6-v2")
_MPNET = partial(pretrained, "sentence-transformers/all-mpnet-base-v2")
_BERT = partial(pretrained, "google-bert/bert-base-uncased")
_SMOLLM = partial(pretrained, "HuggingFaceTB/SmolLM2-135M-Instruct")
_BART = partial(pretrained, "facebook/bart-large-cnn")
_MODERNBERT = partial(pretrained, "answerdotai/ModernBERT-base")
_SWIN = partial(_built_by, "timm", "create_model", "swin_tiny_patch4_window7_224")
_DECODER = partial(_built_by, "x_transformers", "Decoder", dim=256, depth=4, heads=8)

_MIXED = partial(encode, texts=96, median=45)
_ONE_SHORT = partial(encode, texts=1, median=14, spread=0)
_HALF_PADDING = partial(fine_tune, batch=8, length=128)

JOBS = [
    Job("MiniLM, encode", "96 texts", _MINILM, _MIXED),
    Job("MiniLM, encode", "96 texts", _MINILM, _MIXED, "unpad"),
    Job("MiniLM, encode", "14 tokens", _MINILM, _ONE_SHORT),
    Job("MiniLM, encode", "14 tokens", _MINILM, _ONE_SHORT, "unpad"),
    Job("MiniLM, encode", "4 short texts", _MINILM, partial(encode, texts=4, median=8), "unpad"),
    Job("mpnet, encode", "96 texts", _MPNET, _MIXED),
    Job("mpnet, encode", "96 texts", _MPNET, _MIXED, "unpad"),
    Job("mpnet, encode", "384 tokens", _MPNET, partial(encode, texts=1, median=384, spread=0)),
    Job("mpnet, encode", "14 tokens", _MPNET, _ONE_SHORT),
    Job("ModernBERT, encode", "4096 tokens", _MODERNBERT, partial(encode_document, length=4096)),
    Job("BERT, fine-tune", "8 x 128", _BERT, _HALF_PADDING, is_training=True),
    Job("BERT, fine-tune", "8 x 128", _BERT, _HALF_PADDING, "unpad", is_training=True),
    *(
        Job(
            "SmolLM2, decode",
            f"{n} x 4096",
            _SMOLLM,
            partial(decode, batch=n, context=4096, new=32),
        )
        for n in (1, 4)
    ),
    Job(
        "SmolLM2, generate in bfloat16",
        "4096 + 64",
        partial(_SMOLLM, torch.bfloat16),
        partial(generate_a_fixed_text, length=4096, new=64),
    ),
    Job("SmolLM2, generate", "16 + 16", _SMOLLM, partial(generate, length=16, new=16)),
    Job("BART, 4 beams", "512 + 56", _BART, partial(generate, length=512, new=56, beams=4)),
    Job("BART, 4 beams", "16 + 8", _BART, partial(generate, length=16, new=8, beams=4)),
    *(
        Job(
            "nn.TransformerEncoder",
            f"{n} tokens",
            _torchs_encoder,
            partial(run_on_noise, shape=(1, n, 256)),
            "activate",
        )
        for n in (1024, 16)
    ),
    Job(
        "nn.TransformerEncoder, train with dropout",
        "1024 tokens",
        _torchs_encoder,
        partial(train_on_noise, shape=(1, 1024, 256)),
        "activate",
        is_training=True,
    ),
    Job(
        "GPT with no cache, decode",
        "4 + 256",
        partial(UncachedDecoder, width=384, layers=6),
        partial(decode_whole_sequences, new=256),
        "incremental",
    ),
    Job("timm's Swin-T", "224 x 224", _SWIN, partial(run_on_noise, shape=(1, 3, 224, 224))),
    *(
        Job("x-transformers", f"{n} tokens", _DECODER, partial(run_on_noise, shape=(1, n, 256)))
        for n in (1024, 16)
    ),
]
