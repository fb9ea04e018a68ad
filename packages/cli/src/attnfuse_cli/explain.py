"""Say which backend would run a call and why the others refuse, on this machine or another GPU."""

import argparse
import json
import re
from typing import Any

import torch
from torch import Tensor

from attnfuse_cli.common import DTYPES, CommandError, positive
from attnfuse_core import Gpu, Options, Problem, Tensors, check_call, from_bhsd, gpu_of
from attnfuse_core.validation import MAX_LENGTH
from attnfuse_ops import explain_problem, installed_backends


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("where").add_argument
    add("--device", choices=["cpu", "cuda"], help="default: cuda with --arch or a GPU, else cpu")
    add("--arch", type=_arch, metavar="smNN", help="a GPU that need not be here, such as sm90")
    add("--cudnn", type=_version, metavar="X.Y[.Z]", help="with --arch; default: torch's own")
    add("--backend", choices=list(installed_backends()), help="ask about forcing this backend")

    add = parser.add_argument_group("shapes").add_argument
    add("--dtype", choices=DTYPES, default="bfloat16")
    add("--layout", choices=["bhsd", "bshd", "sbhd", "thd"], default="bhsd")
    add("--batch", type=positive, default=2)
    add("--heads", type=positive, default=8)
    add("--kv-heads", type=positive, help="default: --heads")
    add("--q-len", type=positive, default=1024)
    add("--kv-len", type=positive, default=1024)
    add("--head-dim", type=positive, default=128)
    add("--v-head-dim", type=positive, help="default: --head-dim")

    add = parser.add_argument_group("features").add_argument
    add("--causal", action="store_true")
    add("--window", nargs=2, type=_bound, metavar=("LEFT", "RIGHT"), help="each a number or none")
    add("--align", choices=["bottom_right", "top_left"], default="bottom_right")
    add("--scale", type=float)
    add("--softcap", type=float)
    add("--dropout", type=float, default=0.0)
    add("--page-size", type=positive, help="keys and values lie in pages of this many tokens")
    add("--backward", choices=["flash"], help="with --training: whose kernel gives the gradients")
    for flag, meaning in {
        "--bias": "a [1, Hq, Sq, Skv] bias",
        "--bias-gradient": "a bias that is trained; implies --bias and --training",
        "--mask": "a boolean mask",
        "--sparse": "a SparseMask",
        "--int8": "int8 k and v, with a scale for each token and head",
        "--alibi": "ALiBi slopes",
        "--sinks": "a sink for each head",
        "--lengths": "q_lens and kv_lens",
        "--fp8": "E4M3 q, k and v with scales; --dtype is then the output's",
        "--lse": "return_lse=True",
        "--training": "gradients for q, k, v and any sinks",
        "--deterministic": "as under torch.use_deterministic_algorithms(True)",
    }.items():
        add(flag, action="store_true", help=meaning)


def run(args: argparse.Namespace) -> None:
    device, gpu = _where(args)
    tensors = _tensors(args)
    options = _options(args)
    if args.int8 and options.gradients:
        raise CommandError("--int8 is for inference, so it can't go with gradients")
    try:
        check_call(tensors, options)
    except ValueError as error:
        raise CommandError(error) from error
    problem = Problem.of(tensors, options)._replace(device=device, gpu=gpu, fp8=args.fp8)
    if problem.fp8 and problem.training:
        raise CommandError("--fp8 is for inference, so it can't go with gradients")
    explanation = explain_problem(problem)
    if args.json:
        print(json.dumps({x: getattr(explanation, x) for x in ("backend", "refused", "measured")}))
    else:
        print(explanation)


def _where(args: argparse.Namespace) -> tuple[torch.device, Gpu | None]:
    if args.arch is not None:
        if args.device == "cpu":
            raise CommandError("--arch describes a GPU, so it can't go with --device cpu")
        cudnn = args.cudnn or torch.backends.cudnn.version()
        return torch.device("cuda", 0), Gpu(args.arch, cudnn, present=False)
    if args.cudnn is not None:
        raise CommandError("--cudnn needs --arch")
    if args.device != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
        return device, gpu_of(device)
    if args.device == "cuda":
        raise CommandError("there is no GPU here: name one with --arch, such as --arch sm90")
    return torch.device("cpu"), None


def _tensors(args: argparse.Namespace) -> Tensors:
    """The call's tensors, with no memory behind them."""
    batch, heads, packed = args.batch, args.heads, args.layout == "thd"
    kv_heads, v_head_dim = args.kv_heads or heads, args.v_head_dim or args.head_dim

    def empty(*shape: int, dtype: torch.dtype = DTYPES[args.dtype]) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def tokens(heads: int, length: int, width: int) -> Tensor:
        rows = (1, heads, batch * length) if packed else (batch, heads, length)
        return from_bhsd(empty(*rows, width), args.layout)

    def integers(*shape: int, present: bool = True) -> Tensor | None:
        return empty(*shape, dtype=torch.int32) if present else None

    widths, paged = (args.head_dim, v_head_dim), args.page_size is not None
    if paged:
        pages = -(-args.kv_len // args.page_size)
        k, v = (empty(batch * pages, kv_heads, args.page_size, width) for width in widths)
    else:
        k, v = (tokens(kv_heads, args.kv_len, width) for width in widths)
    scores = (args.q_len, args.kv_len)
    tensors = Tensors(
        tokens(heads, args.q_len, args.head_dim),
        k,
        v,
        biases=[empty(1, heads, *scores)] if args.bias or args.bias_gradient else [],
        alibi=empty(heads, dtype=torch.float32) if args.alibi else None,
        sinks=empty(heads) if args.sinks else None,
        mask=empty(*scores, dtype=torch.bool) if args.mask else None,
        q_lens=integers(batch, present=args.lengths),
        kv_lens=integers(batch, present=args.lengths or paged),
        cu_seqlens_q=integers(batch + 1, present=packed),
        cu_seqlens_kv=integers(batch + 1, present=packed and not paged),
        page_table=integers(batch, pages) if paged else None,
        seed=empty(dtype=torch.int64),
    )
    if args.sparse:
        tensors = tensors._replace(
            sparse_queries=integers(1, 1, args.q_len, 5),
            sparse_keys=integers(1, 1, 2, args.kv_len),
            sparse_runs=integers(2, 4),
        )
    if args.int8:
        scales = empty(*k.shape[:-1], 1, dtype=torch.float32)
        k, v = k.to(torch.int8), v.to(torch.int8)
        tensors = tensors._replace(k=k, v=v, k_scale=scales, v_scale=scales)
    return tensors


def _options(args: argparse.Namespace) -> Options:
    trained = ["q", "k", "v"] if args.training or args.bias_gradient else []
    trained += ["sinks"] if trained and args.sinks else []
    trained += ["bias0"] if args.bias_gradient else []
    same = ("layout", "scale", "causal", "align", "softcap", "dropout", "backend", "deterministic")
    settings: dict[str, Any] = {name: getattr(args, name) for name in same}
    left, right = args.window or (None, None)
    return Options(
        **settings,
        window_left=left,
        window_right=right,
        max_seqlen_q=args.q_len if args.layout == "thd" else None,
        max_seqlen_kv=args.kv_len if args.layout == "thd" or args.page_size else None,
        return_lse=args.lse,
        backward=args.backward,
        gradients=",".join(trained),
    )


def _arch(text: str) -> int:
    if not (match := re.fullmatch(r"(?:sm_?)?(\d{2,3})[af]?", text)):
        raise argparse.ArgumentTypeError(f"must look like sm90, got {text!r}")
    return int(match[1])


def _version(text: str) -> int:
    """9.10 stands for the last of the 9.10 releases."""
    if not (match := re.fullmatch(r"([1-9]\d?)\.(\d\d?)(?:\.(\d\d?))?", text)):
        raise argparse.ArgumentTypeError(f"must look like 9.11 or 9.10.2, got {text!r}")
    return 10000 * int(match[1]) + 100 * int(match[2]) + int(match[3] or 99)


def _bound(text: str) -> int | None:
    if text.lower() != "none" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a number of keys or none, got {text!r}")
    return min(int(text), MAX_LENGTH) if text.isdecimal() else None  # No sequence is longer.
