"""Settings of the orchestrator, with its evals and transcripts."""

from collections.abc import Container
from itertools import product
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.base import OpenTable, Section
from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.sampling import DEFAULT_TAIL_SAMPLES, SamplingConfig, TrainSamplingConfig
from prime_rl.configs.shared import EnvVars
from prime_rl.configs.sources import ALL, SomeOrAll, SourceConfig, Sources, with_table_defaults

SamplingName = Annotated[str, Field(pattern=r"^[\w.-]+$")]


class EvalConfig(Section):
    """Score held-out prompts before the first step and after the last."""

    interval: int | None = Field(None, ge=1, description="Steps between further evals.")
    skip_first_step: bool = Field(False, description="Don't score the starting weights.")
    num_examples: Annotated[int, SomeOrAll] = Field(128, description="Prompts from each source. -1: all.")
    group_size: int = Field(1, ge=1, description="Rollouts of each prompt: the k of avg@k and pass@k.")
    pass_threshold: float = Field(1.0, description="The least reward that passes, for pass@k.")
    include_trained: bool = Field(False, description="Also score prompts that the model was trained on.")
    sampling: SamplingConfig = SamplingConfig()
    samplings: dict[SamplingName, OpenTable] = Field(
        {}, description="Further samplings by name, with the keys that differ: `samplings.greedy.temperature = 0`."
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


class TranscriptsConfig(Section):
    """Every rollout as text, in `transcripts/`."""

    max_bytes: int = Field(
        2**30, ge=0, description="Past this size, the oldest transcripts are deleted, evals last. 0 writes none."
    )


EVAL_METRIC_FOLDERS = ("initial", "reward", "rewards", "dropped")


class TrainConfig(Section):
    """Training rollouts."""

    sampling: TrainSamplingConfig = TrainSamplingConfig()
    source: Sources = Field([], description="One table for each environment.")

    @property
    def replays(self) -> bool:
        return self.source[0].own_sampling(self.sampling).replays if self.source else self.sampling.replays

    @model_validator(mode="after")
    def _sources_fit_one_batch(self) -> Self:
        for source in self.source:
            if source.num_examples or source.interval:
                raise ValueError(
                    f"the source {source.name!r} is not an eval's, so it takes no num_examples or interval"
                )
            if source.own_sampling(self.sampling).replays != self.replays:
                raise ValueError(
                    f"only one of the sources {self.source[0].name!r} and {source.name!r} has replay, and a batch has "
                    "masks for all its rollouts or for none; let both truncate, or set sampling.replay = false"
                )
        return self


class ClientConfig(Section):
    """How the servers are reached."""

    base_url: list[str] = Field([], description="Servers started elsewhere, such as `http://10.0.0.2:8000`.")
    stream: bool = Field(False, description="Take rollouts from the token stream.")
    timeout_s: float = Field(300, gt=0, description="How long a server may make no progress.")
    stall_timeout_s: float = Field(60, gt=0, description="With `stream`: resend a request that pauses this long.")

    @field_validator("base_url", mode="before")
    @classmethod
    def _http_urls(cls, value: Any) -> Any:
        urls = [value] if isinstance(value, str) else value
        for url in urls if isinstance(urls, list) else ():
            if not str(url).startswith(("http://", "https://")):
                raise ValueError("each address must begin with http:// or https://")
        return urls


class ConcurrencyConfig(Section):
    """Load on the servers and the environments."""

    mode: Literal["repeatable", "continuous"] = Field(
        "repeatable",
        description="A `repeatable` step waits for its own groups, and a `continuous` one takes those that have "
        "finished.",
    )
    keep_kv_cache: bool = Field(
        True, description="In the continuous mode, requests in flight keep their KV cache across a weight update."
    )
    max_inflight: int = Field(256, ge=1, description="Most rollouts under way at once.")
    spare_groups: int = Field(
        0, ge=0, description="Extra groups to keep under way, so that a step needn't wait for its slowest."
    )
    env_workers: int = Field(1, ge=1, description="Processes that run environments and rewards.")

    @property
    def is_continuous(self) -> bool:
        return self.mode == "continuous"

    @property
    def keeps_kv_cache(self) -> bool:
        return self.is_continuous and self.keep_kv_cache


class OrchestratorConfig(Section):
    """Rollouts, advantages and batches."""

    batch_size: int = Field(128, ge=2, description="Rollouts a step.")
    group_size: int = Field(8, ge=1, description="Rollouts of one prompt.")
    async_level: int = Field(1, ge=0, description="Steps that rollouts may run ahead of training.")
    max_off_policy_steps: int = Field(8, ge=0, description="Rollouts older than this many steps are dropped.")
    refill: bool = Field(False, description="Sample until `batch_size` rollouts have signal, as DAPO does.")
    max_top_ups: int = Field(9, ge=0, description="Further batches that a step may sample for want of signal.")
    env_timeout_s: float = Field(
        600, gt=0, description="How long an environment may take before or after a model call."
    )
    max_failed_fraction: float = Field(
        0.5,
        ge=0,
        le=1,
        description="The largest share of a step's rollouts that may fail, and of a source's prompts that may be too "
        "long.",
    )
    env_vars: EnvVars = Field(
        {},
        description="Environment variables for the orchestrator, and for tools and harnesses, which don't get the "
        "shell's.",
    )
    algo: AlgoConfig = AlgoConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig | None = None
    client: ClientConfig = ClientConfig()
    concurrency: ConcurrencyConfig = ConcurrencyConfig()
    renderer: RendererConfig = RendererConfig()
    transcripts: TranscriptsConfig = TranscriptsConfig()

    @property
    def lag(self) -> int:
        """Steps by which rollouts do run ahead of training."""
        return min(self.async_level, self.max_off_policy_steps)

    @property
    def overlaps_training(self) -> bool:
        return self.lag > 0 or self.concurrency.is_continuous

    @property
    def algos(self) -> dict[str, AlgoConfig]:
        """By the name of each training source."""
        return {source.name: source.algo or self.algo for source in self.train.source} or {"": self.algo}

    def sources(self) -> tuple[list[SourceConfig], list[SourceConfig]]:
        """Those to train on and those that `eval` names, with the defaults of their tables."""
        return with_table_defaults(self.train.source, self.eval.source if self.eval else [], self.algo)

    def with_eval_limit(self) -> Self:
        """Give evals that have no `max_completion_tokens` the largest of training, so that they cut off no more."""
        limits = [source.own_sampling(self.train.sampling).max_completion_tokens for source in self.train.source]
        if self.eval is None or self.eval.sampling.max_completion_tokens or not limits or None in limits:
            return self
        sampling = self.eval.sampling.model_copy(update={"max_completion_tokens": max(filter(None, limits))})
        return self.model_copy(update={"eval": self.eval.model_copy(update={"sampling": sampling})})

    def with_mask_logprobs(self) -> Self:
        return self._asking_for("mask_logprobs")

    def with_tail_draws(self, names: Container[str]) -> Self:
        """Have those of these sources that leave `tail_samples` unset ask for the usual number."""
        unset = [each for each in self.train.source if each.own_sampling(self.train.sampling).tail_samples is None]
        return self._asking_for(
            "tail_samples", DEFAULT_TAIL_SAMPLES, {each.name for each in unset if each.name in names}
        )

    def with_routes(self) -> Self:
        return self._asking_for("routed_experts")

    def _asking_for(self, key: str, value: object = True, names: Container[str] | None = None) -> Self:
        """Each source, or each that is named, asks for itself, since the shared sampling alone may have no masks."""
        sources = [
            each.model_copy(update={"sampling": each.sampling | {key: value}})
            if names is None or each.name in names
            else each
            for each in self.train.source
        ]
        return self.model_copy(update={"train": self.train.model_copy(update={"source": sources})})

    def samplings(self) -> dict[str, SamplingConfig]:
        """Each way in which the run samples, by the key of its table."""
        found: dict[str, SamplingConfig] = {}
        for name, section in (("train", self.train), ("eval", self.eval)):
            if section is None:
                continue
            if not section.source or not all(source.sampling for source in section.source):
                found[f"orchestrator.{name}.sampling"] = section.sampling
            for index, source in enumerate(section.source):
                if source.sampling:
                    found[f"orchestrator.{name}.source.{index}.sampling"] = source.own_sampling(section.sampling)
        if self.eval:
            bases = [source.own_sampling(self.eval.sampling) for source in self.eval.source] or [self.eval.sampling]
            for name, (index, base) in product(self.eval.samplings, enumerate(bases)):
                key = f"orchestrator.eval.samplings.{name}" + (f" (with source {index})" if index else "")
                found[key] = self.eval.further_sampling(name, base)
        return found

    @model_validator(mode="after")
    def _eval_metrics_are_distinct(self) -> Self:
        if self.eval:
            taken = {*(source.name for source in self.eval.source or self.train.source), *EVAL_METRIC_FOLDERS}
            if clashes := taken & self.eval.samplings.keys():
                raise ValueError(f"eval/{min(clashes)}/ already holds other metrics; give that sampling another name")
        return self

    @model_validator(mode="after")
    def _sources_suit_their_algos(self) -> Self:
        if self.group_size == 1 and self.algo.uses_rewards and not self.train.source:
            raise ValueError("group_size must be at least 2, to compare rewards")
        for source in self.train.source:
            its, curriculum = f"the source {source.name!r}", source.curriculum
            if self.algos[source.name].demo_from == "group" and not source.is_scored:
                raise ValueError(f'{its} has no rewards, and demo_from = "group" finds a success by them')
            if self.algos[source.name].uses_rewards or self.algos[source.name].demo_from == "group":
                if (source.group_size or self.group_size) == 1:
                    raise ValueError(f"{its} needs a group_size of at least 2, to compare rewards")
            elif curriculum and curriculum.gates:
                raise ValueError(f"{its} has no advantages for curriculum.gates to judge; set algo.reward_weight")
            elif curriculum and curriculum.sampler.pools and not source.is_scored:
                raise ValueError(f"{its} has no rewards, and difficulty pools sort tasks by them")
        return self

    @model_validator(mode="after")
    def _continuous_can_run_ahead(self) -> Self:
        if self.concurrency.is_continuous:
            if self.concurrency.spare_groups:
                raise ValueError("the continuous mode starts groups ahead by itself, so unset concurrency.spare_groups")
            if self.max_off_policy_steps <= self.async_level:
                raise ValueError(
                    f"the continuous mode starts rollouts for later steps, so max_off_policy_steps "
                    f"({self.max_off_policy_steps}) must be above async_level ({self.async_level})"
                )
        return self

    @model_validator(mode="after")
    def _whole_groups(self) -> Self:
        if self.batch_size % self.group_size:
            raise ValueError(f"batch_size ({self.batch_size}) must be a multiple of group_size ({self.group_size})")
        return self
