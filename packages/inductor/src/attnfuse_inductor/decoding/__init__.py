"""`attnfuse.incremental`: runs a decoder on its new tokens only, with a KV cache."""
