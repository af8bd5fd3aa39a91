"""Settings of evals."""

from typing import Annotated, Self

from pydantic import Field, ValidationError, model_validator

from prime_rl.configs.base import OpenTable, Section
from prime_rl.configs.sampling import SamplingConfig
from prime_rl.configs.sources import ALL, SomeOrAll, Sources

SamplingName = Annotated[str, Field(pattern=r"^[\w.-]+$")]


class EvalConfig(Section):
    """Score held-out prompts before the first step, after the last, and every `interval` steps."""

    interval: int | None = Field(None, ge=1, description="Steps between evals.")
    skip_first_step: bool = Field(False, description="Don't score the starting weights.")
    num_examples: Annotated[int, SomeOrAll] = Field(128, description="Prompts from each source. -1: all.")
    group_size: int = Field(1, ge=1, description="Rollouts of each prompt: the k of avg@k, and the largest of pass@k.")
    pass_threshold: float = Field(1.0, description="For pass@k, a rollout passes if its reward is at least this.")
    include_trained: bool = Field(False, description="Also score prompts that the model has been trained on.")
    sampling: SamplingConfig = SamplingConfig()
    samplings: dict[SamplingName, OpenTable] = Field(
        {},
        description="Further samplings by name, each with the keys in which it differs from `sampling`: "
        "`samplings.greedy.temperature = 0`.",
    )
    source: Sources = Field([], description="Unset: the held-out part of each training source.")

    def max_examples(self, source: str | None = None) -> int | None:
        """Of the source of that name. None is all."""
        count = next((each.num_examples for each in self.source if each.name == source), None) or self.num_examples
        return None if count == ALL else count

    def due(self, step: int, max_steps: int, source: str | None = None) -> bool:
        """For the source of that name, or else for any."""
        if step == 0:
            return not self.skip_first_step
        own = [each.interval or self.interval for each in self.source if source in (None, each.name)]
        return step == max_steps or any(interval and step % interval == 0 for interval in own or [self.interval])

    def further_sampling(self, name: str, base: SamplingConfig) -> SamplingConfig:
        """`base` is `sampling`, or a source's own."""
        try:
            return SamplingConfig.model_validate(base.model_dump() | self.samplings[name])
        except ValidationError as error:
            first = error.errors()[0]
            unknown = f"unknown key; the keys are {', '.join(SamplingConfig.model_fields)}"
            problem = unknown if first["type"] == "extra_forbidden" else first["msg"]
            raise ValueError(f"samplings.{name}.{first['loc'][0]}: {problem}") from None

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
