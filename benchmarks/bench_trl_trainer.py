"""The trainer's step alone on SmolLM2, on one batch with long prompts: ours against TRL's GRPOTrainer.

A step is the forward and backward passes, clipping and AdamW. The answers and their masks are the model's own. Both
compute in bfloat16, or in float32 on a CPU that lacks it. Ours has its default settings, with replay and float32
masters. TRL has its default loss, with no masters, reference model, dropout or activation checkpointing, and runs with
and without its replay.

On a CPU, TRL's head also scores the prompts' tokens, which its GPU head skips. `--plain-head` adds an arm without that
cost, which is not a path of TRL's: its loss over a plain softmax at the answers' tokens.
"""

import tempfile
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import benchlib
import numpy as np
import torch
import trl
from bench_trainer import LR, computed_tokens, make_trainer, sample_answers
from bench_trainer import step as our_step
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from prime_rl.configs.data import GeneratorConfig, PromptsConfig
from prime_rl.rollouts.batch import Rollout
from prime_rl.tasks.reverse_text.data import load_prompts

GROUP_SIZE = 8
TARGETS = {48: 4.0, 256: 2.5}  # by the length of the answers
REQUEST = "\n\nWrite a long story that uses some of the words above."
Step = Callable[[list[Rollout]], None]


def long_prompts(count: int, length: int) -> Tensor:
    """Each is a list of words of its own, cut to fit, and then the request."""
    tokenizer = AutoTokenizer.from_pretrained(benchlib.MODEL)
    texts = load_prompts(PromptsConfig(generate=GeneratorConfig(count=count * length), eval_fraction=0), "train")
    chats = [[{"role": "user", "content": " ".join(texts[start::count]) + REQUEST}] for start in range(count)]
    encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return torch.tensor([ids[: length - 24] + ids[-24:] for ids in encoded])


class PlainHead(trl.GRPOTrainer):
    def _get_per_token_logps_and_entropies(
        self, model: Any, ids: Tensor, _mask: Tensor, keep: int, **_: Any
    ) -> tuple[Tensor, Tensor, None]:
        logprobs = model(ids[:, :-1], logits_to_keep=keep, use_cache=False).logits.float().log_softmax(-1)
        with torch.no_grad():
            entropies = -(logprobs.exp() * logprobs).sum(-1)
        return logprobs.gather(2, ids[:, -keep:, None])[..., 0], entropies, None


def trl_trainer(kind: type[trl.GRPOTrainer], options: Namespace, scratch: str) -> trl.GRPOTrainer:
    config = trl.GRPOConfig(
        output_dir=scratch,
        learning_rate=LR,
        beta=0.0,
        disable_dropout=True,
        activation_checkpointing=False,
        model_init_kwargs={"dtype": benchlib.fastest_dtype(options.device)},
        bf16=False,
        use_cpu=options.device == "cpu",
        report_to="none",
    )
    unused = Dataset.from_dict({"prompt": ["unused"] * GROUP_SIZE})
    trainer = kind(benchlib.MODEL, lambda completions, **_: [0.0] * len(completions), config, train_dataset=unused)
    trainer.current_gradient_accumulation_steps = 1  # `num_items_in_batch` already divides the loss
    trainer.model.train()
    trainer.create_optimizer()
    return trainer


def trl_inputs(rollouts: list[Rollout], replay: bool) -> dict[str, Tensor]:
    ids, answer = torch.tensor(np.stack([each.token_ids for each in rollouts])).long(), len(rollouts[0].logprobs)
    inputs = {"prompt_ids": ids[:, :-answer], "completion_ids": ids[:, -answer:]}
    inputs |= {name.replace("ids", "mask"): torch.ones_like(part) for name, part in inputs.items()}
    inputs["advantages"] = torch.tensor([each.advantage for each in rollouts])
    if replay:
        rows = [torch.tensor(each.masks.row(token)).long() for each in rollouts for token in range(answer)]
        inputs["sampling_mask"] = pad_sequence(rows, batch_first=True, padding_value=-1).unflatten(0, (-1, answer))
    return inputs


def trl_step(trainer: trl.GRPOTrainer, micro_batch: int, replay: bool, rollouts: list[Rollout]) -> None:
    model, tokens = trainer.model, torch.tensor(sum(len(each.logprobs) for each in rollouts))
    for start in range(0, len(rollouts), micro_batch):
        inputs = trl_inputs(rollouts[start : start + micro_batch], replay) | {"num_items_in_batch": tokens}
        trainer.compute_loss(model, {name: each.to(model.device) for name, each in inputs.items()}).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), trainer.args.max_grad_norm)
    trainer.optimizer.step()
    model.zero_grad()


def main() -> None:
    parser = benchlib.parser(__doc__, rounds=3)
    parser.add_argument("--groups", type=int, default=1, help=f"prompts, each with {GROUP_SIZE} answers")
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=48, help="in an answer")
    parser.add_argument("--trl-micro-batch", type=int, default=2, help="rollouts in one of TRL's passes")
    parser.add_argument("--plain-head", action="store_true")
    options = parser.parse_args()
    length = options.prompt_tokens + options.tokens
    dtype = benchlib.fastest_dtype(options.device)
    ours = make_trainer(options.device, dtype)
    rollouts = sample_answers(long_prompts(options.groups, options.prompt_tokens), GROUP_SIZE, options.tokens, dtype)

    with tempfile.TemporaryDirectory() as scratch:
        theirs = partial(trl_step, trl_trainer(trl.GRPOTrainer, options, scratch), options.trl_micro_batch)
        steps: dict[str, Step] = {
            "prime_rl": partial(our_step, ours),
            "TRL": partial(theirs, False),
            "TRL with replay": partial(theirs, True),
        }
        if options.plain_head:
            plain = trl_trainer(PlainHead, options, scratch)
            steps["a plain head"] = partial(trl_step, plain, options.trl_micro_batch, False)
        arms = {name: partial(step, rollouts) for name, step in steps.items()}
        warm_ups = [partial(step, rollouts[: options.trl_micro_batch]) for step in steps.values()]
        timings = benchlib.interleave(arms, options.rounds, options.device, warm_ups=warm_ups)

    title = (
        f"A trainer step on {len(rollouts)} answers of {options.tokens} tokens to prompts of {options.prompt_tokens}"
    )
    benchlib.report(f"{title}, in {dtype}, against TRL {trl.__version__}", timings, options.device)
    computed = computed_tokens(ours, rollouts)
    print(f"Tokens computed: {computed} by prime_rl, {len(rollouts) * length} by TRL")
    ratios = {name: timing.median / timings["prime_rl"].median for name, timing in timings.items()}
    if options.plain_head:
        print(f"prime_rl against a plain head: {ratios['a plain head']:.2f}x")
    faster = min(ratios["TRL"], ratios["TRL with replay"])
    benchlib.verdict("prime_rl against TRL's faster path", faster, at_least=TARGETS.get(options.tokens, 1))


if __name__ == "__main__":
    main()
