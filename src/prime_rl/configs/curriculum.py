"""Settings of the choice of tasks and groups."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from prime_rl.configs.base import Section
from prime_rl.configs.choice import Choice


class PoolConfig(Section):
    """Tasks of about the same difficulty."""

    threshold: float = Field(description="The highest mean reward of a task in this pool.")
    weight: float = Field(ge=0, description="How often each of its tasks is drawn, against 1 for an unplayed task.")


class TaskSamplerConfig(Choice):
    """How a source's next task is chosen."""

    KEYS = {
        "standard": {},
        "difficulty_pool": {
            "pools": {
                "hard": {"threshold": 0.25, "weight": 0.2},
                "normal": {"threshold": 0.75, "weight": 1.0},
                "easy": {"threshold": 1.0, "weight": 0.2},
            }
        },
    }

    type: Literal["standard", "difficulty_pool"] = Field(
        "standard", description="`difficulty_pool` weights each task by the mean reward of its last group."
    )
    pools: dict[str, PoolConfig] | None = Field(
        None,
        min_length=1,
        description="`difficulty_pool`: `NAME.threshold` and `NAME.weight` for every pool. "
        "Unset: `hard` 0.25 and 0.2, `normal` 0.75 and 1, `easy` 1 and 0.2.",
    )

    @field_validator("pools")
    @classmethod
    def _usable(cls, pools: dict[str, PoolConfig] | None) -> dict[str, PoolConfig] | None:
        if pools and len({pool.threshold for pool in pools.values()}) < len(pools):
            raise ValueError("two pools have the same threshold")
        if pools and not any(pool.weight for pool in pools.values()):
            raise ValueError("at least one pool needs a weight above 0")
        return pools


class GateConfig(Section):
    """Leave out groups whose advantages all lie from `reject_min` to `reject_max`."""

    type: Literal["advantage_range"] = "advantage_range"
    reject_min: float = 0.0
    reject_max: float = 0.0

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.reject_min > self.reject_max:
            raise ValueError(f"reject_min ({self.reject_min}) is above reject_max ({self.reject_max})")
        return self


class CurriculumConfig(Section):
    """Which of a source's tasks are sampled, and which of its groups are trained on."""

    sampler: TaskSamplerConfig = TaskSamplerConfig()
    gates: dict[str, GateConfig] = Field(
        {},
        description='With `NAME.type = "advantage_range"`, leave out groups whose advantages all lie from '
        "`NAME.reject_min` to `NAME.reject_max` (both 0).",
    )
