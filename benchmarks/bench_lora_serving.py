"""LoRA on the server against full fine-tuning, on SmolLM2 at rank 16 in bfloat16.

Each takes a few real steps of RL towards short tokens, since only a trained adapter shows what rounding loses: a random
one of the same size hardly changes the model. The mismatch KL is the exact one over each mask, with no policy lag.
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import benchlib
import numpy as np
from bench_serving import SAMPLING, chat_prompts, served
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import Batch, Rollout
from prime_rl.rollouts.fields import read_field
from prime_rl.trainer.trainer import Trainer
from prime_rl.transport.wire import WEIGHTS_ROUTE

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.integration.reference import served_logprobs
from tests.integration.servers import Server, local_folder, start_server
from tests.peft_adapters import read_adapter

FULL, MERGED, NEAREST, UNMERGED = "full fine-tuning", "LoRA", "LoRA, rounded to nearest", "LoRA, unmerged in vLLM"
LEARNING_RATES = {FULL: 2e-5, MERGED: 2e-4}
KL = "mismatch_kl/mask/mean"
VERSIONS = itertools.count(1)


def update(server: Server, folder: Path) -> str | None:
    return server.update_weights(next(VERSIONS), folder).raise_for_status().json()["unproven"]


def sampler(server: Server, prompts: list[list[int]], tokens: int) -> Callable[[int], Batch]:
    tokenizer = AutoTokenizer.from_pretrained(server.model)
    sampling = {**SAMPLING, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0}
    sampling["extra_args"] = {"sampling_mask": "packed", "mask_logprobs": True}

    def sample(step: int) -> Batch:
        with ThreadPoolExecutor(len(prompts)) as pool:
            seeds = itertools.count(step * len(prompts))
            choices = list(pool.map(lambda ids, seed: server.generate(ids, seed=seed, **sampling), prompts, seeds))
        rewards = -np.array([len(tokenizer.decode(choice["token_ids"])) for choice in choices], float)
        rollouts = []
        for prompt, choice, advantage in zip(prompts, choices, rewards - rewards.mean(), strict=True):
            ids = np.array(prompt + choice["token_ids"], np.int32)
            sampled, logprobs = np.arange(len(ids)) >= len(prompt), served_logprobs(choice).numpy()
            masks = SamplingMasks.from_base64(choice["sampling_mask"])
            fields = {"mask_logprobs": read_field("mask_logprobs", [choice["mask_logprobs"]])}
            rollouts.append(Rollout(ids, sampled, logprobs, masks, 1.0, advantage, 0, step - 1, 0, "", fields=fields))
        return Batch(step, rollouts)

    return sample


def train(server: Server, arm: str, sample: Callable[[int], Batch], steps: int, device: str) -> dict[str, list[float]]:
    """The mismatch KL after each update. The last broadcast stays in the server's folder, under the arm's name."""
    folder, lora = server.weights_dir / arm, {"rank": 16} if arm == MERGED else None
    trainer = Trainer(
        server.model,
        dtype="bfloat16",
        device=device,
        lora=lora,
        optim={"lr": LEARNING_RATES[arm]},
        loss={"kept_mass_coef": 0},
    )
    kls = {arm: list[float]()}
    server.http.post(WEIGHTS_ROUTE, json={"version": 0}).raise_for_status()
    trainer.forward_backward(sample(1))
    for step in range(1, steps + 1):
        trainer.optim_step()
        trainer.save_weights(folder)
        assert update(server, folder) is None, "the update must be proven"
        kls[arm].append(trainer.forward_backward(sample(step + 1))[KL])
    if lora:
        update(server, rounded_to_nearest(Path(server.model), folder))
        kls[NEAREST] = [trainer.forward_backward(sample(steps + 1))[KL]]
    return kls


def rounded_to_nearest(base: Path, folder: Path) -> Path:
    adapter, weights = read_adapter(folder), load_file(base / "model.safetensors")
    (destination := folder.with_name(NEAREST)).mkdir()
    merged = {name: adapter.merge(name, weight.float()).bfloat16() for name, weight in weights.items()}
    save_file(merged, destination / "model.safetensors")
    return destination


def seconds(work: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def main() -> None:
    parser = benchlib.parser(__doc__, rounds=3)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--unmerged", action="store_true", help="also time vLLM's own LoRA, on a second server")
    args = parser.parse_args()

    model = local_folder(benchlib.MODEL)
    prompts = list(itertools.islice(itertools.cycle(chat_prompts(model, 2)), args.requests))
    env, vllm = {"PRIME_RL_CPU": str(int(args.device == "cpu"))}, {"gpu_memory_utilization": 0.3, "max_model_len": 256}
    with ExitStack() as servers:
        server = servers.enter_context(start_server(model, env=env, vllm=vllm))
        sample, kls = sampler(server, prompts, args.tokens), {}
        for arm in (FULL, MERGED):
            kls |= train(server, arm, sample, args.steps, args.device)
        folders = {arm: server.weights_dir / arm for arm in (FULL, MERGED)}
        sizes = {arm: sum(file.stat().st_size for file in folder.iterdir()) for arm, folder in folders.items()}
        for arm, values in kls.items():
            print(f"Mismatch KL, {arm}: {', '.join(f'{value:.2e}' for value in values)}")
        print("Bytes an update:", ", ".join(f"{size:,} for {arm}" for arm, size in sizes.items()))
        benchlib.verdict("Bytes, full against LoRA", sizes[FULL] / sizes[MERGED], at_least=20)
        ratio = statistics.mean(kls[MERGED]) / statistics.mean(kls[FULL])
        benchlib.verdict("Mismatch KL, LoRA against full", ratio, at_most=1.5)

        turns = dict.fromkeys(folders, served(server, prompts, args.tokens, False, "packed"))
        if args.unmerged:
            vllm |= {"enable_lora": True, "lora_modules": f"adapter={folders[MERGED]}"}
            other = servers.enter_context(start_server(model, env=env, vllm=vllm))
            turns[UNMERGED] = served(other, prompts, args.tokens, False, "packed", model="adapter")
            turns[UNMERGED]()
        updating, serving = ({arm: benchlib.Timing([]) for arm in arms} for arms in (folders, turns))
        for _, arm in itertools.product(range(args.rounds), turns):
            if arm in folders:
                updating[arm].seconds.append(seconds(update, server, folders[arm]))
            serving[arm].seconds.append(seconds(turns[arm]))

    benchlib.report("An update on the server, with its checks and proof", updating, args.device)
    benchlib.report(f"Serving {args.requests} requests x {args.tokens} tokens", serving, args.device)
    benchlib.verdict("Serving, LoRA against full", serving[MERGED].median / serving[FULL].median, at_most=1.15)


if __name__ == "__main__":
    main()
