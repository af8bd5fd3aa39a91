"""The trials behind `gspo`'s defaults, in one process with no server: transformers samples, and our trainer learns.

    gspo_trial.py learn RESULTS.jsonl    train each arm with each seed; started again, it does only what is missing
    gspo_trial.py noise [MODEL]          an episode's ratio when sampler and trainer have the same weights

Both start from the warm start of reverse_text/tiny, and sample as it does.
"""

import json
import random
import statistics
import sys
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from prime_rl.algorithm import LossInputs, LossOutputs, Outcome
from prime_rl.algorithm.advantages import grpo
from prime_rl.configs.commands import RLConfig
from prime_rl.configs.data import PromptsConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.loss import LossConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.spec import compile_spec
from prime_rl.inference.sampler import sample
from prime_rl.launcher.launch import launch
from prime_rl.launcher.warm_start import warm_start
from prime_rl.masks import SamplingMasks
from prime_rl.models.local import local_model
from prime_rl.models.tokenizer import load_tokenizer, named_end_tokens
from prime_rl.rollouts.batch import Rollout
from prime_rl.tasks.reverse_text.data import load_prompts, prompt_messages, score
from prime_rl.trainer.optimizer import learning_rate
from prime_rl.trainer.trainer import Trainer

TINY = load_config(RLConfig, ["@", "reverse_text/tiny"])
SAMPLING = TINY.orchestrator.train.sampling
PROMPTS = PromptsConfig(**TINY.orchestrator.train.source[0].env["taskset"]["prompts"])
TEXTS = {split: load_prompts(PROMPTS, split) for split in ("train", "eval")}
SEEDS, GROUPS, GROUP_SIZE, EVAL_PROMPTS = 4, 8, 8, 256
ARMS = {"ipo": LossConfig(kept_mass_coef=0)} | {
    f"clip {clip:g}, {'all tokens' if every else 'no single ids'}": LossConfig(
        kept_mass_coef=0, type="gspo", ratio_low=1 - clip, ratio_high=1 + clip, count_single_ids=every
    )
    for every, clip in product((True, False), (3e-4, 3e-3, 0.03, 0.2))
}
MEAN_LOG_RATIOS: list[tuple[float, float, float]] = []


@dataclass
class Sampler:
    model: PreTrainedModel
    folder: Path

    def __post_init__(self) -> None:
        self.tokenizer = load_tokenizer(ModelConfig(name=str(self.folder)))
        self.end_tokens = named_end_tokens(self.tokenizer)

    @torch.no_grad()
    def play(self, texts: list[str], group_size: int, version: int = 0) -> list[Rollout]:
        """A group for each text, decoded a token at a time from a KV cache."""
        render = self.tokenizer.apply_chat_template
        prompts = [render(prompt_messages(text, ""), add_generation_prompt=True, return_dict=False) for text in texts]
        prompts = [prompt for prompt in prompts for _ in range(group_size)]
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        seen = torch.arange(width) >= width - torch.tensor([len(prompt) for prompt in prompts])[:, None]
        cache, steps, lengths = None, [], np.full(len(prompts), SAMPLING.max_completion_tokens)
        while len(steps) < lengths.max():
            positions = (seen.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            out = self.model(ids, seen, positions, cache=cache, use_cache=True, logits_to_keep=1)
            steps.append(sample(out.logits[:, -1], top_p=SAMPLING.top_p, top_k=SAMPLING.top_k_bound))
            ids, cache = steps[-1].tokens[:, None], out.cache
            seen = torch.cat([seen, torch.ones_like(seen[:, :1])], dim=1)
            lengths[np.isin(steps[-1].tokens.numpy(), self.end_tokens) & (lengths > len(steps))] = len(steps)
        tokens = torch.stack([step.tokens for step in steps], dim=1).tolist()
        logprobs = torch.stack([step.logprobs for step in steps], dim=1).numpy()
        masks = SamplingMasks.concat(step.masks for step in steps)
        replies = [row[:length] for row, length in zip(tokens, lengths, strict=True)]
        rollouts = []
        for group, text in enumerate(texts):
            members = range(group * group_size, (group + 1) * group_size)
            rewards = [score(text, self.tokenizer.decode(replies[at])) for at in members]
            advantages = grpo([Outcome(reward, 0, 0, 1) for reward in rewards])
            for at, reward, advantage in zip(members, rewards, advantages, strict=True):
                whole = np.array(prompts[at] + replies[at], np.int32)
                sampled = np.arange(len(whole)) >= len(prompts[at])
                own = logprobs[at, : lengths[at]], masks.take(at + len(prompts) * np.arange(lengths[at]))
                rollouts.append(Rollout(whole, sampled, *own, 1.0, advantage, reward, version, group, "trial"))
        return rollouts


def warm_started() -> Path:
    return warm_start(compile_spec(TINY), local_model(TINY.model, TINY.seed), launch)


def load(folder: Path, dtype: str) -> tuple[Trainer, Sampler]:
    trainer = Trainer(folder, dtype=dtype, device="cpu", full_vocab_tokens=0, optim=TINY.trainer.optim)
    return trainer, Sampler(AutoModelForCausalLM.from_pretrained(folder, dtype=trainer.policy.dtype).eval(), folder)


def learn(folder: Path, loss: LossConfig, seed: int) -> dict[str, float]:
    """Each batch but the first is sampled by the weights of one step earlier."""
    torch.manual_seed(seed)
    rng, clipped = random.Random(seed), []
    trainer, sampler = load(folder, "float32")
    for step in range(1, TINY.max_steps + 1):
        rollouts = sampler.play(rng.sample(TEXTS["train"], GROUPS), GROUP_SIZE, max(0, step - 2))
        sampler.model.load_state_dict(trainer.policy.model.state_dict())
        signal = {rollout.group for rollout in rollouts if rollout.advantage}
        if signal:
            metrics = trainer.forward_backward([each for each in rollouts if each.group in signal], loss=loss)
            trainer.optim_step(learning_rate(TINY.trainer, step, TINY.max_steps))
            clipped.append(metrics["is_masked/mean"])
    sampler.model.load_state_dict(trainer.policy.model.state_dict())
    reward = statistics.mean(rollout.reward for rollout in sampler.play(TEXTS["eval"][:EVAL_PROMPTS], 1))
    return {"reward": reward, "clipped": statistics.mean(clipped)}


def compare_arms(folder: Path, results: Path) -> None:
    rows = [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []
    for seed, arm in product(range(SEEDS), ARMS):
        if not any((row["seed"], row["arm"]) == (seed, arm) for row in rows):
            rows.append({"arm": arm, "seed": seed, **learn(folder, ARMS[arm], seed)})
            with results.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
    torch.manual_seed(0)
    start = load(folder, "float32")[1].play(TEXTS["eval"][:EVAL_PROMPTS], 1)
    print(f"At the start: {statistics.mean(rollout.reward for rollout in start):.3f}")
    for arm in ARMS:
        rewards, clipped = ([row[key] for row in rows if row["arm"] == arm] for key in ("reward", "clipped"))
        reward = f"{statistics.mean(rewards):.3f} ± {statistics.stdev(rewards):.3f}"
        print(f"{arm:28} held-out reward {reward}, clipped {statistics.mean(clipped):.0%}")


def note_ratio(inputs: LossInputs) -> LossOutputs:
    total, free = inputs.log_ratio.sum().item(), int((inputs.mask_sizes > 1).sum())
    MEAN_LOG_RATIOS.append((total / len(inputs.mask_sizes), total / max(1, free), 1 - free / len(inputs.mask_sizes)))
    return LossOutputs(torch.zeros(()))


def measure_noise(folder: Path, episodes: int) -> None:
    for dtype in ("bfloat16", "float32"):
        torch.manual_seed(0)
        trainer, sampler = load(folder, dtype)
        MEAN_LOG_RATIOS.clear()
        trainer.forward_backward(sampler.play(TEXTS["train"][:episodes], 1), loss=note_ratio)
        *means, single = np.abs(MEAN_LOG_RATIOS).T
        print(f"{dtype}: {episodes} episodes, in which {single.mean():.0%} of masks are single ids")
        for name, sizes in zip(("all tokens", "no single ids"), means, strict=True):
            beyond = ", ".join(f"{np.mean(sizes > clip):.0%} over {clip:g}" for clip in (3e-4, 3e-3, 0.03))
            print(f"  {name}: |mean log-ratio| has median {np.median(sizes):.1e}, largest {sizes.max():.1e}; {beyond}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["learn", results]:
            compare_arms(warm_started(), Path(results))
        case ["noise"]:
            measure_noise(warm_started(), 512)
        case ["noise", model]:
            measure_noise(local_model(ModelConfig(name=model), TINY.seed), 32)
        case _:
            sys.exit(__doc__)
