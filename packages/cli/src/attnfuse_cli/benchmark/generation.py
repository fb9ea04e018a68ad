"""A whole model's time for one more token, by the attention and the cache that it runs on."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse_cli.benchmark.measure import WrongResult
from attnfuse_inductor import incremental

OURS = "attnfuse, TransformersCache"
BASELINE = "sdpa, DynamicCache"
UNCACHED = "sdpa, no cache"
INCREMENTAL = f"{UNCACHED}, in attnfuse.incremental"

STEPS_PER_TURN = 8
_PREFILL_CHUNK = 512
_NO_CACHE = {"use_cache": False}


class Timing(NamedTuple):
    seconds: float  # the median step, which leaves out a first one that compiles
    max_difference: float  # from the baseline's logits
    cache_bytes: int


@torch.no_grad()
def time_decoding(
    model: Any,
    batch: int,
    context: int,
    turns: int,
    compiled: bool,
    storages: Sequence[torch.dtype],
    uncached: bool,
    advance: Callable[[], None],
) -> dict[str, Timing]:
    """All start from the same context, are fed the same tokens, and take turns at the machine."""
    import transformers

    import attnfuse_hf as hf

    hf.register_transformers()
    config, steps = model.config, turns * STEPS_PER_TURN
    caches = {
        BASELINE: transformers.DynamicCache(config=config),
        # No longer than it must be, since sdpa reads all of it.
        "sdpa, StaticCache": transformers.StaticCache(config, context + steps),
        "attnfuse, DynamicCache": transformers.DynamicCache(config=config),
        OURS: hf.TransformersCache(config, context + steps),
    }
    if any(caches[OURS].is_sliding):
        caches[f"{OURS}, every token kept"] = hf.TransformersCache(
            config, context + steps, max_rollback=context + steps
        )
    narrow = {f"{OURS}, {str(x).removeprefix('torch.')}": x for x in storages}
    for name, storage in narrow.items():
        caches[name] = hf.TransformersCache(config, context + steps, storage=storage)
    models = dict.fromkeys(caches, model)
    if compiled:
        caches["sdpa, StaticCache, compiled"] = transformers.StaticCache(config, context + steps)
        caches[f"{OURS}, compiled"] = hf.TransformersCache(config, context + steps)
        models = dict.fromkeys(caches, torch.compile(model, fullgraph=True)) | models
    generator = torch.Generator().manual_seed(0)
    shape = (batch, context + steps)
    text = torch.randint(config.get_text_config().vocab_size, shape, generator=generator)
    text = text.to(model.device)
    prompt = text[:, :context]
    _prefill(model, prompt, caches)
    if uncached:
        model.set_attn_implementation("sdpa")
        models |= {UNCACHED: model, INCREMENTAL: incremental(model, (text[:, :2],), _NO_CACHE)}
        models[INCREMENTAL](prompt, **_NO_CACHE)

    def step(name: str, end: int) -> Tensor:
        if name in caches:
            result = models[name](text[:, end - 1 : end], past_key_values=caches[name])
        else:
            result = models[name](text[:, :end], **_NO_CACHE)
        return result.logits[:, -1:].clone()

    names = [*dict.fromkeys([*caches, *models])]
    times: dict[str, list[float]] = {name: [] for name in names}
    logits: dict[str, list[Tensor]] = {name: [] for name in names}
    for first in range(context + 1, context + steps, STEPS_PER_TURN):
        for name in names:
            model.set_attn_implementation(name.partition(",")[0])
            for end in range(first, first + STEPS_PER_TURN):
                start = time.perf_counter()
                logits[name].append(step(name, end))
                torch.get_device_module(model.device).synchronize()
                times[name].append(time.perf_counter() - start)
        advance()

    expected = torch.cat(logits[BASELINE]).float()
    timings = {}
    sizes = {name: _bytes_of(cache) for name, cache in caches.items()}
    if uncached:
        held = [x.nbytes for cache in models[INCREMENTAL].caches() for x in cache.buffers()]
        sizes |= {UNCACHED: 0, INCREMENTAL: sum(held)}
    for name, size in sizes.items():
        difference = (torch.cat(logits[name]) - expected).abs().max().item()
        precision = torch.bfloat16 if name in narrow else model.dtype
        if not difference <= allowed_difference(expected, precision):
            raise WrongResult(f"{name} is off by {difference:.1e} from {BASELINE}")
        timings[name] = Timing(statistics.median(times[name]), difference, size)
    return timings


def allowed_difference(expected: Tensor, precision: torch.dtype) -> float:
    """Far more than rounding explains, and far less than a wrong mask does."""
    return 4 * torch.finfo(precision).eps ** 0.5 * expected.abs().max().item()


def _bytes_of(cache: Any) -> int:
    layers = [layer for layer in cache.layers if layer.is_initialized]
    tensors = [x.held.buffers() if hasattr(x, "held") else (x.keys, x.values) for x in layers]
    return sum(x.nbytes for of_a_layer in tensors for x in of_a_layer)


def _prefill(model: Any, prompt: Tensor, caches: dict[str, Any]) -> None:
    """It takes longer than all the steps, so it runs once, and the other caches get copies."""
    model.set_attn_implementation("attnfuse")
    for chunk in prompt.split(_PREFILL_CHUNK, dim=1):
        model.base_model(chunk, past_key_values=caches[OURS])
    for index, layer in enumerate(caches[OURS].layers):
        for name, cache in caches.items():
            if name != OURS and layer.is_initialized:
                cache.update(
                    *(x[:, :, : prompt.shape[1]] for x in (layer.keys, layer.values)), index
                )
