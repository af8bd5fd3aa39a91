"""The replay head at Qwen3-0.6B's shape: forward, backward, and adding into an existing dense `.grad`.

The masks are SmolLM2's. Hidden states and weights are random, since their values do not change the work.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import benchlib
import torch
import torch.nn.functional as F
from torch import Tensor

from prime_rl.algorithm.distributions import draw_weights, kept_from_draws
from prime_rl.inference.sampler import sample
from prime_rl.masks import SamplingMasks
from prime_rl.trainer.replay import full_scores, replay_logprobs
from prime_rl.trainer.replay.scores import logit_gaps

WIDTH = 1024
REPLAY, GATHER, PLAIN, CHUNKED = "replay head", "gathering each kept row", "full head, plain", "full head, chunked"
KEPT_MASS = "replay head, with the kept mass from four draws"


def plain_head(hidden: Tensor, weight: Tensor, tokens: Tensor, _: SamplingMasks) -> Tensor:
    return -F.cross_entropy((hidden @ weight.T).float(), tokens, reduction="none")


def chunked_head(hidden: Tensor, weight: Tensor, tokens: Tensor, _: SamplingMasks) -> Tensor:
    return full_scores(hidden, weight, tokens)[0]


def gathering_head(hidden: Tensor, weight: Tensor, tokens: Tensor, masks: SamplingMasks) -> Tensor:
    """Copies out a weight row for each kept id, with no padding."""
    ids, counts = (torch.from_numpy(array).to(hidden.device).long() for array in masks.to_ids())
    rows = torch.repeat_interleave(counts)
    logits = (F.embedding(ids, weight) * hidden.index_select(0, rows)).sum(dim=1).float()
    logits = logits - torch.segment_reduce(logits.detach(), "max", lengths=counts)[rows]
    return logits[ids == tokens[rows]] - torch.segment_reduce(logits.exp(), "sum", lengths=counts).log()


def main() -> None:
    parser = benchlib.parser(__doc__, rounds=3)
    parser.add_argument("--tokens", type=int, default=2048)
    args = parser.parse_args()
    torch.manual_seed(0)
    vocab_size, dtype = benchlib.QWEN3_VOCAB_SIZE, getattr(torch, benchlib.fastest_dtype(args.device))
    drawn = sample(benchlib.smollm2_logits(args.tokens), top_k=benchlib.TOP_K, top_p=benchlib.TOP_P, tail_samples=4)
    tokens, masks = drawn.tokens.to(args.device), SamplingMasks.from_ids(*drawn.masks.to_ids(), vocab_size)
    hidden = torch.randn(args.tokens, WIDTH, device=args.device).to(dtype).requires_grad_()
    weight = torch.randn(vocab_size, WIDTH, device=args.device).mul_(0.05).to(dtype).requires_grad_()
    weight.grad = torch.zeros_like(weight)

    tail_ids, tail_logprobs = (torch.from_numpy(each).to(args.device) for each in drawn.tails)

    def with_kept_mass(*inputs: Any) -> Tensor:
        logprobs = replay_logprobs(*inputs)
        draws = logprobs[:, None] + logit_gaps(hidden, weight, tokens, tail_ids)
        return logprobs + kept_from_draws(draws, draw_weights(tail_logprobs))

    def step(head: Callable[..., Tensor]) -> None:
        head(hidden, weight, tokens, masks).sum().backward()

    with torch.no_grad():
        inputs = hidden, weight, tokens, masks
        torch.testing.assert_close(replay_logprobs(*inputs), gathering_head(*inputs), atol=0.1, rtol=0)
    heads = {
        REPLAY: replay_logprobs,
        KEPT_MASS: with_kept_mass,
        GATHER: gathering_head,
        PLAIN: plain_head,
        CHUNKED: chunked_head,
    }
    arms = {name: partial(step, head) for name, head in heads.items()}
    timings = benchlib.interleave(arms, args.rounds, args.device, turn_s=0.3)
    title = f"{args.tokens} tokens x {WIDTH} x {vocab_size:,} in {dtype}, with {masks.counts.mean():.1f} ids a mask"
    benchlib.report(title, timings, args.device)

    replay, full = timings[REPLAY].median, min(timings[PLAIN].median, timings[CHUNKED].median)
    benchlib.verdict("Faster than the faster full head", full / replay, at_least=30)
    benchlib.verdict("The same with the kept mass", full / timings[KEPT_MASS].median, at_least=100)
    benchlib.verdict("Faster than gathering", timings[GATHER].median / replay, at_least=3)
    allowance = weight.nbytes + 0.1 * args.tokens * vocab_size * weight.element_size()
    extra = benchlib.extra_bytes(arms[REPLAY], args.device)
    benchlib.verdict(f"Extra memory, {extra / 2**20:.0f} MiB, against its allowance", extra / allowance, at_most=1)
    weight.grad = None
    extra = benchlib.extra_bytes(arms[REPLAY], args.device)
    benchlib.verdict(f"The same with no .grad yet, {extra / 2**20:.0f} MiB", extra / allowance, at_most=1)


if __name__ == "__main__":
    main()
