"""A trainer step on SmolLM2: with replay against the same batch without, and how its cost grows.

The rollouts are the model's own answers to Reverse Text prompts. A step is the forward and backward passes, the
metrics and the update. Memory is the peak of the tensors that a step allocates, beyond weights, gradients and AdamW.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import benchlib
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prime_rl.configs.data import REVERSE_TEXT_INSTRUCTION, GeneratorConfig, PromptsConfig
from prime_rl.inference.sampler import sample
from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import Rollout
from prime_rl.tasks.reverse_text.data import load_prompts, prompt_messages
from prime_rl.trainer.packing import pack_sequences
from prime_rl.trainer.trainer import Trainer

GROUPS, GROUP_SIZE, TOKENS = 10, 6, 24
LR = 1e-9  # so that every turn sees the same policy


def make_trainer(device: str, dtype: str, **settings: Any) -> Trainer:
    return Trainer(benchlib.MODEL, dtype=dtype, device=device, optim={"lr": LR}, **settings)


def step(trainer: Trainer, rollouts: list[Rollout]) -> None:
    """With the default kept-mass term if the rollouts have tail draws."""
    trainer.forward_backward(rollouts, loss={} if "tail_ids" in rollouts[0].fields else {"kept_mass_coef": 0})
    trainer.optim_step()


def computed_tokens(trainer: Trainer, sequences: Sequence[Any]) -> int:
    """Those that go through the model, where a shared prefix counts once."""
    policy, inputs = trainer.policy, [each.token_ids[:-1] for each in sequences]
    return sum(
        len(micro_batch.token_ids)
        for micro_batch in pack_sequences(inputs, policy.micro_batch_tokens, None, policy.micro_batch_stretch)
    )


def sample_rollouts(dtype: str = "bfloat16") -> list[Rollout]:
    tokenizer = AutoTokenizer.from_pretrained(benchlib.MODEL)
    texts = load_prompts(PromptsConfig(generate=GeneratorConfig(count=400)), "train")
    chats = [prompt_messages(text, REVERSE_TEXT_INSTRUCTION) for text in texts]
    encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    prompts = torch.tensor([ids for ids in encoded if len(ids) == len(encoded[0])][:GROUPS])  # no padding needed
    return sample_answers(prompts, GROUP_SIZE, TOKENS, dtype)


@torch.no_grad()
def sample_answers(prompts: torch.Tensor, group_size: int, tokens: int, dtype: str = "bfloat16") -> list[Rollout]:
    """A group for each row of `prompts`. An answer goes on past an end token, so all have the same length."""
    model = AutoModelForCausalLM.from_pretrained(benchlib.MODEL, dtype=getattr(torch, dtype))
    prompts = prompts.repeat_interleave(group_size, dim=0)
    torch.manual_seed(0)
    steps, output = [], model(prompts, logits_to_keep=1)
    for step in range(tokens):
        seeds = torch.arange(len(prompts)) + step * len(prompts)
        steps.append(
            sample(output.logits[:, -1], top_k=benchlib.TOP_K, top_p=benchlib.TOP_P, seeds=seeds, tail_samples=4)
        )
        output = model(steps[-1].tokens[:, None], cache=output.cache)
    token_ids = torch.cat([prompts, *(step.tokens[:, None] for step in steps)], dim=1).int().numpy()
    logprobs = torch.stack([step.logprobs for step in steps], dim=1).numpy()
    sampled = np.arange(token_ids.shape[1]) >= prompts.shape[1]
    rollouts = []
    for row, advantage in enumerate(torch.randn(len(prompts)).tolist()):
        masks = SamplingMasks.concat([step.masks[row : row + 1] for step in steps])
        names = "tail_ids", "tail_logprobs"
        fields = {name: np.stack([step.tails[at][row] for step in steps]) for at, name in enumerate(names)}
        numbers = 1.0, advantage, 0, 0, row // group_size
        rollouts.append(Rollout(token_ids[row], sampled, logprobs[row], masks, *numbers, "", fields=fields))
    return rollouts


def joined(rollouts: list[Rollout]) -> Rollout:
    """The first one's prompt, then all their completions."""
    first = rollouts[0]
    token_ids = np.concatenate([first.token_ids[:-TOKENS], *(rollout.token_ids[-TOKENS:] for rollout in rollouts)])
    return replace(
        first,
        token_ids=token_ids,
        sampled=np.arange(len(token_ids)) >= len(first.token_ids) - TOKENS,
        logprobs=np.concatenate([rollout.logprobs for rollout in rollouts]),
        masks=SamplingMasks.concat([rollout.masks for rollout in rollouts]),
    )


def peak_mib(work: Callable[[], object], device: str) -> float:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))) / 2**20


def main() -> None:
    options = benchlib.parser(__doc__, rounds=3).parse_args()
    dtype = benchlib.fastest_dtype(options.device)
    drawn = sample_rollouts(dtype)
    rollouts = [replace(rollout, fields={}) for rollout in drawn]
    trainer = make_trainer(options.device, dtype)
    batches = {
        "replay": rollouts,
        "replay, with the kept-mass term": drawn,
        "no replay": [replace(rollout, masks=None) for rollout in rollouts],
        "replay, a tenth of the rollouts": rollouts[:GROUP_SIZE],
        "replay, those ten times as long": [joined(rollouts[row::GROUP_SIZE]) for row in range(GROUP_SIZE)],
    }
    arms = {name: partial(step, trainer, batch) for name, batch in batches.items()}
    timings = benchlib.interleave(arms, options.rounds, options.device)
    memory = {name: peak_mib(arm, options.device) for name, arm in arms.items()}

    print(f"\nA trainer step on SmolLM2 in {dtype}\n{benchlib.hardware(options.device)}\n")
    print("| Arm | Tokens | Computed | Median (least to most) | Memory |\n|---|---|---|---|---|")
    for name, batch in batches.items():
        tokens = sum(len(rollout.token_ids) for rollout in batch)
        print(f"| {name} | {tokens} | {computed_tokens(trainer, batch)} | {timings[name]} | {memory[name]:.0f} MiB |")
    print()
    replay, term, full, small, long = batches
    benchlib.verdict(
        "Time without replay, against with the term", timings[full].median / timings[term].median, at_least=1.2
    )
    for what, costs in {"Time": {name: timing.median for name, timing in timings.items()}, "Memory": memory}.items():
        benchlib.verdict(f"{what} without replay, against with", costs[full] / costs[replay], at_least=1)
        benchlib.verdict(f"{what} at ten times the batch", costs[replay] / costs[small], at_most=10)
        benchlib.verdict(f"{what} at ten times the completion length", costs[long] / costs[small], at_most=10)


if __name__ == "__main__":
    main()
