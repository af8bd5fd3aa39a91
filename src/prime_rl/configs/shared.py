"""Tables that every command has: the model, checkpoints, where the processes run, and the monitors."""

import os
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
        "info", description="Of the trainer's and the orchestrator's logs."
    )


class RandomModelConfig(Section):
    """Make a Qwen3 with random weights and character tokens, in place of a download."""

    num_layers: int = Field(3, ge=1, description="Decoder layers.")
    hidden_size: int = Field(128, ge=64, multiple_of=64, description="Width of the model.")
    head_dim: Literal[32, 64, 128] = Field(32, description="Width of an attention head.")
    vocab_size: int = Field(128, ge=128, description="Rows of the LM head.")
    num_experts: int | None = Field(None, ge=2, description="Make it a Qwen3-MoE with this many experts a layer.")

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.hidden_size % (2 * self.head_dim):
            raise ValueError("hidden_size must be a multiple of twice head_dim")
        return self


class ModelConfig(Section):
    """The model to train."""

    name: str = Field("Qwen/Qwen3-0.6B", min_length=1, description="A hub id or a local folder.")
    revision: str | None = Field(
        None, description="A hub model's branch, tag or commit. Unset: the newest, or in a resume the run's own."
    )
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        "auto",
        description="Precision of the arithmetic: `float32`, `bfloat16`, or `auto` for bfloat16 unless the CPU lacks "
        "it. Master weights are always float32.",
    )
    trust_remote_code: bool = Field(False, description="Run the model repository's own code.")
    random: RandomModelConfig | None = Field(None, description="If set, `name` is only a label.")


class CheckpointConfig(Section):
    """Checkpoints, which are also saved at the last step and on Ctrl-C or SIGTERM."""

    interval: int | None = Field(None, ge=1, description="Steps between checkpoints.")
    interval_s: float = Field(600, gt=0, description="Seconds between timed checkpoints.")
    keep_last: int | None = Field(
        None,
        ge=1,
        description="How many to keep, dropping timed ones first. Unset: drop only timed ones that two newer "
        "checkpoints have followed.",
    )
    keep_interval: int | None = Field(None, ge=1, description="Never delete multiples of this step.")
    skip_optimizer: bool = Field(False, description="A resume starts the optimiser afresh, and may change its type.")
    skip_scheduler: bool = Field(
        False, description="A resume starts the schedule afresh, over the steps that are left."
    )
    skip_dataloader: bool = Field(False, description="Only in `sft`: a resume reads the data from its start.")


MAX_DELTA_SHARE = 0.04  # past it, whole weights are quicker even on a local disk


class WeightBroadcastConfig(Section):
    """How new weights reach the servers."""

    type: Literal["filesystem", "nccl"] = Field(
        "filesystem", description="`filesystem`, or `nccl`, which needs separate GPUs for each side."
    )
    max_delta_share: float = Field(
        MAX_DELTA_SHARE,
        ge=0,
        le=1,
        description="An update is a delta if at most this share of the values changed. 0: always whole weights.",
    )
    host: str | None = Field(
        None, description="With `nccl`: the trainer's address. Unset: loopback, or its host name if it runs elsewhere."
    )
    port: int = Field(29501, ge=1, le=65535, description="With `nccl`: the trainer's port.")
    timeout: float | None = Field(
        None, gt=0, description="Seconds allowed for a weight update. Unset: by the model's size."
    )


# No space, quote or line end, so that a value can only ever be the value of its #SBATCH option.
SlurmWord = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.,:=@%+&|/\[\]-]*$")]


class DeploymentConfig(Section):
    """How a machine's GPUs or cores are split. With `[slurm]`, GPU counts are per node."""

    num_train_gpus: int | None = Field(None, ge=0, description="Unset: 1 if there is a GPU. 0: the CPU.")
    num_infer_gpus: int | None = Field(None, ge=0, description="Unset: 1 if there is a GPU. 0: the CPU.")
    share_gpus: bool | None = Field(
        None, description="Server and trainer use the same GPUs. Unset: on if there is one GPU and no count is set."
    )
    take_turns: bool = Field(
        False, description="The servers sleep while the trainer works. It sets `async_level` to 0."
    )
    gpu_memory_gib: float | None = Field(
        None, gt=0, description="Plan for GPUs of this size. Unset: what they have free."
    )
    tensor_parallel: int = Field(1, ge=1, description="GPUs for each copy of the served model.")
    num_servers: int | None = Field(
        None, ge=0, description="Servers to start. Unset: 1, or 0 if `orchestrator.client.base_url` is set."
    )
    max_server_restarts: int = Field(3, ge=0, description="Restarts of dead servers in one run.")
    num_cpu_ranks: int = Field(1, ge=1, description="Trainer processes on a CPU, to try sharding.")
    cpu_threads: int | None = Field(
        None,
        ge=1,
        description="Threads for each process. Unset: all cores, or half each if a CPU serves and trains at once.",
    )
    remote: list[Literal["trainer", "orchestrator"]] = Field(
        [], description="Processes that you start elsewhere, as in `trainer --join RUN_FOLDER`."
    )

    @property
    def is_shared(self) -> bool | None:
        """None leaves it to the number of GPUs."""
        return (self.take_turns or None) if self.share_gpus is None else self.share_gpus

    @model_validator(mode="after")
    def _gpus_divide(self) -> Self:
        unit = self.tensor_parallel * (self.num_servers or 1)
        if (self.num_infer_gpus and self.num_infer_gpus % unit) or (
            self.tensor_parallel > 1 and not self.num_infer_gpus
        ):
            raise ValueError(f"num_infer_gpus must be a multiple of tensor_parallel x num_servers ({unit})")
        return self


class SlurmConfig(Section):
    """Submit the run as a SLURM job."""

    num_train_nodes: int = Field(1, ge=1, description="Nodes for the trainer. The first also runs the orchestrator.")
    num_infer_nodes: int = Field(0, ge=0, description="Nodes for the servers. 0: they share the one trainer node.")
    job_name: SlurmWord = Field("prime-rl", description="The job's name.")
    partition: SlurmWord | None = Field(None, description="The partition.")
    account: SlurmWord | None = Field(None, description="The account.")
    time: SlurmWord | None = Field(None, description="The time limit, such as `1-12:00:00`.")
    pre_run_command: str | None = Field(
        None, description="Shell code to run first, on the first node. If it fails, so does the job."
    )
    options: dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")], SlurmWord | int] = Field(
        {}, description='Further `sbatch` options, such as `{ qos = "high" }`.'
    )


DEFAULT_PROJECT = "prime-rl"
VARIABLES = {"project": "WANDB_PROJECT", "name": "WANDB_NAME", "entity": "WANDB_ENTITY", "group": "WANDB_RUN_GROUP"}
MODES = {"online": "auto", "run": "auto", "shared": "auto", "": "auto", "disabled": "disabled"}  # others: offline


class WandbConfig(Section):
    """Weights & Biases. It gets prompts and replies only if the config has this table."""

    project: str | None = Field(None, description=f"Unset: `WANDB_PROJECT`, or else `{DEFAULT_PROJECT}`.")
    name: str | None = Field(None, description="Unset: `WANDB_NAME`, or else the run's name.")
    entity: str | None = Field(None, description="Unset: `WANDB_ENTITY`, or else your default entity.")
    group: str | None = Field(None, description="Unset: `WANDB_RUN_GROUP`, or else one for a paired run.")
    mode: Literal["auto", "offline", "disabled"] = Field(
        "auto",
        description="`offline`, `disabled`, or `auto`, which obeys `WANDB_MODE` and else is online if you are logged "
        "in.",
    )
    samples: int = Field(8, ge=0, description="Transcripts to send from a step or an eval. 0 sends no text.")
    sample_interval: int = Field(10, ge=1, description="Steps between such samples.")

    def with_environment(self) -> Self:
        """The same settings, with W&B's own variables in place of those that are unset."""
        found = {key: getattr(self, key) or os.environ.get(variable) or None for key, variable in VARIABLES.items()}
        if self.mode == "auto":
            found["mode"] = MODES.get(os.environ.get("WANDB_MODE", "online"), "offline")
        return self.model_copy(update=found)


class MonitorsConfig(Section):
    """Where metrics go, besides the console and `metrics.jsonl`."""

    # A saved config always has the table, so the 0 is what records that the user's had none.
    wandb: WandbConfig = WandbConfig(samples=0)
