"""What the launcher worked out for its processes, beyond the config."""

from pathlib import Path
from typing import Any, Literal

from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.commands import RLConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.files.records import Record
from prime_rl.launcher.machine import fastest_cpu_dtype
from prime_rl.run.folder import RunFolder


class Launch(Record, frozen=True, kw_only=True):
    model_dir: str
    dtype: Literal["bfloat16", "float32"]
    servers: list[str] = []
    vllm: dict[str, Any] = {}
    start_step: int = 0
    data_position: dict[str, int] = {}
    solo: bool = False
    teachers: dict[str, str] = {}  # the folder of each that the trainer holds, by its name in the config
    replays_routes: bool = False
    eval_steps: list[int] = []  # for `evals` and `sft`: the steps to score
    from_run: str | None = None  # for `evals`: the run that has them

    def model(self, config: ModelConfig) -> ModelConfig:
        return ModelConfig(name=self.model_dir, dtype=self.dtype, trust_remote_code=config.trust_remote_code)

    def settle(self, config: RLConfig) -> RLConfig:
        """The config, with routing replay on if the launcher has chosen it."""
        if not self.replays_routes:
            return config
        model = config.trainer.model.model_copy(update={"compile": False})  # replay steps into each router
        trainer = config.trainer.model_copy(update={"enable_router_replay": True, "model": model})
        return config.model_copy(update={"trainer": trainer})

    def algo(self, config: AlgoConfig) -> AlgoConfig:
        if config.teacher is None or config.teacher.served:
            return config
        teacher = config.teacher.model_copy(update={"name": self.teachers[config.teacher.name]})
        return config.model_copy(update={"teacher": teacher})


def launch_path(folder: RunFolder) -> Path:
    return folder.config.with_name("launch.json")


def resolve_dtype(config: ModelConfig, *, on_cpu: bool) -> Literal["bfloat16", "float32"]:
    if config.dtype != "auto":
        return config.dtype
    return fastest_cpu_dtype() if on_cpu else "bfloat16"
