"""The whole CPU sampler, against one read of the logits and against vLLM's PyTorch top-k/top-p alone."""

import os

import benchlib
import torch
from benchlib import TOP_K, TOP_P

from prime_rl.inference.sampler import sample

READ, VLLM = "one read (amax)", "vLLM's PyTorch top-k/top-p"
BOTH, TOP_P_ALONE = f"sparse sampler, top_k {TOP_K} and top_p {TOP_P}", f"sparse sampler, top_p {TOP_P} alone"


def main() -> None:
    parser = benchlib.parser(__doc__)
    parser.add_argument("--rows", type=int, default=384)
    parser.add_argument("--vocab-size", type=int, default=benchlib.QWEN3_VOCAB_SIZE)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    args = parser.parse_args()
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits = benchlib.smollm2_logits(args.rows, args.vocab_size).to(args.device, getattr(torch, args.dtype))
    seeds = torch.arange(args.rows)
    top_k = torch.full((args.rows,), TOP_K, device=args.device)
    top_p = torch.full((args.rows,), TOP_P, device=args.device)
    arms = {
        READ: lambda: logits.amax(dim=1),
        # vLLM's sampler also begins with a float32 copy, which this function then overwrites.
        VLLM: lambda: apply_top_k_top_p_pytorch(logits.to(torch.float32, copy=True), top_k, top_p),
    }
    if args.device == "cpu":
        arms[BOTH] = lambda: sample(logits, temperature=1.0, top_k=top_k, top_p=top_p, seeds=seeds)
        arms[TOP_P_ALONE] = lambda: sample(logits, temperature=1.0, top_p=top_p, seeds=seeds)

    timings = benchlib.interleave(arms, args.rounds, args.device)
    benchlib.report(f"Sampling from {args.rows} x {args.vocab_size:,} logits in {args.dtype}", timings, args.device)
    if args.device != "cpu":
        print("On a GPU the server uses vLLM's sampler, so there is no ratio. bench_capture.py times our part.")
        return
    benchlib.verdict("Time against one read", timings[BOTH].median / timings[READ].median, at_most=3)
    benchlib.verdict("Faster than vLLM", timings[VLLM].median / timings[BOTH].median, at_least=100)
    benchlib.verdict("Top-p alone against one read", timings[TOP_P_ALONE].median / timings[READ].median, at_most=8)


if __name__ == "__main__":
    main()
