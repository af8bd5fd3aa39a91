"""Settings of the monitors."""

from typing import Literal

from pydantic import Field

from prime_rl.configs.base import Section


class WandbConfig(Section):
    """One W&B run for all processes."""

    project: str = Field("prime-rl", description="The W&B project.")
    name: str | None = Field(None, description="Unset: the run's name.")
    entity: str | None = Field(None, description="Unset: your default entity.")
    group: str | None = Field(None, description="The W&B group. A paired run sets it.")
    mode: Literal["auto", "offline", "disabled"] = Field("auto", description="`auto` is online if you are logged in.")
    samples: int = Field(8, ge=0, description="Transcripts of a step or an eval that go to a table. 0 sends no text.")
    sample_interval: int = Field(10, ge=1, description="Steps between such samples. Step 1 and each eval have one.")


class MonitorsConfig(Section):
    """Where metrics go, besides the console and `metrics.jsonl`."""

    wandb: WandbConfig = WandbConfig()
