"""Rows long enough to fill a GPU kernel's pipeline. In the table's, most tiles are edges."""

from tests.conformance.table import CAUSAL, Row


def _row(dims=(128, 128), lengths=(1100, 1100), **fields):
    return Row(**{"batch": 1, "heads": (2, 1)} | fields, dims=dims, lengths=lengths)


GEMMA = {**CAUSAL, "window": (800, None), "softcap": 4.0}
LONG_ROWS = {
    "causal": _row(options=CAUSAL),
    "plain_64": _row((64, 64), (600, 2100)),
    "causal_192_128": _row((192, 128), (520, 520), options=CAUSAL),
    "causal_256": _row((256, 256), (520, 520), options=CAUSAL),
    "softcap_window_sinks": _row(gain=2.0, options=GEMMA, sinks=True),
    "bias_and_mask": _row((64, 64), (400, 600), bias="1hqk", mask="b1qk"),
    "sparse": _row((64, 64), (1500, 1500), mask="11qk", sparse="documents"),
    "dropout": _row(lengths=(400, 600), options={"dropout": 0.1}),
    "packed": _row(layout="thd", batch=3, rooms=((700, 0, 130), (700, 5, 450)), options=CAUSAL),
    "paged_prefill": _row(lengths=(300, 1100), kv_lens=(1001,), page_size=16, options=CAUSAL),
    # At most 128 programs split the keys, so that each of them still has eight steps.
    "decode": _row(lengths=(1, 66000), gain=2.0),
    "paged_decode": _row(lengths=(1, 66000), gain=2.0, kv_lens=(65999,), page_size=64),
}


def trains(row):
    return row.page_size is None and row.lengths[0] > 1
