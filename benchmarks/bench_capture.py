"""Mask capture for one decode step on each mask path: the bytes sent to the host, and the host's time."""

import sys
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from benchlib import QWEN3_VOCAB_SIZE, TOP_K, TOP_P, interleave, parser, report, smollm2_logits, verdict
from vllm.v1.worker.cpu.sampler import CPUSamplingMaskTensors
from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors

from prime_rl.inference.patches import SparseSamplingMaskTensors
from prime_rl.inference.patches.bitset_capture import BitsetSamplingMaskTensors

TIES = 3  # ids past top-k


def processed_logits(rows: int, vocab_size: int, keep_ties: bool) -> torch.Tensor:
    """Top-k and top-p. vLLM's GPU sampler trims ties at the k-th logit; its PyTorch one keeps them."""
    logits = smollm2_logits(rows, vocab_size)
    values, ids = logits.topk(TOP_K)
    if keep_ties:  # With top-k alone, so that nearly every row overflows.
        return logits.masked_fill_(logits < values[:, -1:], -torch.inf)
    probabilities = values.softmax(-1)
    values[probabilities.cumsum(-1) - probabilities >= TOP_P] = -torch.inf
    return logits.fill_(-torch.inf).scatter_(1, ids, values)


def bytes_to_host(captured) -> int:
    """What a GPU would send: all that `to_cpu_nonblocking` moves, and the bitsets that are fetched afterwards."""
    if isinstance(captured, CPUSamplingMaskTensors):
        captured = SamplingMaskTensors(*captured)
    on_device = type(captured)(*(field.to("meta") if torch.is_tensor(field) else field for field in captured))
    sent = []
    with patch.object(torch.Tensor, "to", lambda tensor, *_, **__: sent.append(tensor.nbytes)):
        on_device.to_cpu_nonblocking()
    if isinstance(captured, SparseSamplingMaskTensors):
        sent.append(captured.overflow_bitsets[captured.counts > captured.token_ids.shape[1]].nbytes)
    return sum(sent)


def measure(title: str, logits: torch.Tensor, device: str, rounds: int) -> tuple[dict[str, int], dict[str, float]]:
    stock = SamplingMaskTensors if device == "cuda" else CPUSamplingMaskTensors
    paths = {"sparse": SparseSamplingMaskTensors, "stock": stock, "bitset": BitsetSamplingMaskTensors}
    first_rows = torch.arange(len(logits) + 1, dtype=torch.int32, device=device)
    step = logits.to(device), first_rows, torch.ones_like(first_rows[1:]), TOP_K
    captures = {name: partial(tensors.from_logits, *step) for name, tensors in paths.items()}
    sizes = {name: bytes_to_host(capture()) for name, capture in captures.items()}
    on_host = {name: capture().to_cpu_nonblocking() for name, capture in captures.items()}
    if device == "cuda":
        torch.cuda.synchronize()
    expected = logits.isfinite().nonzero()[:, 1].numpy()
    if not all(np.array_equal(masks.tolists().token_ids, expected) for masks in on_host.values()):
        sys.exit("The mask paths disagree.")

    arms = {f"{name}: from_logits": capture for name, capture in captures.items()}
    arms |= {f"{name}: tolists": masks.tolists for name, masks in on_host.items()}
    timings = interleave(arms, rounds, device)
    overflowing = int((on_host["sparse"].counts > TOP_K).sum())
    report(f"{len(logits)} x {logits.shape[1]:,}, {title}: {overflowing} rows overflow", timings, device)
    print("To the host:", ", ".join(f"{name} {size / 2**20:.3f} MiB" for name, size in sizes.items()))
    return sizes, {name: timings[f"{name}: tolists"].median for name in paths}


def sweep(logits: torch.Tensor, top_ks: list[int], device: str, rounds: int) -> None:
    """From the device's tensors to the scheduler's lists, so that on a GPU both sides pay for their copies."""
    stock = SamplingMaskTensors if device == "cuda" else CPUSamplingMaskTensors
    first_rows = torch.arange(len(logits) + 1, dtype=torch.int32, device=device)
    values, ids = logits.topk(min(max(top_ks) + TIES, logits.shape[1]))
    print(
        f"\n`tolists` on {len(logits)} rows\n\n| top_k | Truncation | sparse | stock | stock / sparse |\n{'|---' * 5}|"
    )
    ratios = []
    for top_k in top_ks:
        places, probabilities = torch.arange(values.shape[1]), values.softmax(-1)
        cuts = {
            f"with top_p {TOP_P}": (places < top_k) & (probabilities.cumsum(-1) - probabilities < TOP_P),
            "alone": places < top_k,
            "alone, and every row overflows": places < top_k + TIES,
        }
        for name, kept in cuts.items():
            processed = torch.full_like(logits, -torch.inf).scatter_(1, ids, values.where(kept, -torch.inf))
            step = processed.to(device), first_rows, torch.ones_like(first_rows[1:]), top_k
            arms = {"sparse": SparseSamplingMaskTensors.from_logits(*step), "stock": stock.from_logits(*step)}
            if not all(map(np.array_equal, *(masks.tolists() for masks in arms.values()))):
                sys.exit("The mask paths disagree.")
            timings = interleave({arm: masks.tolists for arm, masks in arms.items()}, rounds, device, turn_s=0.03)
            ratios.append(timings["stock"].median / timings["sparse"].median)
            print(f"| {top_k} | {name} | {timings['sparse']} | {timings['stock']} | {ratios[-1]:.2f} |")
    verdict("tolists, stock against sparse, at the least", min(ratios), at_least=1)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rows", type=int, default=384)
    arguments.add_argument("--vocab-size", type=int, default=QWEN3_VOCAB_SIZE)
    arguments.add_argument("--top-k", type=int, nargs="+", help="only compare `tolists` with stock's, at these values")
    args = arguments.parse_args()
    if args.top_k:
        return sweep(smollm2_logits(args.rows, args.vocab_size), args.top_k, args.device, args.rounds)
    logits = partial(processed_logits, args.rows, args.vocab_size)
    sizes, seconds = measure(f"top_k {TOP_K}, top_p {TOP_P}", logits(False), args.device, args.rounds)
    verdict("Bytes to the host, sparse against 0.76 MiB", sizes["sparse"] / (0.76 * 2**20), at_most=1)
    for other in ("stock", "bitset"):
        verdict(f"Bytes to the host, {other} against sparse", sizes[other] / sizes["sparse"], at_least=9)
    verdict("tolists, bitset against sparse", seconds["bitset"] / seconds["sparse"], at_least=176)
    verdict("tolists, stock against sparse", seconds["stock"] / seconds["sparse"], at_least=1)
    measure(f"the worst case, top_k {TOP_K} alone with ties kept", logits(True), args.device, args.rounds)


if __name__ == "__main__":
    main()
