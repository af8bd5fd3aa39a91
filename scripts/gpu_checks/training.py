"""Whole trainer steps. A gradient is held to transformers' in float32 on two layers, and timed on all of them."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import benchlib
import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from gpu_checks.common import Bench, Prompts, Result, Unavailable, largest_gap, relative_gap
from gpu_checks.kernels import TEMPERATURE, inside, plain_logprobs
from prime_rl.checksums import weight_checksums
from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.trainer import LoRAConfig
from prime_rl.deltas import read_weights
from prime_rl.rollouts.batch import Batch, Rollout
from prime_rl.trainer.state.checkpoint import Background, Stamp, begin_checkpoint
from prime_rl.trainer.trainer import Trainer

CHECKED_LAYERS, EXPERTS, TOP_K = 2, 8, 2
GRADIENT_ERRORS = {"bfloat16": 0.05, "float32": 1e-3}  # of each weight, against its gradient's norm
RANKS_TIMEOUT_S = 110


@dataclass(frozen=True)
class Step:
    """How a step differs from the reference job's."""

    settings: dict[str, Any] = field(default_factory=dict)  # of `[trainer]`
    kind: str = "dense"  # or "window", "experts" or "hybrid"
    dtype: str = "bfloat16"
    replay: bool = True
    long: bool = False


def model_folder(bench: Bench, kind: str, layers: int, seed: int = 0) -> Path:
    sizes, folder = bench.sizes, bench.folder / f"{kind}-{layers}-{seed}"
    if folder.exists():
        return folder
    heads = sizes.width // sizes.head_dim
    settings = {
        **{"vocab_size": sizes.vocab_size, "hidden_size": sizes.width, "intermediate_size": 3 * sizes.width},
        **{"num_attention_heads": 2 * heads, "num_key_value_heads": heads, "head_dim": sizes.head_dim},
        **{"num_hidden_layers": layers, "tie_word_embeddings": True},
    }
    if kind == "window":
        settings |= {"use_sliding_window": True, "sliding_window": sizes.window, "max_window_layers": 1}
    if kind == "experts":
        settings |= {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "moe_intermediate_size": sizes.width // 2}
    if kind == "hybrid":
        settings |= {"layer_types": [("linear_attention", "full_attention")[at % 2] for at in range(layers)]}
        settings |= {"linear_num_key_heads": heads, "linear_num_value_heads": 2 * heads}
    disable_progress_bar()
    torch.manual_seed(seed)
    with torch.device(bench.device):
        config = AutoConfig.for_model({"experts": "qwen3_moe", "hybrid": "qwen3_5_text"}.get(kind, "qwen3"), **settings)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # so that a recurrent state lasts, as in a trained model
            weight.data -= 5
    model.save_pretrained(folder)
    return folder


def make_batch(bench: Bench, step: Step, prompts: Prompts, layers: int) -> Batch:
    """Random tokens, masks and advantages. A position has the same routes in every rollout, so prompts are shared."""
    rng, vocab_size, rollouts = np.random.default_rng(0), bench.sizes.vocab_size, []
    sampled = np.arange(prompts.prompt_tokens + prompts.answer_tokens) >= prompts.prompt_tokens
    fields = {}
    if step.kind == "experts":
        routes = rng.random((len(sampled) - 1, layers, EXPERTS)).argsort()[..., :TOP_K]
        fields["routed_experts"] = routes.astype(np.uint8)
    for group in range(prompts.groups):
        prompt = rng.integers(vocab_size, size=prompts.prompt_tokens)
        for _ in range(prompts.answers):
            masks, answer = benchlib.spread_masks(rng.integers(1, 128, prompts.answer_tokens), vocab_size, rng)
            ids, logprobs = np.int32([*prompt, *answer]), -np.log(masks.counts, dtype=np.float32)
            numbers = TEMPERATURE, rng.normal(), 0.0, 0, group
            rollouts.append(Rollout(ids, sampled, logprobs, masks if step.replay else None, *numbers, "", None, fields))
    return Batch(1, rollouts)


def load_plain(folder: Path, device: torch.device) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)


def plain_distributions(model: PreTrainedModel, rollout: Rollout) -> Tensor:
    """[sampled tokens, vocabulary] Its experts are handed the rollout's routes, with their gates' weights."""

    def route(layer: int, gate: Tensor, _experts: object, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        chosen = torch.from_numpy(rollout.fields["routed_experts"][:, layer]).to(model.device).long()
        return args[0], chosen, (args[0] @ gate.T).softmax(1).gather(1, chosen)

    blocks = [layer.mlp for layer in model.model.layers if hasattr(layer.mlp, "experts")]
    hooks = [b.experts.register_forward_pre_hook(partial(route, at, b.gate.weight)) for at, b in enumerate(blocks)]
    ids = torch.from_numpy(rollout.token_ids[:-1]).to(model.device).long()
    hidden = model.model(ids[None], use_cache=False)[0][0, -len(rollout.logprobs) :]
    for hook in hooks:
        hook.remove()
    kept = None if rollout.masks is None else inside(rollout.masks, model.device)
    return plain_logprobs(hidden, model.lm_head.weight, kept)


def plain_gradients(model: PreTrainedModel, reference: PreTrainedModel | None, batch: Batch) -> dict[str, Tensor]:
    """Of REINFORCE, and the KL to the reference if there is one."""
    for rollout in batch.rollouts:
        log_p = plain_distributions(model, rollout)
        tokens = torch.from_numpy(rollout.token_ids[rollout.sampled]).to(model.device).long()
        loss = -rollout.advantage * log_p.gather(1, tokens[:, None]).sum()
        if reference is not None:
            loss += (log_p.exp() * (log_p - plain_distributions(reference, rollout).detach())).sum()
        (loss / sum(len(each.logprobs) for each in batch.rollouts)).backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


class Trainee:
    def __init__(self, bench: Bench, step: Step, prompts: Prompts, layers: int) -> None:
        settings = {"micro_batch_tokens": bench.sizes.micro_batch_tokens, **step.settings}
        self.loss = {"type": "reinforce", "kept_mass_coef": 0, **settings.pop("loss", {})}
        self.batch, self.folder = make_batch(bench, step, prompts, layers), model_folder(bench, step.kind, layers)
        device = None if torch.distributed.is_initialized() else bench.device
        seq_len = prompts.prompt_tokens + prompts.answer_tokens
        self.trainer = Trainer(self.folder, dtype=step.dtype, device=device, seq_len=seq_len, **settings)
        self.policy, self.lora = self.trainer.policy, LoRAConfig(**settings["lora"]) if "lora" in settings else None
        self.reference = model_folder(bench, step.kind, layers, seed=1) if "reference_kl" in self.loss else None
        if self.reference:  # another model than the policy, or the KL would have no gradient
            self.trainer.frozen.start = ModelConfig(name=str(self.reference), dtype=step.dtype)

    def backward(self) -> None:
        self.trainer.forward_backward(self.batch, loss=self.loss)

    def step(self) -> None:
        self.backward()
        self.trainer.optim_step()

    def gradient_gaps(self) -> dict[str, float]:
        self.backward()
        device, master_weights, lora = self.policy.ranks.device, self.policy.master_weights, self.lora
        reference = self.reference and load_plain(self.reference, device)
        expected = plain_gradients(load_plain(self.folder, device), reference, self.batch)
        if lora:  # B starts at zero, so A has no gradient, and B's follows from that of the layer's whole weight
            expected = {
                name.replace("lora_A", "lora_B"): lora.alpha / lora.rank * expected[base] @ first.T
                for name, first in master_weights.items()
                if (base := name.replace("lora_A.default.", "")) != name
            }
        whole = (lambda grad: grad.full_tensor()) if self.policy.ranks.world_size > 1 else (lambda grad: grad)
        return {name: relative_gap(whole(master_weights[name].grad), gradient) for name, gradient in expected.items()}


def check_step(step: Step, bench: Bench) -> Result:
    prompts = bench.sizes.long if step.long else bench.sizes.short
    fewer = replace(prompts, groups=min(prompts.groups, 2), prompt_tokens=min(prompts.prompt_tokens, 4000), answers=3)
    trainee = Trainee(bench, step, fewer, CHECKED_LAYERS)
    errors = {name: (gap, GRADIENT_ERRORS[step.dtype]) for name, gap in trainee.gradient_gaps().items()}
    if (fewer, CHECKED_LAYERS) != (prompts, bench.sizes.layers):
        del trainee
        trainee = Trainee(bench, step, prompts, bench.sizes.layers)
    work = f"{prompts.groups} x ({prompts.prompt_tokens:,} + {prompts.answers} x {prompts.answer_tokens}) tokens"
    return Result(errors, *bench.measure(trainee.step), work)


def update_and_files(bench: Bench) -> Result:
    """AdamW, and then a broadcast, its checksums and a checkpoint. Those three are what is timed."""
    step = Step({"optim": {"lr": 1e-3, "max_norm": 1e9, "weight_decay": 0}})
    trainee = Trainee(bench, step, bench.sizes.short, CHECKED_LAYERS)
    trainer, master_weights = trainee.trainer, trainee.policy.master_weights
    trainee.backward()
    expected = {
        name: master - 1e-3 * master.grad / (master.grad.abs() + 1e-8) for name, master in master_weights.items()
    }
    trainer.optim_step()
    errors = {"AdamW": (max(largest_gap(master_weights[name], expected[name]) for name in master_weights), 1e-6)}
    trained, saved = {name: master.clone() for name, master in master_weights.items()}, []

    def save() -> object:
        saved.append(step := len(saved) + 1)
        trainer.save_weights(bench.folder / f"broadcast-{step}")
        trainer.save_state(bench.folder / f"state-{step}")
        return weight_checksums(master_weights.items())

    same_checksums = save() == weight_checksums((name, master.cpu()) for name, master in master_weights.items())
    errors["checksums that differ from the CPU's"] = int(not same_checksums), 0
    served = load_plain(bench.folder / "broadcast-1", trainee.policy.ranks.device).named_parameters()
    errors["broadcast"] = max(largest_gap(weight, trained[name].bfloat16()) for name, weight in served), 0
    trainee.step()
    trainer.load_state(bench.folder / "state-1")
    errors["checkpoint"] = max(largest_gap(master_weights[name], trained[name]) for name in master_weights), 0
    once = replace(bench, sizes=replace(bench.sizes, rounds=1))
    return Result(errors, *once.measure(save), f"{sum(map(torch.numel, master_weights.values())):,} parameters")


def in_the_background(bench: Bench) -> Result:
    """A checkpoint by a thread, during a step and its delta."""
    trainee = Trainee(bench, Step({"optim": {"lr": 1e-6}}), bench.sizes.short, CHECKED_LAYERS)
    trainer, master_weights, errors = trainee.trainer, trainee.policy.master_weights, {}
    background, saved = Background(trainer.optimizer), {name: each.clone() for name, each in master_weights.items()}
    trainer.broadcaster.publish(bench.folder / "chain/1")
    with ThreadPoolExecutor(1) as thread:
        saving = thread.submit(begin_checkpoint(trainer.optimizer, bench.folder / "background", Stamp(), background))
        trainee.backward()
        trainer.optim_step()
        if find_spec("zstandard"):
            trainer.broadcaster.publish(delta := bench.folder / "chain/2", max_share=1)
            trained = trainee.policy.trained()
            errors["delta"] = max(largest_gap(each, trained[name].cpu()) for name, each in read_weights(delta)), 0
        saving.result()
    trainer.load_state(bench.folder / "background")
    errors["checkpoint"] = max(largest_gap(master_weights[name], saved[name]) for name in saved), 0
    work = f"copying the state of {sum(map(torch.numel, saved.values())):,} parameters to the host"
    return Result(errors, *bench.measure(lambda: background.stager.stage(saved)), work)


def two_ranks(bench: Bench) -> Result:
    if bench.device == "cuda" and torch.cuda.device_count() < 2:
        raise Unavailable("it needs two GPUs")
    for layers in (CHECKED_LAYERS, bench.sizes.layers):
        model_folder(bench, "dense", layers)
    results, deadline = torch.multiprocessing.get_context("spawn").SimpleQueue(), time.monotonic() + RANKS_TIMEOUT_S
    ranks = torch.multiprocessing.spawn(_as_rank, (bench, results), nprocs=2, join=False)
    while not ranks.join(timeout=1):
        if time.monotonic() > deadline:
            for process in ranks.processes:
                process.kill()
            raise TimeoutError(f"the ranks took over {RANKS_TIMEOUT_S} s")
    return results.get()


def _as_rank(rank: int, bench: Bench, results: Any) -> None:
    from torch.distributed.fsdp import FSDPModule

    if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):  # an older torch; this model uses all of its own
        FSDPModule.set_reduce_scatter_unused_params = lambda *_: None
    os.environ["LOCAL_RANK"] = str(rank)
    backend, store = "nccl" if bench.device == "cuda" else "gloo", f"file://{bench.folder}/ranks"
    torch.distributed.init_process_group(backend, init_method=store, rank=rank, world_size=2)
    result = check_step(Step(), bench)
    torch.distributed.destroy_process_group()
    if rank == 0:
        results.put(result)


STEPS = {
    "step": Step(),
    "no_replay": Step(replay=False),
    "float32": Step({"activation_checkpointing": True}, dtype="float32"),
    "recomputing": Step({"activation_checkpointing": True}),
    "long_prompt": Step(long=True),
    "sliding_window": Step(kind="window", long=True),
    "reference_kl": Step({"loss": {"reference_kl": 1.0}}),
    "lora": Step({"lora": {}}),
    "routing_replay": Step({"enable_router_replay": True}, kind="experts"),
    "hybrid": Step(kind="hybrid"),
    "offloaded": Step({"offload_optimizer": True}),
}
CHECKS = {name: partial(check_step, step) for name, step in STEPS.items()} | {
    "update_and_files": update_and_files,
    "in_the_background": in_the_background,
    "two_ranks": two_ranks,
    "compile": partial(check_step, Step({"compile": True})),  # the slowest, and so the last
}
