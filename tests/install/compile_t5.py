"""A user's script, which never imports attnfuse. It saves what it sees to the file it is given."""

import sys

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

MODEL = "google-t5/t5-small"

model = AutoModelForSeq2SeqLM.from_pretrained(MODEL, attn_implementation="eager").eval()
tokenizer = AutoTokenizer.from_pretrained(MODEL)
inputs = {
    **tokenizer("translate English to German: The house is wonderful.", return_tensors="pt"),
    "decoder_input_ids": tokenizer("<pad> Das Haus ist wunderbar.", return_tensors="pt").input_ids,
    "use_cache": False,
}

compiled = torch.compile(model, backend="attnfuse", fullgraph=True)
with torch.no_grad():
    eager_logits = model(**inputs).logits
    compiled(**inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        logits = compiled(**inputs).logits

ours = [module for name, module in sys.modules.items() if name.startswith("attnfuse")]
seen = {
    "events": [event.name for event in profile.events()],
    "logits": logits,
    "eager_logits": eager_logits,
    "modules": [m.__file__ for m in ours if hasattr(m, "__file__")],
}
torch.save(seen, sys.argv[1])
