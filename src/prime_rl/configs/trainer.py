"""Settings of the trainer."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from prime_rl.configs.base import Choice, Section
from prime_rl.configs.loss import LossConfig
from prime_rl.configs.shared import EnvVars

MICRO_BATCH_TOKENS, MICRO_BATCH_STRETCH = 2048, 2.5  # where no memory plan sets them


class LoRAConfig(Section):
    """Train a low-rank adapter on a frozen base."""

    rank: int = Field(16, ge=1, description="Rank of each layer's update.")
    alpha: float = Field(32.0, gt=0, description="The update is scaled by `alpha / rank`.")
    dropout: float = Field(0.0, ge=0, lt=1, description="On the adapter's input, in `sft` only.")
    target_modules: list[str] | None = Field(
        None,
        min_length=1,
        description="Names such as `q_proj` or `mlp`, or regular expressions. Unset: the decoder's linear layers, "
        "except routers and experts.",
    )
    modules_to_save: list[str] = Field([], description="It must stay empty.")

    @field_validator("target_modules")
    @classmethod
    def _patterns(cls, targets: list[str] | None) -> list[str] | None:
        for target in targets or ():
            if not target:
                raise ValueError("an empty name would match every layer")
            try:
                re.compile(target)
            except re.error as error:
                raise ValueError(f"{target!r} is neither a name nor a regular expression: {error}") from error
        return targets

    @field_validator("modules_to_save")
    @classmethod
    def _only_the_adapter(cls, modules: list[str]) -> list[str]:
        if modules:
            raise ValueError(
                f"{modules[0]} can't be trained whole beside an adapter, since vLLM would not load the result. "
                "Train without LoRA to change it"
            )
        return modules


Compile = Annotated[
    bool,
    BeforeValidator(lambda value: True if value == {} else value),  # prime-rl's configs have an empty table
    Field(description="Pass the decoder layers through `torch.compile`. It needs a C++ compiler."),
]


class OptimConfig(Choice):
    """The optimiser.

    `adamw` and `sgd` are torch's. `sign_sgd` moves each weight by the learning rate against its gradient's sign, and
    keeps no state. `muon` gives each matrix, an expert's or an adapter's too, torch's Muon without Nesterov momentum,
    scaled so that AdamW's learning rates suit it. Embeddings, the head, norms, biases and convolutions get AdamW.
    On several ranks, Muon gathers each matrix but the experts', and every rank orthogonalises it.
    """

    KEYS = {
        "adamw": {"betas1": 0.9, "betas2": 0.999},
        "muon": {"mu": 0.95, "betas1": 0.9, "betas2": 0.95},
        "sgd": {"momentum": 0.9, "nesterov": True},
        "sign_sgd": {},
    }
    SHARED = frozenset({"betas1", "betas2"})

    type: Literal["adamw", "muon", "sgd", "sign_sgd"] = Field("adamw", description="The algorithm.")
    lr: float = Field(1e-6, ge=0, description="Peak learning rate.")
    weight_decay: float = Field(0.01, ge=0, description="Decoupled, except that `sgd` adds it to the gradient.")
    betas1: float | None = Field(None, ge=0, lt=1, description="`adamw`, `muon` (0.9): decay of AdamW's first moment.")
    betas2: float | None = Field(
        None, ge=0, lt=1, description="`adamw` (0.999), `muon` (0.95): decay of AdamW's second moment."
    )
    mu: float | None = Field(None, ge=0, lt=1, description="`muon` (0.95): the matrices' momentum.")
    momentum: float | None = Field(None, ge=0, lt=1, description="`sgd` (0.9): the momentum.")
    nesterov: bool | None = Field(None, description="`sgd` (true): the momentum is Nesterov's.")
    max_norm: Annotated[float, BeforeValidator(lambda value: 0 if value is None else value)] = Field(
        1.0, ge=0, description="Clip the gradient's norm to this. 0 or `None`: no clipping."
    )
    max_skipped_steps: int = Field(
        3, ge=0, description="Steps in a row that may be skipped for a non-finite loss or gradient."
    )

    @property
    def moments(self) -> int:
        """Values that it keeps for each weight, at the least."""
        return {"adamw": 2, "muon": 1, "sgd": 1 if self.momentum else 0, "sign_sgd": 0}[self.type]


class SchedulerConfig(Choice):
    """The learning rate over time.

    It reaches `optim.lr` at the warm-up's last step, and a decay starts from there. A decay would reach `min_lr` one
    step after the last. With `decay_steps`, it does so at the last step.
    """

    KEYS = {"constant": {}, "linear": {"min_lr": 0.0, "decay_steps": None}, "cosine": {"min_lr": 0.0}}
    SHARED = frozenset({"min_lr"})

    type: Literal["constant", "linear", "cosine"] = Field("constant", description="Shape after the warm-up.")
    warmup_steps: int = Field(0, ge=0, description="Steps of linear warm-up.")
    min_lr: float | None = Field(
        None, ge=0, description="`linear`, `cosine` (0): where the warm-up starts and the decay ends."
    )
    decay_steps: int | None = Field(
        None, ge=0, description="`linear`: decay only over this many last steps. Unset: all after the warm-up."
    )


class OptimizationConfig(Section):
    """What the RL and SFT loops share."""

    optim: OptimConfig = OptimConfig()
    scheduler: SchedulerConfig = SchedulerConfig()
    micro_batch_tokens: int | None = Field(
        None,
        ge=1,
        description="Tokens in one forward pass. A shared prefix counts once. "
        f"Unset: {MICRO_BATCH_TOKENS}, or on a GPU up to 8192 as the memory plan allows.",
    )
    micro_batch_stretch: float | None = Field(
        None,
        ge=1,
        le=1e6,
        description="To compute a long shared prefix once, a pass may grow to this many times its longest sequence. "
        f"Unset: {MICRO_BATCH_STRETCH}, or 1 if the memory plan needs it.",
    )
    activation_checkpointing: bool | None = Field(
        None, description="Recompute each layer's activations. Unset: if the memory plan needs it."
    )
    offload_optimizer: bool = Field(False, description="On one GPU, keep the optimiser's state on the host.")

    @model_validator(mode="after")
    def _floor_is_below_the_peak(self) -> Self:
        if (self.scheduler.min_lr or 0) > self.optim.lr:
            raise ValueError(f"scheduler.min_lr ({self.scheduler.min_lr:g}) is above optim.lr ({self.optim.lr:g})")
        return self


class TrainerModelConfig(Section):
    """How the trainer holds the model."""

    compile: Compile = False
    lora: LoRAConfig | None = None

    @field_validator("lora")
    @classmethod
    def _no_dropout(cls, lora: LoRAConfig | None) -> LoRAConfig | None:
        if lora and lora.dropout:
            raise ValueError("dropout must be 0 in RL, where the trainer has to score what the server sampled")
        return lora


class TrainerConfig(OptimizationConfig):
    """The RL trainer."""

    model: TrainerModelConfig = TrainerModelConfig()
    loss: LossConfig = LossConfig()
    epochs: int = Field(1, ge=1, description="Passes over each batch.")
    mini_batches: int = Field(1, ge=1, description="Optimiser steps in each pass.")
    enable_router_replay: bool | None = Field(
        None,
        description="Routing replay: each token takes the experts that the server chose. Unset: wherever possible.",
    )
    full_vocab_tokens: int = Field(
        128, ge=0, description="With replay: tokens a step that take the dense head, for metrics."
    )
    env_vars: EnvVars = Field({}, description="Environment variables for the trainer alone.")
    keep_batches: int = Field(100, ge=1, description="Trained batches to keep in `rollouts/`.")
    batches_from: Path | None = Field(None, description="For the `trainer` command: a run folder to take batches from.")

    @model_validator(mode="after")
    def _routes_are_replayed_eagerly(self) -> Self:
        if self.model.compile and self.enable_router_replay:
            raise ValueError("model.compile can't be used with enable_router_replay, which steps into each router")
        return self
