"""Hold our losses to TRL's own, wherever it has the same one. Needs the `bench` group.

Both sides take the same batch through the same small model: we through `forward_backward`, and TRL through
`GRPOTrainer._compute_loss`, over a plain softmax in place of its GPU head. It exits with 1 if any loss differs.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import trl
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from prime_rl.algorithm import LossInputs, LossOutputs
from prime_rl.configs.shared import RandomModelConfig
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.rollouts.batch import Batch
from prime_rl.tiny_model import save_random_model
from prime_rl.trainer.rl import train

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.trainer_cases import make_batch, make_episodes, make_run, make_trainer, metrics_of, plain_model, plain_scores

TOLERANCE = 1e-4
CLIP = {"epsilon": 0.2, "epsilon_high": 0.28}
PPO = {"type": "ppo", "ratio_low": 0.8, "ratio_high": 1.28}
GSPO = {"type": "gspo", "ratio_low": 0.95, "ratio_high": 1.05, "count_single_ids": True}
TRL_GSPO = {"importance_sampling_level": "sequence", "epsilon": 0.05, "epsilon_high": 0.05}


def corrected(mode: str, low: float | None, high: float) -> dict[str, Any]:
    """TRL's correction for its sampler. With no old logprobs, that is its only ratio."""
    keys = {"mode": mode, "clip_min": low, "clip_max": high}
    return {"loss_type": "dapo", **{f"vllm_importance_sampling_{key}": value for key, value in keys.items()}}


def weighted(inputs: LossInputs) -> LossOutputs:
    """TRL weights the sequences that it keeps by their ratio, which none of our built-in losses does."""
    own_ratio = (inputs.trainer_logprobs - inputs.trainer_logprobs.detach()).exp()
    return LossOutputs(-inputs.log_ratio.sum().exp().detach() * (inputs.advantages * own_ratio).sum())


# Our settings, and TRL's.
CASES = {
    "ppo (DAPO)": (PPO, {"loss_type": "dapo", **CLIP}),
    "ppo by sequence (GRPO)": ({**PPO, "average": "sequence"}, {"loss_type": "grpo", **CLIP}),
    "ppo with entropy": ({**PPO, "entropy_coef": 0.1}, {"loss_type": "dapo", "entropy_coef": 0.1, **CLIP}),
    "cispo": ({"type": "cispo", "ratio_high": 1.3}, {"loss_type": "cispo", "epsilon_high": 1.3}),
    "gspo": (GSPO, {"loss_type": "grpo", **TRL_GSPO}),
    "gspo by token": ({**GSPO, "average": "token"}, {"loss_type": "dapo", **TRL_GSPO}),
    "reinforce": ({"type": "reinforce"}, corrected("token_truncate", 1.0, 1 + 1e-9)),
    "icepop": ({"type": "icepop", "ratio_low": 0.7, "ratio_high": 1.3}, corrected("token_mask", 0.7, 1.3)),
    "ipo's cap": ({"max_prob_gap": 1, "max_ratio": 1.3}, corrected("token_truncate", None, 1.3)),
    "dropped sequences": (
        {"type": "custom", "import_path": "__main__:weighted", "sequence_ratio_low": 0.4, "sequence_ratio_high": 2.5},
        corrected("sequence_mask", 0.4, 2.5),
    ),
}


class PlainHead(trl.GRPOTrainer):
    def _get_per_token_logps_and_entropies(
        self, model: Any, ids: torch.Tensor, *_: Any, sampling_mask: torch.Tensor, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor, None]:
        logits = model(ids, use_cache=False).logits[:, :-1] / self.temperature
        logprobs = logits.masked_fill(~sampling_mask, -1e4).log_softmax(-1)
        return logprobs.gather(2, ids[:, 1:, None])[..., 0], -(logprobs.exp() * logprobs).sum(-1), None


def trl_inputs(batch: Batch, vocab_size: int) -> dict[str, torch.Tensor]:
    """Everything after the first token is its completion, and `tool_mask` picks out the sampled tokens."""
    ids = [torch.tensor(rollout.token_ids).long() for rollout in batch.rollouts]
    sampled = pad_sequence([torch.tensor(rollout.sampled[1:]) for rollout in batch.rollouts], batch_first=True)
    logprobs = torch.cat([torch.tensor(rollout.logprobs) for rollout in batch.rollouts])
    allowed = torch.ones(*sampled.shape, vocab_size, dtype=torch.bool)
    if bitsets := [rollout.masks.to_bitsets() for rollout in batch.rollouts if rollout.masks is not None]:
        allowed[sampled] = torch.tensor(np.unpackbits(np.vstack(bitsets), 1, vocab_size, bitorder="little")).bool()
    return {
        "sampling_mask": allowed,
        "prompt_ids": torch.stack([row[:1] for row in ids]),
        "prompt_mask": torch.ones(len(ids), 1, dtype=torch.long),
        "completion_ids": pad_sequence([row[1:] for row in ids], batch_first=True),
        "completion_mask": pad_sequence([torch.ones_like(row[1:]) for row in ids], batch_first=True),
        "tool_mask": sampled.long(),
        "advantages": torch.tensor([rollout.advantage for rollout in batch.rollouts]).float(),
        "sampling_per_token_logps": torch.zeros(sampled.shape).masked_scatter(sampled, logprobs),
        "num_items_in_batch": sampled.sum(),
    }


def trl_trainer(folder: Path, batch: Batch, settings: dict[str, Any]) -> PlainHead:
    common = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}
    return PlainHead(
        plain_model(folder),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=trl.GRPOConfig(str(folder / "trl"), temperature=batch.rollouts[0].temperature, **common, **settings),
        train_dataset=Dataset.from_dict({"prompt": ["unused"] * 8}),
        processing_class=AutoTokenizer.from_pretrained(folder),
    )


def trl_step(folder: Path, batch: Batch, settings: dict[str, Any]) -> tuple[float, dict[str, torch.Tensor]]:
    """Its loss, and each weight's gradient."""
    trainer = trl_trainer(folder, batch, settings)
    inputs = trl_inputs(batch, trainer.model.config.vocab_size)
    trainer.use_vllm = "vllm_importance_sampling_mode" in settings  # set this late, it starts no server
    if not trainer.use_vllm:
        inputs["old_per_token_logps"] = inputs["sampling_per_token_logps"]
    loss = trainer._compute_loss(trainer.model.eval(), inputs)
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in trainer.model.named_parameters()}


def iterations_error(folder: Path, replay: bool) -> float:
    """Three epochs on two mini-batches against TRL's own loop, as the largest error in any weight's change."""
    model, lr = plain_model(folder), 0.05
    batch = make_batch(model, replay=replay, groups=2, group_size=4)
    # As sampled by these weights, which is what TRL's `old_per_token_logps` are.
    rollouts = [replace(each, logprobs=plain_scores(model, each)[0].detach().numpy()) for each in batch.rollouts]
    optim = {"type": "sgd", "momentum": 0, "lr": lr, "weight_decay": 0}
    loss = {**PPO, "average": "sequence", "kept_mass_coef": 0}
    run = make_run(folder / f"run_{replay}", folder, [replace(batch, rollouts=rollouts)])
    train(TrainerConfig(loss=loss, optim=optim, epochs=3, mini_batches=2), run)
    assert metrics_of(run, 1)["is_masked/mean"] > 0, "no ratio was clipped"

    inputs = trl_inputs(replace(batch, rollouts=rollouts), model.config.vocab_size)
    inputs["old_per_token_logps"] = inputs["sampling_per_token_logps"]
    steps = {"num_iterations": 3, "steps_per_generation": 2, "per_device_train_batch_size": 4, "max_steps": 6}
    steps |= {"optim": "sgd", "learning_rate": lr, "lr_scheduler_type": "constant", "save_strategy": "no"}
    theirs = trl_trainer(
        folder, batch, {"loss_type": "grpo", "num_generations": 4, "disable_tqdm": True, **CLIP, **steps}
    )
    theirs._generate_and_score_completions = lambda _: dict(inputs)
    with patch("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda unshuffled: unshuffled):
        theirs.train()
    start, ours = model.state_dict(), plain_model(run.folder.weights).state_dict()
    moved = theirs.model.state_dict()
    return max(float((ours[name] - moved[name]).norm() / (moved[name] - start[name]).norm()) for name in start)


def main(folder: Path) -> bool:
    disable_progress_bar()
    save_random_model(RandomModelConfig(), folder)
    print(f"TRL {trl.__version__}. The error is the largest of any weight's gradient, relative to its size.")
    print(f"{'loss':24}{'replay':>7}{'ours':>12}{'TRL':>12}{'error':>10}")
    agree = True
    for replay in (True, False):
        batch = make_episodes(plain_model(folder), replay=replay)
        batch = replace(batch, rollouts=[replace(rollout, episode=None) for rollout in batch.rollouts])
        for name, (ours, theirs) in CASES.items():
            config = TrainerConfig(loss={**ours, "kept_mass_coef": 0}, micro_batch_tokens=40)
            trainer = make_trainer(folder, config)
            loss = trainer.forward_backward(batch)["loss/mean"]
            their_loss, gradients = trl_step(folder, batch, theirs)
            error = max(
                (trainer.policy.master_weights[key].grad - each).norm() / each.norm() for key, each in gradients.items()
            )
            # TRL writes this one as a ratio of 1 with the logprob's gradient, so only the gradients can be equal.
            same_value = name == "reinforce" or abs(loss - their_loss) < TOLERANCE
            agree &= bool(error < TOLERANCE) and same_value
            print(f"{name:24}{replay!s:>7}{loss:12.6f}{their_loss:12.6f}{error:10.1e}")
        agree &= (error := iterations_error(folder, replay)) < TOLERANCE
        print(f"{'ppo, 3 epochs of 2 steps':24}{replay!s:>7}{error:34.1e}")
    return agree


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
