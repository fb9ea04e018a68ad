"""What `FlopCounterMode` counts for a cache's step. This loads only once that mode has."""

from functools import partial
from typing import Any

from torch.utils.flop_counter import register_flop_formula

from attnfuse_core import Options
from attnfuse_core.layout import bhsd_shape
from attnfuse_ops.cache.op import STORE_FIELDS, split
from attnfuse_ops.library.flops import count, values_of


def _cached(op: Any, *inputs: Any, out_val: Any, **settings: Any) -> int:
    """It is asked after the step, so the lengths include the new tokens."""
    store, slots, new = split(op, inputs)
    options = Options(**settings)
    offsets = new.cu_seqlens_kv if new.cu_seqlens_q is None else new.cu_seqlens_q
    batch = bhsd_shape(new.q, options.layout)[0] if offsets is None else offsets.shape[0] - 1
    held: Any = store.room
    if lengths := values_of(store.held):
        held = [lengths[slot] for slot in values_of(slots) or range(batch)]
    return count(new._replace(cu_seqlens_q=offsets), options, backward=False, held=held)


for _op in STORE_FIELDS:
    register_flop_formula(_op.overloadpacket, get_raw=True)(partial(_cached, _op))
