"""Settings of evals."""

from typing import Self

from pydantic import Field, model_validator

from prime_rl.configs.base import Section
from prime_rl.configs.sampling import SamplingConfig
from prime_rl.configs.sources import Sources


class EvalConfig(Section):
    """Score held-out prompts before the first step, after the last, and every `interval` steps."""

    interval: int | None = Field(None, ge=1, description="Steps between evals.")
    num_examples: int = Field(128, ge=1, description="Prompts from each source.")
    sampling: SamplingConfig = SamplingConfig()
    source: Sources = Field([], description="Unset: the held-out part of each training source.")

    def due(self, step: int, max_steps: int) -> bool:
        return step in (0, max_steps) or (self.interval is not None and step % self.interval == 0)

    @model_validator(mode="after")
    def _sources_only_evaluate(self) -> Self:
        for source in self.source:
            source.own_sampling(self.sampling)
            if source.algo or source.curriculum:
                raise ValueError(f"the source {source.name!r} is never trained on, so it takes no algo or curriculum")
        return self
