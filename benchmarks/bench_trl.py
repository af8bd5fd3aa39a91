"""A whole RL step on SmolLM2, in trained completion tokens a second: `rl` against TRL's GRPOTrainer.

Both get the same cores, model, prompts, reward, sampling, batch and length limit. They compute in bfloat16, or in
float32 on a CPU that lacks it.

Ours generates with vLLM while it trains, replays the masks, and keeps float32 masters. TRL generates and then trains,
with no replay, reference model, dropout or activation checkpointing. It generates with transformers, or with vLLM in
its own process. On a CPU that vLLM needs our platform, and so has our kernels and our sampler.

Start-up and the first step are left out of all arms. Two more of our steps are left out: the second, whose rollouts are
made while the trainer starts, and the last, during which none are made.

`rl` gives its processes huge pages. Set GLIBC_TUNABLES=glibc.malloc.hugetlb=1 to give them to TRL too.
--baseline adds the `rl` of another checkout, which has its own .venv. bench_trl_trainer.py compares the trainers alone.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import benchlib
import tomli_w
import torch

from prime_rl.configs.data import REVERSE_TEXT_INSTRUCTION, GeneratorConfig, PromptsConfig
from prime_rl.models.folder import model_folder
from prime_rl.models.sizes import ModelSizes
from prime_rl.rollouts.batch import Batch, read_batch
from prime_rl.run.folder import RunFolder
from prime_rl.tasks.reverse_text.data import load_prompts, prompt_messages

GROUP_SIZE, LR = 8, 1e-6
ROOT = Path(__file__).parents[1]
Step = tuple[int, float, float]  # completion tokens, seconds, and the operations of its products if they are known


def our_steps(options: Namespace, texts: list[str], scratch: Path, checkout: Path | None = None) -> list[Step]:
    rl = checkout / ".venv/bin/rl" if checkout else Path(sys.executable).with_name("rl")
    (scratch / "prompts.txt").write_text("\n".join(texts))
    prompts = {"path": str(scratch / "prompts.txt"), "eval_fraction": 0.0}
    taskset = {"id": str(next((checkout or ROOT).resolve().glob("*/untagged_taskset.py"))), "prompts": prompts}
    sampling = {"top_p": benchlib.TOP_P, "top_k": benchlib.TOP_K, "max_completion_tokens": options.tokens}
    train = {"sampling": sampling, "source": [{"name": "reverse-text", "env": {"taskset": taskset}}]}
    config = {
        "max_steps": options.steps + 3,
        "seq_len": 96 + options.tokens,
        "model": {"name": benchlib.MODEL, "dtype": options.dtype},
        "orchestrator": {"batch_size": options.batch_size, "group_size": GROUP_SIZE, "train": train},
        "trainer": {"optim": {"lr": LR}},
    }
    (scratch / "rl.toml").write_text(tomli_w.dumps(config))
    command = [rl, "@", scratch / "rl.toml", "--output-dir", scratch]
    result = subprocess.run([*command, "--run.name", "rl", "--clean"], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    folder = RunFolder(scratch / "rl")
    rows = [json.loads(line) for line in folder.metrics.read_text().splitlines()][2:-1]
    names = ("collect", "wait_for_batch", "forward_backward", "broadcast_weights", "step")
    parts = (f"{name} {statistics.mean(row[f'time/{name}'] for row in rows):.2f} s" for name in names)
    print(f"{'baseline' if checkout else 'prime_rl'}: {', '.join(parts)}", flush=True)
    batches = [read_batch(folder.batch(row["step"])) for row in rows]
    tokens = [sum(len(rollout.logprobs) for rollout in batch.rollouts) for batch in batches]
    return list(zip(tokens, [row["time/step"] for row in rows], map(operations, batches), strict=True))


def operations(batch: Batch) -> float:
    """Of the weights' products, to sample it and to train on it. Prompts count once, and the sparse head not at all."""
    sizes = ModelSizes.of(model_folder(benchlib.MODEL))
    sampled = sum(len(rollout.logprobs) for rollout in batch.rollouts)
    prompts = {rollout.group: len(rollout.token_ids) - len(rollout.logprobs) for rollout in batch.rollouts}
    return (2 + 6) * (sizes.parameters - sizes.table) * (sampled + sum(prompts.values())) + 2 * sizes.table * sampled


def peak_operations_per_s(dtype: str, device: str) -> float:
    """Of a large square product on all the cores, at its best."""
    square = torch.randn(2048, 2048, dtype=getattr(torch, dtype), device=device)
    return 2 * 2048**3 / min(benchlib.interleave({"": lambda: square @ square.T}, 10, device)[""].seconds)


def trl_steps(options: Namespace, texts: list[str], scratch: Path, **vllm: object) -> list[Step]:
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer
    from untagged_taskset import untagged_score

    tokens, ends = [], []

    def reward(completions: list, completion_ids: list, text: list[str], **_: object) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return [untagged_score(each, reply[0]["content"]) for each, reply in zip(text, completions, strict=True)]

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())
            if not vllm:
                trainer.generation_config.max_new_tokens = options.tokens

    config = GRPOConfig(
        output_dir=str(scratch / "trl"),
        max_steps=options.trl_steps + 1,
        per_device_train_batch_size=options.trl_micro_batch,
        gradient_accumulation_steps=options.batch_size // options.trl_micro_batch,
        num_generations=GROUP_SIZE,
        max_completion_length=options.tokens,
        temperature=1.0,
        top_p=benchlib.TOP_P,
        top_k=benchlib.TOP_K,
        learning_rate=LR,
        beta=0.0,
        disable_dropout=True,
        activation_checkpointing=False,
        model_init_kwargs={"dtype": options.trl_weights or options.dtype},
        bf16=options.trl_weights == "float32" and options.dtype == "bfloat16",
        use_cpu=options.device == "cpu",
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        **vllm,
    )
    rows = [{"prompt": prompt_messages(text, REVERSE_TEXT_INSTRUCTION), "text": text} for text in texts]
    trainer = GRPOTrainer(benchlib.MODEL, reward, config, train_dataset=Dataset.from_list(rows), callbacks=[Clock()])
    trainer.remove_callback(PrinterCallback)
    if not vllm:
        trainer.generation_config.max_new_tokens = 2  # until the first step ends
    trainer.train()
    return [(count, end - start, math.nan) for count, (start, end) in zip(tokens[1:], pairwise(ends), strict=True)]


def trl_vllm_steps(options: Namespace, texts: list[str], scratch: Path) -> list[Step]:
    """In a process of its own, since vLLM reads the environment as it is imported."""
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables |= dict.fromkeys(("VLLM_HOST_IP", "MASTER_ADDR"), "127.0.0.1")
    if options.device == "cpu":
        variables |= {"PRIME_RL_CPU": "1", "PRIME_RL_PATCHES": "1", "TORCHDYNAMO_DISABLE": "1"}
        variables |= {"CUDA_VISIBLE_DEVICES": "-1", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    with mock.patch.dict(os.environ, variables), ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_colocated, options, texts, scratch).result()


def _colocated(options: Namespace, texts: list[str], scratch: Path) -> list[Step]:
    from trl.generation import vllm_generation as generation

    from prime_rl.inference.cpu.packed import pack_linear
    from prime_rl.inference.weights.deltas import packed_layers

    sync_weights = generation.VLLMGeneration.sync_weights

    def sync_and_pack(self: generation.VLLMGeneration) -> None:
        """TRL writes the weights behind vLLM's back, which on a CPU would go on multiplying by its old copies."""
        sync_weights(self)
        for _, layer in packed_layers(self.llm.llm_engine.model_executor.driver_worker.model_runner.model):
            pack_linear(layer, remove_weight=False)

    generation.VLLMGeneration.sync_weights = sync_and_pack
    own = {"kv_cache_memory_bytes": 2**30, "enforce_eager": options.device == "cpu", "dtype": options.dtype}
    generation.LLM = partial(generation.LLM, **own)
    settings = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 96 + options.tokens}
    return trl_steps(options, texts, scratch, **settings)


def main() -> None:
    parser = benchlib.parser(__doc__, rounds=3)
    known = {"prime_rl": our_steps, "TRL": trl_steps, "TRL-vLLM": trl_vllm_steps}
    parser.add_argument("--arms", nargs="+", default=list(known), choices=known)
    parser.add_argument("--baseline", type=Path, help="another checkout, to add as an arm")
    parser.add_argument("--batch-size", type=int, default=32, help="rollouts a step")
    parser.add_argument("--tokens", type=int, default=48, help="most tokens in a completion")
    parser.add_argument("--steps", type=int, default=8, help="timed steps of ours in a round")
    parser.add_argument("--trl-steps", type=int, default=1, help="timed steps of TRL in a round")
    parser.add_argument("--trl-micro-batch", type=int, default=16, help="rollouts in one of TRL's passes")
    parser.add_argument(
        "--trl-weights",
        choices=["bfloat16", "float32"],
        help="float32, under autocast, matches our master weights; by default TRL is spared that cost",
    )
    options = parser.parse_args()
    options.dtype = benchlib.fastest_dtype(options.device)
    os.environ.update(WANDB_MODE="offline", HF_HUB_DISABLE_TELEMETRY="1")
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    texts = load_prompts(PromptsConfig(generate=GeneratorConfig(count=128), eval_fraction=0), "train")

    arms = {name: known[name] for name in options.arms}
    arms |= {"baseline": partial(our_steps, checkout=options.baseline)} if options.baseline else {}
    steps: dict[str, list[Step]] = {name: [] for name in arms}
    with tempfile.TemporaryDirectory() as scratch:
        for name in [*arms] * options.rounds:
            steps[name] += arms[name](options, texts, Path(scratch))
    peak = peak_operations_per_s(options.dtype, options.device)

    print(f"\nAn RL step of {options.batch_size} rollouts on SmolLM2, in {options.dtype}")
    print(f"{benchlib.hardware(options.device)}, whose peak is {peak / 1e9:.0f} GFLOP/s\n")
    print("| Arm | Trained tokens a second (least to most) | Median step | Mean completion | Share of the peak |")
    print("|---|---|---|---|---|")
    overall = {}
    for name, timed in steps.items():
        tokens, seconds, work = zip(*timed, strict=True)
        rates = [count / duration for count, duration, _ in timed]
        overall[name] = sum(tokens) / sum(seconds)  # not a median: overlapping steps lend each other time
        print(
            f"| {name} | {overall[name]:.0f} ({min(rates):.0f} to {max(rates):.0f}) "
            f"| {statistics.median(seconds):.1f} s | {statistics.mean(tokens) / options.batch_size:.1f} tokens "
            f"| {'' if math.isnan(work[0]) else format(sum(work) / sum(seconds) / peak, '.0%')} |"
        )
    for name in [name for name in overall if name != "prime_rl" and "prime_rl" in overall]:
        print(f"prime_rl against {name}: {overall['prime_rl'] / overall[name]:.2f}x")


if __name__ == "__main__":
    main()
