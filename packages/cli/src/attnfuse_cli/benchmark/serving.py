"""A whole model's throughput under transformers' continuous batching, by its attention."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attnfuse_cli.benchmark.generation import allowed_difference
from attnfuse_cli.benchmark.measure import WrongResult

# The most tokens in a step. sdpa scores each against the keys of every request in that step, so
# it does better with few than with transformers' default, which is the last.
STEP_TOKENS = (256, 1024, 8192)
_PAGE = 256


class Throughput(NamedTuple):
    seconds: float
    tokens_a_second: float  # of prompts and answers together
    same_answers: int  # as the first contender's


def mixed_prompts(model: Any, count: int, longest: int) -> list[list[int]]:
    """Random tokens, in lengths spread evenly from a tenth of `longest`, and shuffled."""
    generator = torch.Generator().manual_seed(0)
    vocabulary = model.config.get_text_config().vocab_size
    lengths = torch.linspace(longest, math.ceil(longest / 10), count).long()
    shuffled = lengths[torch.randperm(count, generator=generator)].tolist()
    return [torch.randint(vocabulary, (n,), generator=generator).tolist() for n in shuffled]


def time_serving(
    model: Any, prompts: list[list[int]], new_tokens: int, advance: Callable[[], None]
) -> dict[str, Throughput]:
    """One `generate_batch` for each contender, from the call to the last answer."""
    import attnfuse_hf as hf

    hf.register_transformers()
    model.set_attn_implementation("attnfuse")
    _serve(model, [prompts[0][:8]], 2, STEP_TOKENS[0])  # The first call imports and plans.
    tokens = sum(len(prompt) + new_tokens for prompt in prompts)
    throughputs, expected = {}, None
    for step_tokens in STEP_TOKENS:
        for attention in ("sdpa", "attnfuse"):
            name = f"{attention}, {step_tokens} tokens a step"
            model.set_attn_implementation(attention)
            start = time.perf_counter()
            answers = _serve(model, prompts, new_tokens, step_tokens)
            seconds = time.perf_counter() - start
            expected = expected or answers
            same = _count_same(name, answers, expected, model.dtype)
            throughputs[name] = Throughput(seconds, tokens / seconds, same)
            advance()
    return throughputs


def _serve(model: Any, prompts: list[list[int]], new_tokens: int, step_tokens: int) -> list[Any]:
    import transformers

    pages = sum(math.ceil((len(prompt) + new_tokens) / _PAGE) for prompt in prompts)
    config = transformers.ContinuousBatchingConfig(
        num_blocks=math.ceil(1.25 * pages),  # The scheduler keeps a fifth in reserve.
        max_batch_tokens=step_tokens,
        return_logprobs=True,
    )
    config.auto_switch_to_flash = False
    greedy = transformers.GenerationConfig(max_new_tokens=new_tokens, eos_token_id=-1)
    answers = list(model.generate_batch(prompts, greedy, config).values())
    errors = [answer.error for answer in answers if answer.error is not None]
    if errors or len(answers) != len(prompts):
        raise WrongResult(f"generate_batch failed: {errors[0] if errors else 'it lost requests'}")
    return answers


def _count_same(name: str, answers: list[Any], expected: list[Any], dtype: torch.dtype) -> int:
    """Rounding may break a tie the other way, but must not change how likely the winner is."""
    same = 0
    for pair in zip(answers, expected, strict=True):
        differs = torch.ne(*(torch.tensor(x.generated_tokens) for x in pair))
        shared = int((differs.cumsum(0) == 0).sum()) + 1
        got, wanted = (torch.tensor(x.logprobs[:shared]) for x in pair)
        difference = (got - wanted).abs().max().item()
        # The 1 allows for a log-probability of 0.
        if not difference <= allowed_difference(wanted - 1, dtype):
            raise WrongResult(f"{name} is off by {difference:.1e} in a log-probability")
        same += not differs.any()
    return same
