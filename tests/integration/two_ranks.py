"""What each rank runs for test_trainer_ranks.py: `torchrun -m tests.integration.two_ranks MODEL FOLDER`."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

from prime_rl.algorithm import LossOutputs
from prime_rl.checksums import weight_checksums
from prime_rl.configs.shared import CheckpointConfig, ModelConfig, WeightBroadcastConfig
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.errors import UserError
from prime_rl.rollouts.batch import read_batch
from prime_rl.trainer.model import assembly
from prime_rl.trainer.model.loading import ShardedModel
from prime_rl.trainer.model.policy import Policy
from prime_rl.trainer.ranks import join_ranks, tensor_file_checksums
from prime_rl.trainer.rl import train
from prime_rl.trainer.state import export
from prime_rl.trainer.state.broadcast import broadcast
from prime_rl.trainer.state.checkpoint import save_checkpoint
from prime_rl.trainer.trainer import Trainer
from tests.delta_cases import publish_steps
from tests.distillation_cases import SELF_TAUGHT, SERVER, opd, use_frozen, with_hints
from tests.lora_cases import lora_trainer
from tests.optimizer_cases import OPTIMIZERS, stepped_optimizer
from tests.routing_cases import routing_config
from tests.sft_cases import sft_run
from tests.trainer_cases import LOSS_CASES, SEQ_LEN, bytes_read, chat, make_batch, make_run, make_trainer, plain_model

CONFIG = TrainerConfig(optim={"lr": 1e-4}, micro_batch_tokens=24, loss={"max_prob_gap": 1})
# A name, and its model, batch, dtype and activation checkpointing.
GRADIENT_CASES = {
    "replay": ("tied", "replay", "float32", False),
    "no replay": ("tied", "full", "float32", False),
    "recomputed": ("tied", "replay", "float32", True),
    "bfloat16": ("tied", "replay", "bfloat16", True),
    "an idle rank": ("tied", "single", "float32", False),
    "an idle rank and an untied head": ("untied", "single", "float32", False),
}
# A name, and its loss, batch and `micro_batch_tokens`. With 2048 each rank has one pack.
LOSS_RUNS = {
    f"{case} on {batch}": (loss, batch, tokens)
    for case, loss in LOSS_CASES.items()
    for batch, tokens in (("episodes", 24), ("full_episodes", 2048))
} | {"custom with an idle rank": (LOSS_CASES["custom"], "single", 24)}

# A name, and its batch and settings.
ROUTING_RUNS = {
    "routes of split episodes, recomputed": ("routed", {"loss": LOSS_CASES["gspo"], "activation_checkpointing": True}),
    "routes with an idle rank": ("routed_single", {}),
}
# A name, and its model, batch, dtype and loss.
LORA_CASES = {
    "lora with a reference": ("tied", "episodes", "float32", {**LOSS_CASES["gspo"], "reference_kl": 0.3}),
    "lora with an idle rank": ("untied", "single", "float32", {"max_prob_gap": 1, "reference_kl": 0.3}),
    "lora in bfloat16": ("tied", "replay", "bfloat16", {"type": "reinforce"}),
}
# At rank 1, the second process holds nothing of any A.
LORA_CONFIG = TrainerConfig(model={"lora": {"rank": 1}}, optim={"lr": 1e-4}, loss={"reference_kl": 0.1})
LORA_ROUTING = routing_config(activation_checkpointing=True)
# A name, and its optimiser, model and adapter.
SHARDED_OPTIMIZERS = {
    "sgd": ("sgd", "tied", None),
    "sign_sgd": ("sign_sgd", "tied", None),
    "muon": ("muon", "untied", None),
    "muon on experts": ("muon", "experts", None),
    "muon on one expert": ("muon", "one_expert", None),
    "muon on an adapter": ("muon", "tied", LORA_CONFIG.model.lora),
}
SEVERAL = CONFIG.model_copy(update={"epochs": 2, "mini_batches": 4})  # so a rank is idle in some
SFT_RUN = {"max_steps": 3, "optim": {"type": "sgd", "lr": 0.01}, "micro_batch_tokens": 24}
# Models whose files transformers converts as it loads them, and whether a rank can read only its own rows of those.
CONVERTED = {"experts": True, "one_expert": True, "own_head": True, "fused": False}


def distillation_runs(folder):
    """A name, and its loss and algorithms. Some packs have no rollout for the teacher, which must still take part."""
    served, centred = opd(folder / "teacher", base_url=SERVER), {"type": "reinforce", "score_centering": True}
    dense = {**LOSS_CASES["gspo"], "reference_kl": 0.3, "reference_kl_over": "vocabulary"}
    return {
        "masks": (
            {**centred, "reference_kl": 0.3, "kept_mass_coef": 1},
            {"a": served, "b": opd(folder / "teacher", top_k=3)},
        ),
        "dense": (dense, {"a": served, "b": opd(folder / "teacher", kl_over="vocabulary", kl="forward")}),
    }


def fails_on_the_second_rank(inputs):
    assert os.environ["RANK"] == "0"
    return LossOutputs(inputs.trainer_logprobs.sum())


def run_of(path, model, **settings):
    return make_run(path, model, max_steps=3, ckpt=CheckpointConfig(interval=2), **settings)


def own_loop(model, folder):
    """A script on the public Trainer. It returns what it saw along the way."""
    trainer = Trainer(model, dtype="float32", device="cpu", optim={"lr": 1e-4}, micro_batch_tokens=24)
    rollouts, seen = make_batch(plain_model(model)).rollouts, []
    chats = [chat("abc", "cba"), chat("hello", "olleh", "ab", "ba")]
    seen += torch.cat(trainer.forward(rollouts) + trainer.forward(chats[:1])).tolist()
    trainer.forward_backward(rollouts[:1], [1.0])
    trainer.forward_backward(rollouts[1:], [-1, 0.5, 2, 0, 1], loss=lambda each: LossOutputs(each.log_ratio.sum()))
    seen.append(trainer.optim_step()["optim/grad_norm"])
    trainer.save_state(folder)
    for _ in range(2):
        trainer.load_state(folder)
        seen += torch.cat(trainer.forward(chats)).tolist()
        seen.append(trainer.forward_backward(chats, loss="cross_entropy")["loss/mean"])
        trainer.optim_step()
    trainer.save_model(folder)
    return seen


def save_gradients(trainer, path):
    save_file({name: master.grad.full_tensor() for name, master in trainer.policy.master_weights.items()}, path)


def lora_cases(model, folder, ranks):
    assert "peft" not in sys.modules  # after all that ran without LoRA
    for case, (name, batch, dtype, loss) in LORA_CASES.items():
        config = TrainerConfig(loss=loss, micro_batch_tokens=24, activation_checkpointing=dtype == "bfloat16")
        trainer = lora_trainer(folder / name, config, dtype)
        policy = trainer.policy
        base = [weight for weight in policy.parameters() if not weight.requires_grad]
        assert all(2 * weight.to_local().numel() == weight.numel() and weight.dtype == policy.dtype for weight in base)
        trainer.forward_backward(read_batch(folder / f"{batch}.batch"))
        save_gradients(trainer, folder / f"{case}.{ranks.rank}.safetensors")
    trainer = lora_trainer(folder / "experts", LORA_ROUTING)
    trainer.forward_backward(read_batch(folder / "routed.batch"))
    save_gradients(trainer, folder / f"lora with routes.{ranks.rank}.safetensors")
    trainer.save_weights(folder / "experts.adapter")
    train(LORA_CONFIG, run_of(folder / "lora", model))
    train(LORA_CONFIG, run_of(folder / "lora_from_one", model, start_step=2))


def optimizer_cases(folder):
    for name, (kind, model, lora) in SHARDED_OPTIMIZERS.items():
        optimizer = stepped_optimizer(folder / model, OPTIMIZERS[kind], lora)
        save_checkpoint(optimizer, folder / name / "checkpoints/step_2")


def file_cases(model, folder, ranks):
    for name, splits in CONVERTED.items():
        source = ModelConfig(name=str(folder / name), dtype="float32")
        layer = ShardedModel(source, ranks, frozen=True).model.model.layers[0]
        assert all(weight.untyped_storage().nbytes() == 4 for weight in layer.parameters()) == splits
        broadcast(policy := Policy(source, CONFIG, SEQ_LEN, ranks), folder / f"{name}.broadcast")
    publish_steps(Trainer(folder / "experts", dtype="bfloat16"), folder / "deltas", [1, 2, 3])
    with patch.object(assembly, "decoder_layers", return_value=[]):  # one part, so the second rank has none
        publish_steps(Trainer(folder / "tied", dtype="bfloat16"), folder / "deltas_of_one_part", [1, 2, 3])

    def send(destination, tensors):
        next(iter(tensors))  # a sender may stop early, and may start again
        assert [(n, t.shape) for n, t in tensors] == [(n, t.shape) for n, t in tensors.outline.items()]
        save_file({name: tensor.contiguous() for name, tensor in tensors}, destination)
        assert tensors.checksums == weight_checksums(tensors)

    policy = Policy(ModelConfig(name=str(folder / "experts"), dtype="bfloat16"), CONFIG, SEQ_LEN, ranks)
    broadcast(policy, folder / "sent.safetensors", send if ranks.first else None)

    full = patch.object(export, "_write_at", side_effect=None if ranks.first else OSError(28, "No space left"))
    with full, pytest.raises(UserError, match="rank 1 failed" if ranks.first else "Can't write .*step_1: No space"):
        broadcast(policy, folder / "full/step_1")
    with pytest.raises(UserError, match="rank 1 failed" if ranks.first else "a file system that their hosts share"):
        broadcast(policy, folder / f"disk_of_host_{ranks.rank}/step_1")
    with pytest.raises(UserError, match="is damaged"):
        train(CONFIG, run_of(folder / "damaged", model, start_step=2))

    checkpoint, before = folder / "run/checkpoints/step_2", bytes_read()
    tensor_file_checksums(checkpoint, ranks)
    assert 0.45 < (bytes_read() - before) / sum(path.stat().st_size for path in checkpoint.iterdir()) < 0.55


def main(model, folder):
    ranks, results = join_ranks(), {}
    for case, (name, batch, dtype, recompute) in GRADIENT_CASES.items():
        trainer = make_trainer(folder / name, CONFIG, dtype, activation_checkpointing=recompute)
        assert all(2 * master.to_local().numel() == master.numel() for master in trainer.policy.master_weights.values())
        results[case] = trainer.forward_backward(read_batch(folder / f"{batch}.batch"))
        save_gradients(trainer, folder / f"{case}.{ranks.rank}.safetensors")

    trainer = make_trainer(folder / "tied", CONFIG)
    for batch in ("replay", "episodes"):  # first, to show that the trainer is as good as before
        with pytest.raises(UserError, match="rank 1 failed" if ranks.first else r"two_ranks\.py, line \d+"):
            trainer.forward_backward(read_batch(folder / f"{batch}.batch"), loss=fails_on_the_second_rank)
    for case, (loss, batch, trainer.policy.micro_batch_tokens) in LOSS_RUNS.items():
        results[case] = trainer.forward_backward(read_batch(folder / f"{batch}.batch"), loss=loss)
        save_gradients(trainer, folder / f"{case}.{ranks.rank}.safetensors")
        trainer.zero_grad()
    trainer.policy.micro_batch_tokens = 24
    for case, (loss, algos) in distillation_runs(folder).items():
        use_frozen(trainer, folder / "untied", algos).zero_grad()
        results[case] = trainer.forward_backward(read_batch(folder / "scored.batch"), loss=loss)
        save_gradients(trainer, folder / f"{case}.{ranks.rank}.safetensors")
        layers = trainer.frozen.teachers["b"].model.model.layers
        assert all(2 * weight.to_local().numel() == weight.numel() for weight in layers.parameters())

    for case, (batch, settings) in ROUTING_RUNS.items():
        trainer = make_trainer(folder / "experts", routing_config(**settings))
        results[case] = trainer.forward_backward(read_batch(folder / f"{batch}.batch"))
        save_gradients(trainer, folder / f"{case}.{ranks.rank}.safetensors")

    train(CONFIG, run_of(folder / "run", model))
    train(CONFIG, run_of(folder / "from_one", model, start_step=2))
    train(SEVERAL, run_of(folder / "several", model))
    trainer = make_trainer(folder / "tied", CONFIG, algos=SELF_TAUGHT, loss={"reference_kl": 0.1})
    trainer.forward_backward(with_hints(read_batch(folder / "scored.batch")))
    save_gradients(trainer, folder / f"hinted.{ranks.rank}.safetensors")
    results["own loop"] = own_loop(model, folder / "own")

    def failing_sender(destination, tensors, wait):
        raise UserError("the sender failed")

    nccl = {"broadcast": WeightBroadcastConfig(type="nccl")}
    with pytest.raises(UserError, match="the sender failed" if ranks.first else "rank 0 failed"):
        train(CONFIG, run_of(folder / "failed", model, **nccl), failing_sender)
    with pytest.raises(SystemExit):
        run = run_of(folder / "signalled", model, **nccl)
        train(CONFIG, run, lambda destination, tensors, wait: os.kill(os.getpid(), signal.SIGTERM))
    file_cases(model, folder, ranks)
    lora_cases(model, folder, ranks)
    optimizer_cases(folder)
    sft_run(folder / "sft_run", model, eval_steps=[2], **SFT_RUN)
    (folder / f"results.{ranks.rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
