"""What the benchmarks share: interleaved timing, the result table, and real SmolLM2 activations."""

import argparse
import ctypes
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from prime_rl.masks import SamplingMasks
from prime_rl.models.local import fastest_cpu_dtype

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN3_VOCAB_SIZE = 151_936
TOP_K, TOP_P = 512, 0.95
PROMPTS = [
    "Reverse this text character by character: the quick brown fox",
    "Reverse this text character by character: a cold morning in the harbour",
    "Write a short story about a lighthouse keeper.",
    "Explain why the sky is blue.",
    "What is 17 times 24? Show your steps.",
    "Write a Python function that merges two sorted lists.",
    "Give me three ideas for a weekend trip.",
    "Write a poem about autumn.",
]


@dataclass(frozen=True)
class Timing:
    seconds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        return f"{self.median * 1e3:.3f} ms ({min(self.seconds) * 1e3:.3f} to {max(self.seconds) * 1e3:.3f})"


def parser(description: str | None, rounds: int = 5) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    arguments.add_argument("--rounds", type=int, default=rounds, help="timed turns of each arm")
    return arguments


def fastest_dtype(device: str) -> Literal["bfloat16", "float32"]:
    """What `rl` would compute in here. Timing emulated bfloat16 would say nothing about a real run."""
    return "bfloat16" if device == "cuda" else fastest_cpu_dtype()


def interleave(
    arms: Mapping[str, Callable[[], object]],
    rounds: int,
    device: str = "cpu",
    turn_s: float = 0.1,
    warm_ups: Sequence[Callable[[], object]] = (),
) -> dict[str, Timing]:
    """Warm every arm, then time them in turns. A turn repeats its arm for `turn_s` and records the mean call.

    Slow arms may have shorter `warm_ups` run in their place.
    """
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    for arm in warm_ups or arms.values():
        arm()
    timings = {name: Timing([]) for name in arms}
    for _ in range(rounds):
        for name, arm in arms.items():
            synchronize()
            calls, start = 0, time.perf_counter()
            while not calls or time.perf_counter() - start < turn_s:
                arm()
                synchronize()
                calls += 1
            timings[name].seconds.append((time.perf_counter() - start) / calls)
    return timings


def extra_bytes(arm: Callable[[], object], device: str) -> int:
    """How far one call raises the peak of the memory in use."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        arm()
        return torch.cuda.max_memory_allocated() - before

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    arm()
    return peak() - before


def report(title: str, timings: Mapping[str, Timing], device: str = "cpu") -> None:
    print(f"\n{title}\n{hardware(device)}\n\n| Arm | Median (least to most) |\n|---|---|")
    for name, timing in timings.items():
        print(f"| {name} | {timing} |")
    print()


def verdict(what: str, ratio: float, *, at_least: float | None = None, at_most: float | None = None) -> None:
    met = (at_least is None or ratio >= at_least) and (at_most is None or ratio <= at_most)
    target = f"at least {at_least}" if at_least is not None else f"at most {at_most}"
    print(f"{what}: {ratio:.2f}x (target {target}x: {'met' if met else 'MISSED'})")


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return f"{names[0].partition(': ')[2] if names else platform.machine()}, {torch.get_num_threads()} threads"


def spread_masks(
    sizes: np.ndarray, vocab_size: int, rng: np.random.Generator | None = None
) -> tuple[SamplingMasks, np.ndarray]:
    """Random masks of these sizes, whose ids lie all over the vocabulary, and one id of each."""
    rng, ends = rng or np.random.default_rng(0), sizes.cumsum()
    ids = np.empty(ends[-1], np.int32)
    for size, end in zip(sizes.tolist(), ends.tolist(), strict=True):
        gap = vocab_size // size
        ids[end - size : end] = np.arange(size) * gap + rng.integers(gap, size=size)
    tokens = ids[ends - 1 - rng.integers(sizes)].astype(np.int64)
    return SamplingMasks.from_sorted_ids(ids, sizes.astype(np.int32), vocab_size), tokens


def smollm2_head() -> tuple[torch.Tensor, torch.Tensor]:
    """SmolLM2's last hidden states [2048, 576] at tokens that it sampled, rollout by rollout, and its output weight."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "prime_rl/bench/smollm2-v1.safetensors"
    if not cache.exists():
        cache.parent.mkdir(parents=True, exist_ok=True)
        partial = cache.with_suffix(f".{os.getpid()}")
        save_file(_sample_smollm2(), partial)
        partial.rename(cache)
    tensors = load_file(cache)
    return tensors["hidden"], tensors["weight"]


def smollm2_logits(rows: int, vocab_size: int | None = None) -> torch.Tensor:
    """Real logits in float32, with the ties of bfloat16. Padding repeats each row's lower half, so it is finite."""
    hidden, weight = smollm2_head()
    logits = (hidden[torch.linspace(0, len(hidden) - 1, rows).long()] @ weight.T).float()
    missing = (vocab_size or len(weight)) - len(weight)
    if not missing:
        return logits
    lower_half = logits.topk(len(weight) // 2, largest=False, sorted=False).values
    picks = torch.randint(lower_half.shape[1], (missing,), generator=torch.Generator().manual_seed(0))
    return torch.cat([logits, lower_half[:, picks]], dim=1)


def _sample_smollm2(rollouts_per_prompt: int = 4, tokens: int = 64) -> dict[str, torch.Tensor]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS * rollouts_per_prompt]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    steps = []
    model.lm_head.register_forward_pre_hook(lambda _, args: steps.append(args[0][:, -1].clone()))
    torch.manual_seed(0)
    model.generate(
        **inputs,
        do_sample=True,
        temperature=1.0,
        top_k=TOP_K,
        top_p=TOP_P,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
    )
    return {"hidden": torch.stack(steps, dim=1).flatten(0, 1), "weight": model.lm_head.weight.detach()}
