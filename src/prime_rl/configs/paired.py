"""Settings of a paired run."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from prime_rl.configs.base import Section
from prime_rl.configs.shared import ACTIONS, FolderName, Seed

WARM_UP = "warm-up"


class PairedConfig(Section):
    """Run several arms one after the other, then compare them."""

    arms: dict[FolderName, dict[str, Any]] = Field(
        min_length=2,
        description="A table for each arm, with the keys in which it differs. These win over flags. "
        "`false` in place of the table drops the arm.",
    )
    seeds: list[Seed] = Field([], description="Run each arm with each. Unset: the run's seed.")
    warm_up: bool = Field(True, description="First run one step that is not kept, so that no arm meets cold caches.")

    @field_validator("arms", mode="before")
    @classmethod
    def _without_dropped_arms(cls, arms: Any) -> Any:
        if not isinstance(arms, dict):
            return arms
        return {name: table for name, table in arms.items() if table is not None and table is not False}

    @model_validator(mode="after")
    def _arms_are_comparable(self) -> Self:
        if WARM_UP in self.arms:
            raise ValueError(f"{WARM_UP!r} is taken; give that arm another name")
        for arm, overrides in self.arms.items():
            if shared := overrides.keys() & {*ACTIONS, "paired", "slurm", "run", "output_dir", "seed"}:
                raise ValueError(f"arm {arm!r} sets {min(shared)}, which all arms share")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds has a repeat")
        return self
