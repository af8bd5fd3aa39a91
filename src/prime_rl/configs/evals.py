"""Settings of evals."""

from typing import Annotated, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from prime_rl.configs.base import OpenTable, Section
from prime_rl.configs.sampling import SamplingConfig
from prime_rl.configs.sources import Sources

ALL = -1
SamplingName = Annotated[str, Field(pattern=r"^[\w.-]+$")]


class EvalConfig(Section):
    """Score held-out prompts before the first step, after the last, and every `interval` steps.

    In a run that trains on a table, an unset `sampling.max_completion_tokens` is the largest of training.
    """

    interval: int | None = Field(None, ge=1, description="Steps between evals.")
    skip_first_step: bool = Field(False, description="Don't score the starting weights.")
    num_examples: int = Field(128, description="Prompts from each source. -1: all.")
    group_size: int = Field(1, ge=1, description="Rollouts of each prompt: the k of avg@k, and the largest of pass@k.")
    pass_threshold: float = Field(1.0, description="For pass@k, a rollout passes if its reward is at least this.")
    sampling: SamplingConfig = SamplingConfig()
    samplings: dict[SamplingName, OpenTable] = Field(
        {},
        description="Further samplings by name, each with the keys in which it differs from `sampling`: "
        "`samplings.greedy.temperature = 0`.",
    )
    source: Sources = Field([], description="Unset: the held-out part of each training source.")

    @property
    def max_examples(self) -> int | None:
        return None if self.num_examples == ALL else self.num_examples

    def due(self, step: int, max_steps: int) -> bool:
        if step == 0:
            return not self.skip_first_step
        return step == max_steps or (self.interval is not None and step % self.interval == 0)

    def further_sampling(self, name: str, base: SamplingConfig) -> SamplingConfig:
        """`base` is `sampling`, or a source's own."""
        try:
            return SamplingConfig.model_validate(base.model_dump() | self.samplings[name])
        except ValidationError as error:
            first = error.errors()[0]
            unknown = f"unknown key; the keys are {', '.join(SamplingConfig.model_fields)}"
            problem = unknown if first["type"] == "extra_forbidden" else first["msg"]
            raise ValueError(f"samplings.{name}.{first['loc'][0]}: {problem}") from None

    @field_validator("num_examples")
    @classmethod
    def _some_or_all(cls, count: int) -> int:
        if count < 1 and count != ALL:
            raise ValueError(f"must be at least 1, or {ALL} for all")
        return count

    @model_validator(mode="after")
    def _sources_only_evaluate(self) -> Self:
        for source in self.source:
            source.own_sampling(self.sampling)
            if source.algo or source.curriculum:
                raise ValueError(f"the source {source.name!r} is never trained on, so it takes no algo or curriculum")
        return self

    @model_validator(mode="after")
    def _samplings_are_valid(self) -> Self:
        for name in self.samplings:
            self.further_sampling(name, self.sampling)
        return self
