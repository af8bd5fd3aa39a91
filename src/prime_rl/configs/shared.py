"""Tables that more than one process reads."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from prime_rl.configs.base import Section

FolderName = Annotated[str, Field(pattern=r"^[^./\\\x00-\x1f][^/\\\x00-\x1f]*$", max_length=128)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
ACTIONS = {"dry_run", "clean", "resume", "defaults"}  # what to do this time, as opposed to settings of the run
RESERVED_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "the launcher gives each process its GPUs; set it where you run the command",
    "PRIME_RL_TOKEN": "configs are saved and logged; set it where you run the command",
}


def _settable(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} can't be an environment variable, or its value has a NUL")
        if reason := RESERVED_VARIABLES.get(name):
            raise ValueError(f"{name} can't be set here: {reason}")
    return variables


EnvVars = Annotated[dict[str, str], AfterValidator(_settable)]


class LogConfig(Section):
    """The files in the run's `logs/`."""

    level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="The least level that the trainer and the orchestrator log."
    )


class RandomModelConfig(Section):
    """Make a Qwen3-architecture model with random weights and character tokens, in place of a download."""

    num_layers: int = Field(3, ge=1, description="Decoder layers.")
    hidden_size: int = Field(128, ge=64, multiple_of=64, description="Width of the model.")
    head_dim: Literal[32, 64, 128] = Field(32, description="Width of an attention head.")
    vocab_size: int = Field(128, ge=128, description="Rows of the output head. Ids past the characters are unused.")
    num_experts: int | None = Field(
        None, ge=2, description="Make it a Qwen3-MoE with this many experts a layer. A token takes two, or one of two."
    )

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.hidden_size % (2 * self.head_dim):
            raise ValueError("hidden_size must be a multiple of twice head_dim")
        return self


class ModelConfig(Section):
    """The model to train."""

    name: str = Field("Qwen/Qwen3-0.6B", min_length=1, description="A hub id or a local folder.")
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        "auto",
        description="Precision of serving and of the trainer's arithmetic; master weights are always float32. "
        "`auto` is bfloat16, except on a CPU with no instructions for it.",
    )
    trust_remote_code: bool = Field(False, description="Let the model's repository run its own Python code.")
    random: RandomModelConfig | None = Field(None, description="If set, `name` is only a label.")


class CheckpointConfig(Section):
    """Checkpoints come by time, by steps, at the last step and on Ctrl-C or SIGTERM. `ckpt = false` turns them off."""

    interval: int | None = Field(None, ge=1, description="Steps between checkpoints.")
    interval_s: float = Field(600, gt=0, description="A step that ends this long after the last checkpoint is saved.")
    keep_last: int | None = Field(
        None,
        ge=1,
        description="Keep this many of the newest, dropping timed ones first. "
        "Unset: keep all but the timed ones that two newer checkpoints have followed.",
    )
    keep_interval: int | None = Field(None, ge=1, description="Never prune steps that are a multiple of this.")
    skip_optimizer: bool = Field(
        False, description="A resume starts the optimiser afresh, and may change its type. A requeue by SLURM does not."
    )
    skip_scheduler: bool = Field(
        False, description="A resume starts the learning rate's schedule afresh, over the steps that are left."
    )
    skip_dataloader: bool = Field(False, description="Only in `sft`: a resume reads the data from its start.")


class WeightBroadcastConfig(Section):
    """How new weights reach the servers."""

    type: Literal["filesystem", "nccl"] = Field(
        "filesystem", description="`nccl` needs GPUs of their own for each side."
    )
    host: str | None = Field(
        None, description="With `nccl`: the trainer's address. Unset: loopback, or its host name if it runs elsewhere."
    )
    port: int = Field(29501, ge=1, le=65535, description="With `nccl`: the trainer's port.")
    timeout: float | None = Field(
        None, gt=0, description="Seconds that a server may take over one weight update. Unset: fits the model's size."
    )
