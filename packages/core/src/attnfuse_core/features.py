"""The words in which a call says what it needs, and a backend what it offers."""

import enum


class Feature(enum.Enum):
    """What a call can ask for beyond plain attention. The values are the words of a refusal."""

    GROUPED_HEADS = "grouped heads"
    UNEQUAL_HEAD_DIMS = "a v head dim unlike q's"
    CAUSAL = "causal masking"
    WINDOW = "a sliding window"
    SOFTCAP = "softcap"
    BIAS = "a bias"
    ALIBI = "ALiBi"
    MASK = "a boolean mask"
    SPARSE_MASK = "a sparse mask"
    RESET = "a mask that resets scores"
    SINKS = "sinks"
    LENGTHS = "q_lens or kv_lens"
    PACKED = "packed sequences"
    PAGED = "paged keys and values"
    DROPOUT = "dropout"
    FP8 = "FP8 inputs"
    QUANTIZED_KV = "8-bit keys and values with scales"
    CENTERED_KEYS = "8-bit keys that are stored relative to a center"
    NARROW_KV = "16-bit keys and values with float32 queries"
    SCORE_MOD = "score_mod"
    SCORE_PROGRAM = "score_mod as a program"
    LSE = "returning lse"
    BACKWARD = "gradients"
    BIAS_GRADIENT = "the gradient of a bias"
    ALIBI_GRADIENT = "the gradient of ALiBi slopes"
    SINKS_GRADIENT = "the gradient of sinks"
    CAPTURED_GRADIENT = "the gradient of a tensor in score_mod"
    DESCALE_GRADIENT = "the gradient of FP8 scales"
    LSE_GRADIENT = "gradients through lse"
    PAGED_GRADIENT = "gradients with paged keys and values"
    LEFT_PADDING = "left-padded keys"
    # A kernel can skip left padding by numbering the keys from its end, unless these need numbers.
    INDEXED_LEFT_PADDING = (
        "left-padded keys with a bias, a mask, dropout, score_mod, top-left alignment or gradients"
    )
    BATCH_INVARIANCE = "giving the same bits in any batch"


class Trait(enum.Enum):
    """How a backend works, where that changes what its callers must do."""

    QUADRATIC = "holds every score in memory, so that falling back to it is worth a warning"
    TORCHS_KERNELS = "runs kernels that torch's SDPA has too, so it can't outrun that"
    UNORDERED_SUMS = "repeats its gradients on a GPU only in torch's deterministic mode"
    TRUSTS_LSE = "rebuilds weights in backward from lse, with no new sum over the keys"
    ACCEPTS_GLOBAL_LSE = "does that only if the problem is `partial`, at some cost in accuracy"
    READS_PADDING = "multiplies whole tiles of keys, so it copies them unless the padding is finite"
    DEFINED_DROPOUT = "drops the elements that the definition does, so others can replay it"
    ANY_MEMORY_ORDER = "returns results in the memory orders that the problem asks for"
