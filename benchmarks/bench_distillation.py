"""The KL to a teacher, summed over masks against summed over the vocabulary.

`head` is the student's and the teacher's heads together at Qwen3-0.6B's shape: forward, backward, and adding into an
existing dense `.grad`. The masks are SmolLM2's; hidden states and weights are random, which doesn't change the work.
`step` is a whole trainer step on SmolLM2's own answers, with a frozen SmolLM2 as the teacher.
"""

import argparse
from collections.abc import Callable
from functools import partial

import benchlib
import torch
from bench_head import WIDTH
from bench_trainer import make_trainer, peak_mib, sample_rollouts
from torch import Tensor

from prime_rl.algorithm.distributions import kl
from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.inference.sampler import sample
from prime_rl.masks import SamplingMasks
from prime_rl.models.local import resolve_dtype
from prime_rl.rollouts.batch import Batch
from prime_rl.trainer.model.frozen import FrozenModel
from prime_rl.trainer.model.probe import HeadShape
from prime_rl.trainer.replay import full_kl, mask_logprobs

MASKS, TILED, PLAIN = "over the masks", "over the vocabulary, in tiles", "over the vocabulary, plain"
SEQ_LEN = 2048


def compare(title: str, arms: dict[str, Callable[[], object]], options: argparse.Namespace) -> dict[str, float]:
    timings = benchlib.interleave(arms, options.rounds, options.device, turn_s=0.3)
    benchlib.report(f"{title}, in {options.dtype}", timings, options.device)
    return {name: timing.median for name, timing in timings.items()}


def heads(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    tokens, vocab_size, device = options.tokens, benchlib.QWEN3_VOCAB_SIZE, options.device
    drawn = sample(benchlib.smollm2_logits(tokens), top_k=benchlib.TOP_K, top_p=benchlib.TOP_P)
    masks = SamplingMasks.from_ids(*drawn.masks.to_ids(), vocab_size)
    sizes = torch.from_numpy(masks.counts).to(device)
    random = partial(torch.randn, device=device, dtype=getattr(torch, options.dtype))
    student, teacher = ((random(tokens, WIDTH), random(vocab_size, WIDTH).mul_(0.05)) for _ in range(2))
    for tensor in student:
        tensor.requires_grad_().grad = torch.zeros_like(tensor)

    def plain() -> Tensor:
        log_p, log_t = ((hidden @ weight.T).float().log_softmax(1) for hidden, weight in (student, teacher))
        return (log_p.exp() * (log_p - log_t)).sum(1)

    sums: dict[str, Callable[[], Tensor]] = {
        MASKS: lambda: kl(mask_logprobs(*student, masks), mask_logprobs(*teacher, masks), sizes),
        TILED: lambda: full_kl(*student, *teacher),
        PLAIN: plain,
    }
    arms = {name: lambda each=each: each().sum().backward() for name, each in sums.items()}
    title = f"{tokens} tokens x {WIDTH} x {vocab_size:,}, with {masks.counts.mean():.1f} ids in the mean mask"
    seconds = compare(title, arms, options)
    memory = {name: benchlib.extra_bytes(arm, device) / 2**20 for name, arm in arms.items()}
    print("Extra memory: " + "; ".join(f"{mib:.0f} MiB {name}" for name, mib in memory.items()))
    benchlib.verdict(
        "Faster than the faster dense KL", min(seconds[TILED], seconds[PLAIN]) / seconds[MASKS], at_least=50
    )
    benchlib.verdict("Memory against the leaner one", memory[MASKS] / min(memory[TILED], memory[PLAIN]), at_most=0.1)


def steps(options: argparse.Namespace) -> None:
    batch = Batch(1, sample_rollouts(options.dtype)[: options.rollouts])
    trainer = make_trainer(options.device, options.dtype)
    teacher = FrozenModel(trainer.source, trainer.policy.vocab_size, SEQ_LEN, trainer.ranks)
    teacher.head_shape = HeadShape(0.9)  # or it would be the student, and leave nothing to learn
    trainer.frozen.teachers = {"": teacher}

    def step(over: str, top_k: int = 0) -> None:
        trainer.frozen.algos = {"": AlgoConfig(type="opd", teacher={"name": "itself", "top_k": top_k}, kl_over=over)}
        trainer.forward_backward(batch, loss={"kept_mass_coef": 0})
        trainer.optim_step()

    arms = {
        MASKS: partial(step, "mask"),
        "over the masks and the teacher's top 4": partial(step, "mask", 4),
        TILED: partial(step, "vocabulary"),
    }
    tokens = sum(len(rollout.logprobs) for rollout in batch.rollouts)
    seconds = compare(f"A step of distillation on SmolLM2, with {tokens} sampled tokens", arms, options)
    print("Extra memory: " + "; ".join(f"{peak_mib(arm, options.device):.0f} MiB {name}" for name, arm in arms.items()))
    benchlib.verdict("Faster than with the dense KL", seconds[TILED] / seconds[MASKS], at_least=1.2)


def main() -> None:
    parser = benchlib.parser(__doc__, rounds=3)
    parser.add_argument("part", choices=["head", "step"])
    parser.add_argument("--tokens", type=int, default=2048, help="of `head`")
    parser.add_argument("--rollouts", type=int, default=60, help="of `step`, at most 60")
    parser.add_argument("--dtype", default="auto", choices=["auto", "bfloat16", "float32"], help="as `model.dtype`")
    options = parser.parse_args()
    options.dtype = resolve_dtype(ModelConfig(dtype=options.dtype), on_cpu=options.device == "cpu")
    {"head": heads, "step": steps}[options.part](options)


if __name__ == "__main__":
    main()
