"""Settings of the trainer."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from prime_rl.configs.base import Section
from prime_rl.configs.lora import LoRAConfig
from prime_rl.configs.loss import LossConfig
from prime_rl.configs.shared import EnvVars

Compile = Annotated[
    bool,
    BeforeValidator(lambda value: True if value == {} else value),  # prime-rl's configs have an empty table
    Field(
        description="Pass the decoder layers through `torch.compile`. It needs a C++ compiler and a slow first step."
    ),
]


class OptimConfig(Section):
    """AdamW."""

    lr: float = Field(1e-6, gt=0, description="Peak learning rate.")
    weight_decay: float = Field(0.01, ge=0, description="Decoupled weight decay.")
    betas1: float = Field(0.9, ge=0, lt=1, description="Decay of the first moment.")
    betas2: float = Field(0.999, ge=0, lt=1, description="Decay of the second moment.")
    max_norm: float = Field(1.0, gt=0, description="The gradient's norm is clipped to this.")
    max_skipped_steps: int = Field(
        3, ge=0, description="A step whose loss or gradient is not finite is skipped. More in a row stop the run."
    )


class SchedulerConfig(Section):
    """The learning rate over time."""

    type: Literal["constant", "linear", "cosine"] = Field("constant", description="Shape after the warm-up.")
    warmup_steps: int = Field(0, ge=0, description="Steps of linear warm-up.")


class OptimizationConfig(Section):
    """What the RL and SFT loops share."""

    optim: OptimConfig = OptimConfig()
    scheduler: SchedulerConfig = SchedulerConfig()
    micro_batch_tokens: int = Field(2048, ge=1, description="Tokens in one forward pass. A shared prefix counts once.")
    micro_batch_stretch: float = Field(
        2.5,
        ge=1,
        le=1e6,
        description="To compute a long shared prefix once, a pass may exceed `micro_batch_tokens`, up to this many "
        "times its longest sequence. 1 saves memory, and computes such a prefix again for each answer.",
    )
    activation_checkpointing: bool = Field(False, description="Recompute each layer's activations to save memory.")


class TrainerModelConfig(Section):
    """How the trainer holds the model that `[model]` names."""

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
    enable_router_replay: bool = Field(
        False,
        description="Routing replay: in a mixture of experts, each token takes the experts that the server chose.",
    )
    full_vocab_tokens: int = Field(
        128, ge=0, description="With replay: tokens a step on which to measure kept mass and full-vocabulary entropy."
    )
    env_vars: EnvVars = Field({}, description="Environment variables for the trainer alone.")
    keep_batches: int = Field(100, ge=1, description="Trained batches to keep in `rollouts/`.")
    batches_from: Path | None = Field(None, description="For the `trainer` command: a run folder to take batches from.")

    @model_validator(mode="after")
    def _routes_are_replayed_eagerly(self) -> Self:
        if self.model.compile and self.enable_router_replay:
            raise ValueError("model.compile can't be used with enable_router_replay, which steps into each router")
        return self
