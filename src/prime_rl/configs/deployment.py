"""Where the processes run."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from prime_rl.configs.base import Section

# No space, quote or line end, so that a value can only ever be the value of its #SBATCH option.
SlurmWord = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.,:=@%+&|/\[\]-]*$")]


class DeploymentConfig(Section):
    """How a machine's GPUs or cores are split. With `[slurm]`, GPU counts are per node."""

    num_train_gpus: int | None = Field(None, ge=0, description="Unset: 1 if there is a GPU. 0: the CPU.")
    num_infer_gpus: int | None = Field(None, ge=0, description="Unset: 1 if there is a GPU. 0: the CPU.")
    share_gpus: bool | None = Field(
        None, description="Server and trainer use the same GPUs. Unset: on if there is one GPU and no count is set."
    )
    tensor_parallel: int = Field(
        1, ge=1, description="GPUs for each copy of the served model; the rest is data parallel."
    )
    num_servers: int | None = Field(
        None, ge=0, description="Servers to start. Unset: 1, or 0 if `orchestrator.client.base_url` is set."
    )
    max_server_restarts: int = Field(3, ge=0, description="Times that servers may die and be restarted in one run.")
    num_cpu_ranks: int = Field(1, ge=1, description="Trainer processes on a CPU, to try sharding without GPUs.")
    cpu_threads: int | None = Field(
        None,
        ge=1,
        description="Threads for each process. Unset: all cores, or half each if a CPU serves and trains at once.",
    )
    remote: list[Literal["trainer", "orchestrator"]] = Field(
        [], description="Processes that you start yourself on another host, as in `trainer --join RUN_FOLDER`."
    )

    @model_validator(mode="after")
    def _gpus_divide(self) -> Self:
        unit = self.tensor_parallel * (self.num_servers or 1)
        if (self.num_infer_gpus and self.num_infer_gpus % unit) or (
            self.tensor_parallel > 1 and not self.num_infer_gpus
        ):
            raise ValueError(f"num_infer_gpus must be a multiple of tensor_parallel x num_servers ({unit})")
        return self


class SlurmConfig(Section):
    """Submit the run as a SLURM job. The nodes must share the file system."""

    num_train_nodes: int = Field(1, ge=1, description="Nodes for the trainer. The first also runs the orchestrator.")
    num_infer_nodes: int = Field(0, ge=0, description="Nodes for the servers. 0: they share the one trainer node.")
    job_name: SlurmWord = Field("prime-rl", description="The job's name.")
    partition: SlurmWord | None = Field(None, description="The partition.")
    account: SlurmWord | None = Field(None, description="The account.")
    time: SlurmWord | None = Field(None, description="The time limit, such as `1-12:00:00`.")
    pre_run_command: str | None = Field(
        None, description="Shell code that the job runs first, on its first node. If it fails, so does the job."
    )
    options: dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")], SlurmWord | int] = Field(
        {}, description='Further `sbatch` options, such as `{ qos = "high" }`.'
    )
