"""What each of 1, 2 and 4 CPU ranks reads, writes and holds, in each thing that a trainer does besides its passes.

The ranks are real gloo processes. Every figure is that of the rank with the most. Bytes read are those of `read`, and
those of the slices that are taken from mapped safetensors files. Memory is the rise of the peak resident size. That
includes pages of mapped files, which the ranks share, so private memory is also given, from samples 5 ms apart.
"""

import argparse
import ctypes
import gc
import json
import multiprocessing
import os
import re
import shutil
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import safetensors
import torch
from benchlib import hardware
from transformers import AutoConfig, AutoModelForCausalLM, modeling_utils

from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import Batch, Rollout, read_shards, write_batch
from prime_rl.run.folder import RunFolder
from prime_rl.run.run import Run
from prime_rl.trainer.batch import check_rollouts
from prime_rl.trainer.heads import SampledTokens
from prime_rl.trainer.model.policy import Policy
from prime_rl.trainer.optimizer import Optimizer
from prime_rl.trainer.ranks import Ranks
from prime_rl.trainer.state.broadcast import broadcast
from prime_rl.trainer.state.checkpoint import load_checkpoint, save_checkpoint

VOCAB_SIZE, PROMPT_TOKENS, MASK_IDS, GROUP_SIZE, SEQ_LEN = 8192, 200, 64, 8, 8192
COLUMNS = ("Read (MB)", "Written (MB)", "Peak memory (MB)", "Peak private memory (MB)", "Time (s)")


class Counted:
    """A safetensors file or one of its slices, which adds up the bytes of the tensors that it gives."""

    nbytes = 0

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __enter__(self) -> "Counted":
        return self

    def __exit__(self, *details: object) -> None:
        self.inner.__exit__(*details)

    def get_slice(self, name: str) -> "Counted":
        return Counted(self.inner.get_slice(name))

    def __getitem__(self, index: Any) -> torch.Tensor:
        tensor = self.inner[index]
        Counted.nbytes += tensor.nbytes
        return tensor


def from_proc(file: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/thread-self", file).read_text())[0])


@contextmanager
def sampling_private_memory() -> Iterator[list[float]]:
    samples, done = [from_proc("status", "RssAnon") * 1024 / 1e6], threading.Event()

    def sample() -> None:
        while not done.wait(0.005):
            samples.append(from_proc("status", "RssAnon") * 1024 / 1e6)

    threading.Thread(target=sample, daemon=True).start()
    yield samples
    done.set()


def stored_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def make_inputs(folder: Path, options: argparse.Namespace) -> None:
    shape = {"vocab_size": VOCAB_SIZE, "hidden_size": 384, "intermediate_size": 1152, "head_dim": 64}
    shape |= {"num_hidden_layers": options.layers, "num_attention_heads": 6, "num_key_value_heads": 3}
    experts = {"num_experts": options.experts, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
    config = (
        AutoConfig.for_model("qwen3_moe", **shape, **experts)
        if options.experts
        else AutoConfig.for_model("qwen3", **shape)
    )
    config.tie_word_embeddings = True
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    random, rollouts = np.random.default_rng(0), []
    for group in range(options.groups):
        prompt = random.integers(VOCAB_SIZE, size=PROMPT_TOKENS)
        for length in random.lognormal(7, 0.6, GROUP_SIZE).clip(1, SEQ_LEN - PROMPT_TOKENS).astype(int):
            ids = random.integers(1, VOCAB_SIZE // MASK_IDS, (length, MASK_IDS)).cumsum(axis=1)
            masks = SamplingMasks.from_ids(ids.ravel(), np.full(length, MASK_IDS), VOCAB_SIZE)
            tokens = np.append(prompt, ids[:, 0]).astype(np.int32)
            sampled, logprobs = np.arange(len(tokens)) >= PROMPT_TOKENS, np.zeros(length, np.float32)
            rollouts.append(Rollout(tokens, sampled, logprobs, masks, 1.0, 1.0, 1.0, 0, group, "bench"))
    write_batch(folder / "batch", Batch(1, rollouts))


def one_rank(folder: Path, rank: int, world_size: int) -> None:
    opening = safetensors.safe_open
    safetensors.safe_open = modeling_utils.safe_open = lambda *given, **named: Counted(opening(*given, **named))  # type: ignore
    ranks, figures = Ranks(torch.device("cpu"), rank, world_size), {}
    if world_size > 1:
        store = f"file://{folder}/run/store"
        torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size)

    def counters() -> np.ndarray:
        read, written = from_proc("io", "rchar") + Counted.nbytes, from_proc("io", "write_bytes")
        return np.array([read / 1e6, written / 1e6, from_proc("status", "VmHWM") * 1024 / 1e6, time.perf_counter()])

    @contextmanager
    def measuring(work: str) -> Iterator[None]:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or memory that earlier work has freed would hide this work's
        ranks.max(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        with sampling_private_memory() as private:
            before = counters()
            yield
            *sizes, seconds = counters() - before
        figures[work] = [*sizes, max(private) - private[0], seconds]

    config, source = TrainerConfig(), ModelConfig(name=str(folder / "model"), dtype="bfloat16")
    run = Run(RunFolder(folder / "run"), source, max_steps=1, seq_len=SEQ_LEN)
    with measuring("Load the model"):
        policy = Policy(source, config, SEQ_LEN, ranks)
    optimizer = Optimizer(policy, config, run.max_steps)
    with measuring("Read a batch"):
        share = read_shards(folder / "batch", rank, world_size)[0]
        check_rollouts(share, VOCAB_SIZE, SEQ_LEN)
        SampledTokens(share.rollouts, ranks.device)
    broadcast(policy, run.folder.broadcast(0))  # loads the checksum's kernel
    with measuring("Publish the weights"):
        broadcast(policy, run.folder.broadcast(1))
    with measuring("Save a checkpoint"):
        save_checkpoint(optimizer, run.folder.checkpoint(1))
    with measuring("Load a checkpoint"):
        load_checkpoint(optimizer, run.folder.checkpoint(1))
    (run.folder.path / f"figures.{rank}.json").write_text(json.dumps(figures))


def in_processes(function: Callable[..., None], calls: list[tuple[Any, ...]]) -> None:
    """Forked, so that the imports are paid for once."""
    processes = [multiprocessing.get_context("fork").Process(target=function, args=each, daemon=True) for each in calls]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        if process.exitcode:
            raise SystemExit(f"{function.__name__} failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--layers", type=int, default=28, help="of 1.8 million parameters each")
    parser.add_argument("--experts", type=int, default=0, help="in each layer; 0 for a dense model")
    parser.add_argument("--groups", type=int, default=64, help=f"of {GROUP_SIZE} rollouts of about 1,500 tokens")
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    for module in (
        "torch.distributed.fsdp",
        "transformers.models.qwen3_moe.modeling_qwen3_moe",
        "transformers.models.qwen3.modeling_qwen3",
    ):
        import_module(module)
    results: dict[str, dict[int, list[np.ndarray]]] = {}
    with TemporaryDirectory() as scratch:
        in_processes(make_inputs, [(folder := Path(scratch), options)])
        for world_size in options.ranks * options.rounds:
            (folder / "run").mkdir()
            in_processes(one_rank, [(folder, rank, world_size) for rank in range(world_size)])
            by_rank = [json.loads(path.read_text()) for path in folder.glob("run/figures.*")]
            for work in by_rank[0]:
                most = np.max([figures[work] for figures in by_rank], axis=0)
                results.setdefault(work, {}).setdefault(world_size, []).append(most)
            sizes = [stored_bytes(folder / name) / 1e6 for name in ("model", "batch", "run/checkpoints")]
            shutil.rmtree(folder / "run")
    print("\nThe model is {:.0f} MB in bfloat16, the batch {:.0f} MB and a checkpoint {:.0f} MB.".format(*sizes))
    print(f"{hardware('cpu')} a rank. Rounds: {options.rounds}.\n")
    print("| Work | Ranks |", " | ".join(COLUMNS), "|\n" + "|---" * (2 + len(COLUMNS)) + "|")
    for work, arms in results.items():
        for world_size, rounds in arms.items():
            *megabytes, seconds = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {work} | {world_size} |", *(f"{each:.0f} |" for each in megabytes), f"{seconds:.2f} |")


if __name__ == "__main__":
    main()
