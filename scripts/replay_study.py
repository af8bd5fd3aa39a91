"""Does replay learn more than its absence? The study of docs/results.md, as a loop on a `Trainer` and a `Sampler`.

    replay_study.py run RESULTS.jsonl       each arm of each setting with five seeds; started again, it does the rest
    replay_study.py run TUNING.jsonl --seeds 110 --rates 1e-4 2e-4 4e-4      the same at other learning rates
    replay_study.py report RESULTS.jsonl    the tables, and with --picture the curves

One server serves all the runs of a setting, which saves most of what a paired run of this size would take.
"""

import argparse
import csv
import json
import random
import runpy
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from prime_rl import Sampler, Trainer
from prime_rl.analysis.compare.intervals import estimate_difference
from prime_rl.configs.commands import RLConfig
from prime_rl.configs.data import PromptsConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.spec import compile_spec
from prime_rl.launcher.launch import launch
from prime_rl.launcher.warm_start import warm_start
from prime_rl.models.local import local_model
from prime_rl.tasks.reverse_text.data import load_prompts, score

EXAMPLES = Path(__file__).parents[1] / "examples"
GROUPS, GROUP_SIZE = 4, 8
# Each arm's keys of the sampling and of the loss.
ARMS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "with the term": ({}, {}),
    "replay alone": ({"tail_samples": 0}, {"kept_mass_coef": 0}),
    "no replay": ({"replay": False}, {}),
    "no truncation": ({"top_p": 1.0}, {}),
    "entropy penalty": ({"replay": False}, {"entropy_coef": -0.03}),
}


@dataclass(frozen=True)
class Task:
    model: str
    dtype: str
    train: list[str]
    held_out: list[str]
    reward: Callable[[str, str], float]  # of a prompt and a reply
    max_tokens: int


def reverse_text() -> Task:
    """The texts are longer than any in the warm start, so the reward doesn't saturate."""
    spec = compile_spec(load_config(RLConfig, ["@", "reverse_text/tiny"]))
    model = warm_start(spec, local_model(spec.model, spec.model_seed), launch)
    prompts = PromptsConfig(generate={"min_words": 5, "max_words": 6})
    return Task(str(model), "float32", load_prompts(prompts, "train"), load_prompts(prompts, "eval")[-96:], score, 56)


def unscramble() -> Task:
    """The model has random weights, so it must explore before it can sharpen."""
    spec, rng = compile_spec(load_config(RLConfig, ["@", str(EXAMPLES / "unscramble.toml")])), random.Random(0)
    words = runpy.run_path(str(EXAMPLES / "unscramble.py"))["WORDS"] * 60
    answers = {f"Unscramble: {''.join(rng.sample(word, len(word)))}": word for word in words}

    def reward(prompt: str, reply: str) -> float:
        return SequenceMatcher(None, reply, answers[prompt]).ratio()

    prompts = list(answers)
    return Task(str(local_model(spec.model, spec.model_seed)), "float32", prompts[96:], prompts[:96], reward, 8)


def largest() -> Task:
    with (EXAMPLES / "largest.csv").open() as file:
        answers = {row["prompt"]: row["answer"] for row in csv.DictReader(file)}
    correct, prompts = runpy.run_path(str(EXAMPLES / "largest.py"))["correct"], list(answers)

    def reward(prompt: str, reply: str) -> float:
        return correct([reply], [answers[prompt]])[0]

    return Task("HuggingFaceTB/SmolLM2-135M-Instruct", "auto", prompts[48:], prompts[:48], reward, 12)


@dataclass(frozen=True)
class Setting:
    rates: tuple[float | None, ...]  # each arm's best, in the order of `ARMS`. An arm without one is not run
    evals: tuple[int, ...] = (20, 40)  # the steps that are scored. The last ends the run
    top_p: float = 0.95
    lag: int = 1
    loss: str = "ipo"
    weight_bits: int | None = None
    task: Callable[[], Task] = reverse_text


SETTINGS = {
    "lag": Setting((4e-4, 2e-4, 2e-4, 2e-4, 2e-4), lag=8),
    "long": Setting((4e-4, 2e-4, 2e-4, 2e-4), evals=(50, 100, 200), lag=8),
    "gspo": Setting((4e-4,) * 5, top_p=0.8, loss="gspo"),
    "coarse": Setting((2e-4,) * 5, weight_bits=3),
    "explore": Setting((1e-3,) * 4, evals=(50, 100), task=unscramble),
    "smollm2": Setting((4e-5, None, 8e-5, 8e-5), evals=(8, 16), task=largest),
}


def train(setting: Setting, task: Task, sampler: Sampler, arm: str, rate: float, seed: int) -> dict[str, Any]:
    """As `rl` does with `async_level = setting.lag`. A seed gives every arm the same prompts and random numbers."""
    sampling, loss = {"top_p": setting.top_p} | ARMS[arm][0], {"type": setting.loss} | ARMS[arm][1]
    trainer, steps = Trainer(task.model, dtype=task.dtype, loss=loss), setting.evals[-1]
    order = random.Random(seed).sample(task.train, GROUPS * steps)

    def scored(prompts: list[str], n: int, seed: int, **keys: Any) -> tuple[list[Any], np.ndarray]:
        groups = sampler.sample(prompts, n, seed=seed, max_completion_tokens=task.max_tokens, **keys)
        pairs = zip(prompts, groups, strict=True)
        return groups, np.array([[task.reward(prompt, each.text) for each in group] for prompt, group in pairs])

    def batch(step: int) -> tuple[list[Any], np.ndarray]:
        return scored(order[GROUPS * (step - 1) : GROUPS * step], GROUP_SIZE, seed * 10**6 + step, **sampling)

    sampler.update_weights(trainer)
    waiting = deque(batch(step) for step in range(1, min(steps, 1 + setting.lag) + 1))
    result: dict[str, Any] = {"entropy": [], "reward": [], "untruncated": {}}
    for step in range(1, steps + 1):
        groups, rewards = waiting.popleft()
        metrics, varied = {}, np.flatnonzero(np.ptp(rewards, axis=1))
        if len(varied):
            advantages = (rewards - rewards.mean(axis=1, keepdims=True))[varied].ravel()
            metrics = trainer.forward_backward([each for at in varied for each in groups[at]], advantages)
            trainer.optim_step(lr=rate)
        result["entropy"].append(metrics.get("entropy/full_vocab/mean"))
        result["reward"].append(rewards.mean())
        is_sampling = step + 1 + setting.lag <= steps
        if is_sampling or step in setting.evals:
            sampler.update_weights(trainer)
        if is_sampling:
            waiting.append(batch(step + 1 + setting.lag))
        if step in setting.evals:
            _, held_out = scored(task.held_out, 8 if step == steps else 2, seed)
            result["untruncated"][step] = held_out.mean(axis=1).tolist()
    result["greedy"] = scored(task.held_out, 1, seed, temperature=0)[1][:, 0].tolist()
    return result | {"pass@8": (held_out == 1).any(axis=1).tolist(), "best of 8": held_out.max(axis=1).tolist()}


def read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run(options: argparse.Namespace) -> None:
    for name in options.settings:
        setting = SETTINGS[name]
        rates = product(ARMS, options.rates) if options.rates else zip(ARMS, setting.rates, strict=False)
        if not (runs := [(arm, rate) for arm, rate in rates if rate and arm in options.arms]):
            continue
        task = setting.task()
        with Sampler(task.model, dtype=task.dtype, kv_cache_bytes=2**29, weight_bits=setting.weight_bits) as sampler:
            for seed, (arm, rate) in product(options.seeds, runs):
                key = {"setting": name, "arm": arm, "rate": rate, "seed": seed}
                if not any(key.items() <= done.items() for done in read(options.results)):
                    result = train(setting, task, sampler, arm, rate, seed)
                    with options.results.open("a") as file:
                        file.write(json.dumps(key | result) + "\n")
                    print(*key.values(), {step: round(fmean(each), 3) for step, each in result["untruncated"].items()})


def difference(arm: np.ndarray, baseline: np.ndarray) -> str:
    estimate = estimate_difference(arm, baseline, same_seeds=arm.shape == baseline.shape)
    margin = estimate.margin() or 0
    return f"{estimate.mean:+.3f} ({estimate.mean - margin:+.3f} to {estimate.mean + margin:+.3f})"


def report(options: argparse.Namespace) -> None:
    studies: dict[str, dict[tuple[str, float], list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for result in sorted(read(options.results), key=lambda each: (list(ARMS).index(each["arm"]), each["seed"])):
        studies[result["setting"]][result["arm"], result["rate"]].append(result)
    for name, arms in studies.items():
        half, last = (str(step) for step in SETTINGS[name].evals[-2:])
        scores = {
            key: {
                column: np.array([each[column] for each in runs], float) for column in ("greedy", "pass@8", "best of 8")
            }
            | {step: np.array([each["untruncated"][step] for each in runs]) for step in (half, last)}
            | {"entropy": np.array([each["entropy"][-5:] for each in runs], float)}
            for key, runs in arms.items()
        }
        columns, first = (half, last, "greedy", "pass@8", "best of 8", "entropy"), next(iter(scores.values()))
        titles = [name, "rate", "seeds", *columns, "the first less it", "greedily", f"the first at {half} less it"]
        print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
        for (arm, rate), own in scores.items():
            gaps = [difference(first[a], own[b]) for a, b in ((last, last), ("greedy", "greedy"), (half, last))]
            means = [f"{np.nanmean(own[column]):.3f}" for column in columns]
            print(f"| {' | '.join([arm, f'{rate:g}', str(len(own[last])), *means, *gaps])} |")
    if options.picture:
        draw({name: studies[name] for name in options.settings if name in studies}, options.picture)


def draw(studies: dict[str, dict[tuple[str, float], list[dict[str, Any]]]], path: Path) -> None:
    """Each arm's entropy and training reward, as means over its seeds."""
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(len(studies), 2, figsize=(9, 3 * len(studies)), squeeze=False, layout="constrained")
    for (name, arms), row in zip(studies.items(), axes, strict=True):
        for ((arm, _), runs), (axis, curve) in product(arms.items(), zip(row, ("entropy", "reward"), strict=True)):
            means, window = (
                np.nanmean(np.array([each[curve] for each in runs], float), axis=0),
                len(runs[0][curve]) // 8,
            )
            smooth = np.convolve(means, np.ones(window) / window, "valid")
            axis.plot(np.arange(len(smooth)) + window, smooth, color=f"C{list(ARMS).index(arm)}", label=arm)
        for axis, title in zip(row, ("entropy over the vocabulary", "training reward"), strict=True):
            axis.set(title=f"{name}: {title}", xlabel="Step")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["run", "report"])
    parser.add_argument("results", type=Path)
    parser.add_argument("--settings", nargs="+", default=list(SETTINGS), choices=SETTINGS)
    parser.add_argument("--arms", nargs="+", default=list(ARMS), choices=ARMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5])
    parser.add_argument("--rates", nargs="+", type=float, help="in place of each arm's own")
    parser.add_argument("--picture", type=Path)
    arguments = parser.parse_args()
    {"run": run, "report": report}[arguments.action](arguments)
