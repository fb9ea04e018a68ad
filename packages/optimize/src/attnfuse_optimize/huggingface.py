"""The pass for transformers' models: our attention, and our layers in `generate`'s cache."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from attnfuse_hf import register_transformers
from attnfuse_hf.torch_private import implementation_of, set_implementation
from attnfuse_optimize.bytecode import names_used
from attnfuse_optimize.changes import Change
from attnfuse_optimize.sdpa import Activated
from attnfuse_optimize.survey import Survey

_OURS = "attnfuse"
# What transformers picks by itself. Any other was the user's choice.
_DEFAULTS = (None, "eager", "sdpa")


class _NeedsRegistering(Change):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may be loaded by a process in which transformers has not heard of us."""
        vars(self).update(state)
        _register()


class OurAttention(_NeedsRegistering):
    def __init__(self, configs: list[Any]) -> None:
        self.before = [(config, implementation_of(config)) for config in configs]

    def apply(self, module: nn.Module) -> None:
        for config, _ in self.before:
            set_implementation(config, _OURS)

    def undo(self, module: nn.Module) -> None:
        for config, implementation in self.before:
            if implementation_of(config) == _OURS:
                set_implementation(config, implementation)


class OurCacheLayers(_NeedsRegistering):
    def __init__(self, attribute: str) -> None:
        self.attribute = attribute

    def apply(self, module: nn.Module) -> None:
        vars(module)[self.attribute] = True

    def undo(self, module: nn.Module) -> None:
        del vars(module)[self.attribute]


def use_our_attention_and_cache(survey: Survey) -> None:
    if "transformers.modeling_utils" not in sys.modules:  # It takes seconds to import.
        return
    for model in dict.fromkeys(_outermost_models(survey.model)):
        try:
            _register()
        except ImportError as error:
            survey.leave(model, str(error))
            continue
        _switch_attention(survey, model)
        _switch_caches(survey, model)
    # Those of a model that was left, or of a part that was given without its model.
    for layer in filter(_uses_the_interface, survey.unsettled()):
        survey.settle(layer)
        config = _config_of(layer)
        chosen = None if config is None else implementation_of(config)
        if chosen == "sdpa":
            survey.change(layer, Activated(), Activated.EFFECT)
        elif chosen != _OURS:
            survey.leave(layer, f"it runs as attn_implementation={chosen or 'eager'!r}")


def _uses_the_interface(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in names_used(module)


def _register() -> None:
    register_transformers()
    from attnfuse_hf.generation import watch_default_caches

    watch_default_caches()


def _outermost_models(module: nn.Module) -> Iterator[nn.Module]:
    from transformers import PreTrainedModel

    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)


def _switch_attention(survey: Survey, model: nn.Module) -> None:
    """All of a model's layers switch or none, as one part may make the mask for another."""
    layers = [*filter(_uses_the_interface, model.modules())]
    if not layers:
        return
    configs = [*{id(x): x for x in _configs_above(model, set(layers))}.values()]
    if obstacle := _obstacle(model, layers, configs):
        survey.leave(model, f"it keeps its attn_implementation, as {obstacle}")
        return
    what = f"attn_implementation='attnfuse' in {len(layers)} of its modules"
    survey.change(model, OurAttention(configs), what)
    for layer in layers:
        survey.settle(layer)


def _config_of(module: nn.Module) -> Any:
    from transformers import PretrainedConfig  # the spelling that transformers 4 has too

    config = vars(module).get("config")
    return config if isinstance(config, PretrainedConfig) else None


def _configs_above(module: nn.Module, layers: set[nn.Module]) -> list[Any]:
    """Those of these layers and of their ancestors. A backbone with no such layer has none."""
    found = [config for child in module.children() for config in _configs_above(child, layers)]
    if (found or module in layers) and (config := _config_of(module)) is not None:
        found.append(config)
    return found


def _obstacle(model: nn.Module, layers: list[nn.Module], configs: list[Any]) -> str | None:
    from transformers import PreTrainedModel

    from attnfuse_hf.models import layer_table_of, refused_keyword_of

    if not configs:
        return "its attention layers have no configuration"
    for config in configs:
        if (chosen := implementation_of(config)) not in (*_DEFAULTS, _OURS):
            return f"{chosen!r} was chosen for it"
        if getattr(config, "output_attentions", False):
            return "its configuration asks for the weights"
    is_on_a_gpu = any(x.is_cuda for x in model.parameters())
    if is_on_a_gpu and all(implementation_of(config) == "sdpa" for config in configs):
        return "torch's own kernels on a GPU stand until a measurement says otherwise"
    parts = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
    for kind in {type(x) for x in parts if any(x.config is config for config in configs)}:
        if table := layer_table_of(kind):
            return f"it takes its layers from {table}"
    for layer_kind in {type(layer) for layer in layers}:
        if keyword := refused_keyword_of(layer_kind):
            return f"attnfuse can't honour its {keyword}"
    return None


def _switch_caches(survey: Survey, model: nn.Module) -> None:
    from transformers import GenerationMixin

    from attnfuse_hf.generation import USES_OUR_LAYERS, caches_keys

    for part in model.modules():
        if not isinstance(part, GenerationMixin) or USES_OUR_LAYERS in vars(part):
            continue
        if (config := _config_of(part)) is None or not caches_keys(config):
            continue
        settings = getattr(part, "generation_config", None)
        # `generate` takes "hybrid" for no choice.
        if (chosen := getattr(settings, "cache_implementation", None)) not in (None, "hybrid"):
            survey.leave(part, f"generate keeps the {chosen!r} cache that was chosen for it")
            continue
        what = "generate's cache grows in place"
        if config.is_encoder_decoder:
            what += ", and beams share its cross-attention keys"
        survey.change(part, OurCacheLayers(USES_OUR_LAYERS), what)
