"""What a tiny model of any type gives."""

import torch
from torch.utils._pytree import tree_leaves

from tests.hf import tiny


def outputs(model, inputs):
    """A query that sees only padding has no right answer, so its results are left out."""
    torch.manual_seed(0)
    results = [x for x in tree_leaves(dict(model(**inputs))) if torch.is_tensor(x)]
    real = inputs.get("attention_mask")
    return [
        x[real.bool()] if real is not None and x.shape[:2] == real.shape else x for x in results
    ]


def generated(model, inputs, way):
    # BLIP writes to its prompt.
    inputs = {name: x.clone() for name, x in inputs.items() if name != "decoder_input_ids"}
    settings = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0, "output_logits": True}
    if model.config.is_encoder_decoder:
        settings["decoder_start_token_id"] = 1
    result = model.generate(**inputs, **settings, **way, return_dict_in_generate=True)
    return result.sequences, result.logits


def expectations(model, ways):
    """What it gives, in forward and with each of these settings of `generate` that works."""
    failures = []
    for inputs in tiny.guesses_at_inputs(model):
        try:
            expected = {"forward": outputs(model, inputs)}
        except Exception as error:
            failures.append(error)
            continue
        for name, way in ways.items() if model.can_generate() else ():
            try:
                expected[name] = generated(model, inputs, way)
            except Exception as error:
                print(f"it can't generate with {way}: {error!r}")
        return inputs, expected
    raise tiny.NotBuildable(failures)
