"""A hybrid's step on 8 answers of 256 tokens to a prompt of 2,000: packed, and one sequence at a time.

The model is four layers of a Qwen3.5 with random weights, of which three have linear attention.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import benchlib
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from prime_rl import Trainer
from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import Rollout

PROMPT, ANSWER, ANSWERS, VOCAB_SIZE = 2000, 256, 8, 4096
SHAPE = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 4, "vocab_size": VOCAB_SIZE}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 1, "linear_num_key_heads": 8, "linear_num_value_heads": 8}


def rollouts() -> list[Rollout]:
    rng, made = np.random.default_rng(0), []
    prompt = rng.integers(VOCAB_SIZE - 1, size=PROMPT)
    for answer in rng.integers(VOCAB_SIZE - 1, size=(ANSWERS, ANSWER)):
        masks = SamplingMasks.from_lists([[token, token + 1] for token in answer], VOCAB_SIZE)
        ids, logprobs = np.int32([*prompt, *answer]), np.full(ANSWER, -0.7, np.float32)
        numbers = {"temperature": 1.0, "advantage": rng.normal(), "reward": 0.0, "group": 0, "policy_version": 0}
        made.append(Rollout(ids, np.arange(len(ids)) >= PROMPT, logprobs, masks, source="made up", **numbers))
    return made


def main() -> None:
    args, batch = benchlib.parser(__doc__, rounds=2).parse_args(), rollouts()
    with TemporaryDirectory() as folder:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **SHAPE, **HEADS)).save_pretrained(folder)
        settings = {"dtype": benchlib.fastest_dtype(args.device), "device": args.device, "loss": {"kept_mass_coef": 0}}
        packed, alone = (Trainer(Path(folder), **settings) for _ in range(2))
    alone.policy.micro_batch_tokens = 0
    arms = {"packed": lambda: packed.forward_backward(batch), "one at a time": lambda: alone.forward_backward(batch)}
    timings = benchlib.interleave(arms, args.rounds, args.device)
    benchlib.report("Forward and backward", timings, args.device)
    benchlib.verdict("Packing", timings["one at a time"].median / timings["packed"].median, at_least=3)


if __name__ == "__main__":
    main()
