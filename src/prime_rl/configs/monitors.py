"""Settings of the monitors."""

import os
from typing import Literal, Self

from pydantic import Field

from prime_rl.configs.base import Section

DEFAULT_PROJECT = "prime-rl"
VARIABLES = {"project": "WANDB_PROJECT", "name": "WANDB_NAME", "entity": "WANDB_ENTITY", "group": "WANDB_RUN_GROUP"}
MODES = {"online": "auto", "run": "auto", "shared": "auto", "": "auto", "disabled": "disabled"}  # others: offline


class WandbConfig(Section):
    """One W&B run for all processes. It gets prompts and replies only if the config has this table."""

    project: str | None = Field(None, description=f"Unset: `WANDB_PROJECT`, or else `{DEFAULT_PROJECT}`.")
    name: str | None = Field(None, description="Unset: `WANDB_NAME`, or else the run's name.")
    entity: str | None = Field(None, description="Unset: `WANDB_ENTITY`, or else your default entity.")
    group: str | None = Field(None, description="Unset: `WANDB_RUN_GROUP`, or else in a paired run one for its arms.")
    mode: Literal["auto", "offline", "disabled"] = Field(
        "auto", description="`auto` obeys `WANDB_MODE`, and else is online if you are logged in and W&B answers."
    )
    samples: int = Field(
        8, ge=0, description="Transcripts of a step or an eval that go to a table. 0, or no such table, sends no text."
    )
    sample_interval: int = Field(10, ge=1, description="Steps between such samples. Step 1 and each eval have one.")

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
