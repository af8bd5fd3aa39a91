"""The trainer on SmolLM2 with LoRA at rank 16, against full fine-tuning: its memory, its step and its updates.

The rollouts are those of bench_trainer.py. The passes are also timed alone, since in a small batch the optimiser's
fixed cost favours LoRA. Memory is that of the weights, masters, gradients and AdamW's state, each storage once.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import benchlib
from bench_trainer import GROUP_SIZE, GROUPS, make_trainer, sample_rollouts

from prime_rl.configs.trainer import LoRAConfig
from prime_rl.rollouts.batch import Batch
from prime_rl.trainer.model.policy import Policy
from prime_rl.trainer.optimizer import Optimizer
from prime_rl.trainer.state.broadcast import broadcast
from prime_rl.trainer.trainer import Trainer

FULL, LORA = "Full fine-tuning", "LoRA"


def held_bytes(optimizer: Optimizer) -> int:
    weights = [*optimizer.policy.parameters(), *optimizer.policy.master_weights.values()]
    state = [value for values in optimizer.rules["adamw"].state.values() for value in values.values()]
    tensors = [*weights, *state, *(weight.grad for weight in weights if weight.grad is not None)]
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def apply_gradient(trainer: Trainer) -> None:
    """`optim_step`, which may then be timed again with no new gradient."""
    trainer.optimizer.step(loss=0.0)
    trainer.zero_grad()


def update_bytes(policy: Policy) -> int:
    with TemporaryDirectory() as scratch:
        broadcast(policy, folder := Path(scratch) / "step_1")
        return sum(path.stat().st_size for path in folder.iterdir())


def main() -> None:
    parser = benchlib.parser(__doc__, rounds=3)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--groups", type=int, default=GROUPS, help=f"of {GROUP_SIZE} rollouts each, at most {GROUPS}")
    options = parser.parse_args()
    batch = Batch(1, sample_rollouts("float32")[: options.groups * GROUP_SIZE])
    optimizers, arms = {}, {}
    for name, lora in {FULL: None, LORA: LoRAConfig(rank=16)}.items():
        trainer = make_trainer(options.device, options.dtype, lora=lora)
        optimizers[name] = trainer.optimizer
        arms[f"{name}: passes"] = partial(trainer.forward_backward, batch)
        arms[f"{name}: optimiser"] = partial(apply_gradient, trainer)
    timings = benchlib.interleave(arms, options.rounds, options.device)
    for name in optimizers:
        parts = (timings[f"{name}: {part}"].seconds for part in ("passes", "optimiser"))
        timings[f"{name}: step"] = benchlib.Timing(list(map(sum, zip(*parts, strict=True))))
    benchlib.report(
        f"A trainer step on SmolLM2 in {options.dtype}, {len(batch.rollouts)} rollouts", timings, options.device
    )

    held = {name: held_bytes(optimizer) for name, optimizer in optimizers.items()}
    sent = {name: update_bytes(optimizer.policy) for name, optimizer in optimizers.items()}
    for name in optimizers:
        print(f"{name}: {held[name] / 2**20:.0f} MiB held, {sent[name] / 2**20:.1f} MiB an update")
    benchlib.verdict("Memory for weights and optimiser", held[LORA] / held[FULL], at_most=0.25)
    benchlib.verdict("Fewer bytes an update", sent[FULL] / sent[LORA], at_least=20)
    for part in ("step", "passes"):
        ratio = timings[f"{FULL}: {part}"].median / timings[f"{LORA}: {part}"].median
        benchlib.verdict(f"Speed of the {part}", ratio, at_least=1)


if __name__ == "__main__":
    main()
