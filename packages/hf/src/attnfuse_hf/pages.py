"""What a paged cache tells a layer's attention, beside the keys that it hands to the model."""

from typing import NamedTuple

from torch import Tensor

from attnfuse_core import UnsupportedError


class Pages(NamedTuple):
    """In `attention`'s terms."""

    k: Tensor
    v: Tensor
    page_table: Tensor
    kv_lens: Tensor


class PagedStep(NamedTuple):
    # Some models pass their window only to their mask, and continuous batching has no mask.
    sliding_window: int | None
    pages: Pages | None  # None if the model was handed all the keys
    handed_key: Tensor
    handed_value: Tensor

    def pages_for(self, key: Tensor, value: Tensor) -> Pages | None:
        if self.pages is not None and not (key is self.handed_key and value is self.handed_value):
            raise UnsupportedError(
                "attn_implementation='attnfuse' can't batch this model continuously: it changes "
                "keys or values after caching them, so they can't be read in place. Use `generate`"
            )
        return self.pages
