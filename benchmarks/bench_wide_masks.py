"""The head on many wide masks, in bfloat16: its memory beyond inputs, results and gradients, and its time.

A forward and backward pass into an existing float32 `.grad`, as in the trainer, or with `--no-grad-yet` into none. The
default width is small, so that the arms take seconds. Only the time depends much on it.
"""

import time
from collections.abc import Callable
from functools import partial

import benchlib
import numpy as np
import torch
from torch import Tensor

from prime_rl.masks import SamplingMasks
from prime_rl.trainer.replay import mask_logprobs, replay_logprobs

MOST_MB = 400


def main() -> None:
    parser = benchlib.parser(__doc__, rounds=1)
    parser.add_argument("--tokens", type=int, default=32_000)
    parser.add_argument("--ids", type=int, default=4700, help="in each mask")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--vocab-size", type=int, default=benchlib.QWEN3_VOCAB_SIZE)
    parser.add_argument("--no-grad-yet", action="store_true")
    parser.add_argument("--arms", nargs="+", default=["replay_logprobs", "mask_logprobs"])
    args = parser.parse_args()
    torch.manual_seed(0)
    masks, tokens = benchlib.spread_masks(np.full(args.tokens, args.ids), args.vocab_size)
    random = partial(torch.randn, device=args.device, dtype=torch.bfloat16)
    hidden, weight = random(args.tokens, args.width), random(args.vocab_size, args.width).mul_(args.width**-0.5)
    hidden.requires_grad_(), weight.requires_grad_()
    if not args.no_grad_yet:
        weight.grad_dtype = torch.float32
        weight.grad = torch.ones_like(weight, dtype=torch.float32)
    heads: dict[str, Callable[[Tensor, SamplingMasks], Tensor]] = {
        "replay_logprobs": lambda hidden, masks: replay_logprobs(hidden, weight, tokens[: len(masks)], masks),
        "mask_logprobs": lambda hidden, masks: mask_logprobs(hidden, weight, masks),
    }
    timings, extra_mb = {name: benchlib.Timing([]) for name in args.arms}, dict.fromkeys(args.arms, 0.0)

    def run(name: str) -> None:
        started = time.perf_counter()
        heads[name](hidden, masks).sum().backward()
        hidden.grad[-1].tolist()  # waits for a GPU
        timings[name].seconds.append(time.perf_counter() - started)

    for name in args.arms * args.rounds:
        heads[name](hidden[:8], masks[:8]).sum().backward()  # compiles the kernels
        hidden.grad, weight.grad = None, None if args.no_grad_yet else weight.grad
        result_bytes = 4 * args.tokens * (args.ids if name == "mask_logprobs" else 1)
        allowed = result_bytes + hidden.nbytes + args.no_grad_yet * weight.nbytes
        extra_mb[name] = max(extra_mb[name], (benchlib.extra_bytes(partial(run, name), args.device) - allowed) / 1e6)
    title = f"{args.tokens:,} masks of {args.ids:,} ids x {args.width} x {args.vocab_size:,}"
    benchlib.report(title, timings, args.device)
    for name, mb in extra_mb.items():
        benchlib.verdict(f"Extra memory of {name}, {mb:.0f} MB, against {MOST_MB}", mb / MOST_MB, at_most=1)


if __name__ == "__main__":
    main()
