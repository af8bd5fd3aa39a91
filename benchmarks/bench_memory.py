"""The memory plan's trainer against its measured peak, for three models with and without LoRA and checkpointing.

Each case takes a step in a process of its own, on one sequence of `--tokens`. The peak is that of its resident memory
on a CPU, without the libraries' files, and on a GPU what torch has reserved.
"""

import json
import multiprocessing
import threading
import time
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import benchlib
import numpy as np
import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from prime_rl import Trainer
from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.launcher.memory import Job, trainer_parts
from prime_rl.masks import SamplingMasks
from prime_rl.models.gpus import Device
from prime_rl.models.local import local_model
from prime_rl.models.sizes import ModelSizes
from prime_rl.rollouts.batch import Rollout

QWEN3_SHAPE = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "vocab_size": 151936}
QWEN3_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}


def peak_bytes(folder: Path, settings: dict, lora: bool, tokens: int, device: str) -> int:
    peaks, process, weights = [0], psutil.Process(), {path.resolve() for path in folder.glob("*.safetensors")}

    def watch() -> None:
        while True:
            peaks[0] = max(peaks[0], (memory := process.memory_info()).rss - memory.shared)
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    trainer = Trainer(folder, dtype="bfloat16", lora={} if lora else None, device=device, **settings)
    ids = np.arange(tokens, dtype=np.int32)
    masks = SamplingMasks.from_lists([[at, at + 1] for at in range(1, tokens)], trainer.policy.vocab_size)
    numbers = {
        "temperature": 1.0,
        "advantage": 1.0,
        "reward": 0.0,
        "group": 0,
        "policy_version": 0,
        "source": "made up",
    }
    trainer.forward_backward(
        [Rollout(ids, ids > 0, np.full(tokens - 1, -0.7, np.float32), masks, **numbers)], loss={"kept_mass_coef": 0}
    )
    trainer.optim_step()
    mapped = sum(each.rss for each in process.memory_maps() if Path(each.path) in weights)  # a frozen base stays so
    return peaks[0] + mapped if device == "cpu" else torch.cuda.max_memory_reserved()


def main() -> None:
    parser = benchlib.parser(__doc__)
    parser.add_argument("--tokens", type=int, default=1024)
    args, errors = parser.parse_args(), []
    with TemporaryDirectory() as scratch, multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        names = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
        folders = {name: local_model(ModelConfig(name=name), 0) for name in names}
        folders["Qwen3-0.6B's shape"] = Path(scratch)
        config = AutoConfig.for_model("qwen3", **QWEN3_SHAPE, **QWEN3_HEADS, tie_word_embeddings=True)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(scratch)
        for (name, folder), lora, checkpointing in product(folders.items(), (False, True), (False, True)):
            settings = {
                "activation_checkpointing": checkpointing,
                "micro_batch_tokens": args.tokens,
                "micro_batch_stretch": 1,
            }
            job = Job(
                ModelSizes.of(folder),
                2,
                args.tokens,
                Device(0, 0),
                args.device == "cpu",
                training=TrainerConfig(**settings),
                lora_rank=16 * lora,
            )
            planned = sum(trainer_parts(job).values()) / 2**30
            measured = pool.apply(peak_bytes, (folder, settings, lora, args.tokens, args.device)) / 2**30
            errors.append(planned / measured - 1)
            case = json.dumps({"lora": lora, "checkpointing": checkpointing})
            print(f"{name} {case}: planned {planned:.2f} GiB, measured {measured:.2f}, {errors[-1]:+.0%}", flush=True)
    worst = max(map(abs, errors))
    print(f"The largest error is {worst:.0%}, which {'meets' if worst <= 0.15 else 'misses'} the target of 15%.")


if __name__ == "__main__":
    main()
