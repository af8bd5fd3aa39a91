"""Settings of supervised fine-tuning."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from prime_rl.configs.base import Section
from prime_rl.configs.data import ReverseTextDemonstrationsConfig, RowsConfig, TableConfig
from prime_rl.configs.orchestrator import ClientConfig, ConcurrencyConfig, EvalConfig
from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.shared import ModelConfig, Seed
from prime_rl.configs.trainer import Compile, LoRAConfig, OptimizationConfig

BATCH_SIZE = 32
# The keys of `[data]` by what they need. Those that are in none of these need a `path` or a `dataset`.
FOR_ANY_DATA = {"type", "seed", "seq_len", "batch_size", "micro_batch_size"}
FOR_CONVERSATIONS = {"shuffle", "loss_mask"}
FOR_FAKE_DATA = {"length", "input_ids"}
FOR_A_DATASET = {"dataset_subset", "dataset_split", "subsets", "splits", "probabilities", "stopping_strategy"}


class LossMaskConfig(Section):
    """Whose messages the model learns to write.

    Of any but the assistant's, it learns the text without the markers.
    """

    system: bool = Field(False, description="System and developer messages.")
    user: bool = Field(False, description="The user's messages.")
    assistant: bool = Field(True, description="The answers.")
    tool: bool = Field(False, description="What tools return.")

    def learns(self, role: str) -> bool:
        return getattr(self, "system" if role == "developer" else role)

    @model_validator(mode="after")
    def _learns_something(self) -> Self:
        if not any(self.model_dump().values()):
            raise ValueError("every role is off, so there is nothing to learn")
        return self


class DemonstrationsConfig(ReverseTextDemonstrationsConfig, RowsConfig):
    """Demonstrations from a `path` or a `dataset`, or else the built-in task's answers to `prompts`.

    Each row has `messages`, or a prompt and its completion. A prompt that a table in `held_out_by` keeps for evals is
    left out, and a run adds its own tables there.
    """

    ORIGINS: ClassVar[tuple[str, ...]] = (*RowsConfig.ORIGINS, "conversations", "name")

    type: Literal["sft", "fake"] = Field("sft", description="`sft`, or `fake` for made-up tokens.")
    conversations: Path | None = Field(None, description="Another name for `path`.")
    name: str | None = Field(None, min_length=1, description="Another name for `dataset`.")
    completion_column: str = Field("completion", min_length=1, description="The column that holds the answer.")
    subsets: list[str] | None = Field(None, min_length=1, description="Several of the dataset's subsets, to mix.")
    splits: list[str] | None = Field(
        None, min_length=1, description="Several of its splits. With `subsets`, the split of each."
    )
    probabilities: list[Annotated[float, Field(gt=0)]] | None = Field(
        None, description="The weight of each subset or split in the mix. Unset: they take turns."
    )
    stopping_strategy: Literal["all_exhausted", "first_exhausted"] = Field(
        "all_exhausted",
        description="An epoch ends when every part of the mix has run out (`all_exhausted`), or one has "
        "(`first_exhausted`).",
    )
    shuffle: bool = Field(True, description="Shuffle for each epoch.")
    seed: Seed | None = Field(None, description="Seeds their order. Unset: the run's seed.")
    seq_len: int | None = Field(None, ge=2, description="Unset: the run's `seq_len`.")
    batch_size: int | None = Field(
        None,
        ge=1,
        description="Pack conversations into this many rows of `seq_len` tokens a step. Longer ones are then cut, not "
        "left out.",
    )
    micro_batch_size: int = Field(1, ge=1, description="With `batch_size`: rows that are filled as one.")
    length: Literal["fixed", "variable"] = Field(
        "fixed", description="`fake`: `fixed` at `seq_len` tokens, or `variable` up to that."
    )
    input_ids: Literal["increasing", "random"] = Field(
        "increasing", description="`fake`: `random`, or `increasing`, where sequence N repeats the id N."
    )
    loss_mask: LossMaskConfig = LossMaskConfig()
    held_out_by: list[TableConfig] = []

    @property
    def rows(self) -> RowsConfig | None:
        """The user's own, if there are any."""
        rows = self.model_copy(update={"path": self.path or self.conversations, "dataset": self.dataset or self.name})
        return rows if rows.origin else None

    @property
    def parts(self) -> list[RowsConfig]:
        """`rows`, for each subset or split of the mix."""
        if (rows := self.rows) is None:
            return []
        count = len(self.subsets or self.splits or [rows])
        subsets: Sequence[str | None] = self.subsets or [self.dataset_subset] * count
        pairs = zip(subsets, self.splits or [self.dataset_split] * count, strict=True)
        return [rows.model_copy(update={"dataset_subset": subset, "dataset_split": split}) for subset, split in pairs]

    def seed_or(self, run_seed: int) -> int:
        return run_seed if self.seed is None else self.seed

    def holding_out(self, tables: Sequence[TableConfig | None]) -> Self:
        held_out_by = [*self.held_out_by, *filter(None, tables)]
        return self.model_copy(update={"held_out_by": held_out_by}) if self.rows else self

    def shows_eval_prompts_of(self, taskset: Mapping[str, Any]) -> bool:
        return self.type == "sft" and self.rows is None and super().shows_eval_prompts_of(taskset)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        given = self.model_dump(exclude_defaults=True).keys() - FOR_ANY_DATA
        built_in = ReverseTextDemonstrationsConfig.model_fields.keys()
        if self.type == "fake":
            if idle := given - FOR_FAKE_DATA:
                raise ValueError(f'type = "fake" does not use {min(idle)}')
        elif idle := given & FOR_FAKE_DATA:
            raise ValueError(f'{min(idle)} needs type = "fake"')
        elif self.rows and given & built_in:
            origin = next(key for key in self.ORIGINS if key in given)
            raise ValueError(f"{origin} can't be combined with prompts, instruction or flaws")
        elif not (self.dataset or self.name) and (idle := given & FOR_A_DATASET):
            raise ValueError(f"{min(idle)} needs a `dataset`")
        elif not self.rows and (idle := given - built_in - FOR_CONVERSATIONS):
            raise ValueError(f"{min(idle)} needs a `path` or a `dataset`")
        return self

    @model_validator(mode="after")
    def _one_mix(self) -> Self:
        if self.subsets and self.dataset_subset:
            raise ValueError("set only one of subsets and dataset_subset")
        if self.splits and self.dataset_split != "train":
            raise ValueError("set only one of splits and dataset_split")
        if self.subsets and self.splits and len(self.subsets) != len(self.splits):
            raise ValueError(f"splits needs an entry for each of the {len(self.subsets)} subsets")
        if self.probabilities is not None and len(self.probabilities) != len(self.parts):
            raise ValueError(f"probabilities needs an entry for each of the {len(self.parts)} subsets or splits")
        return self

    @model_validator(mode="after")
    def _whole_rows(self) -> Self:
        if (self.batch_size or 1) % self.micro_batch_size:
            raise ValueError(f"batch_size must be set to a multiple of micro_batch_size ({self.micro_batch_size})")
        return self


class ValConfig(Section):
    """The loss over all of `val.data`, every `interval` steps and after the last.

    Unless it has its own, `val.data` has the `seq_len` of `data`. If either has a `batch_size`, long ones are cut.
    """

    interval: int = Field(50, ge=1, description="Steps between validations.")
    eval_on_start: bool = Field(False, description="Also validate the starting weights.")
    data: DemonstrationsConfig

    def due(self, step: int, max_steps: int) -> bool:
        return self.eval_on_start if step == 0 else step == max_steps or step % self.interval == 0

    @model_validator(mode="after")
    def _real_data(self) -> Self:
        if self.data.type == "fake":
            raise ValueError('data.type = "fake" has no end, so it can\'t be validated on')
        return self


class SFTEvalConfig(EvalConfig):
    """Score held-out tasks on a server before the first step, after the last, and every `interval` steps."""

    client: ClientConfig = ClientConfig()
    concurrency: ConcurrencyConfig = ConcurrencyConfig()


class SFTModelConfig(ModelConfig):
    """The model to fine-tune."""

    compile: Compile = False
    lora: LoRAConfig | None = None


class FineTuneConfig(OptimizationConfig):
    """Supervised fine-tuning."""

    max_steps: int = Field(100, ge=1, description="Optimiser steps.")
    batch_size: int | None = Field(
        None, ge=1, description=f"Conversations a step. Unset: {BATCH_SIZE}, unless `data.batch_size` packs them."
    )
    data: DemonstrationsConfig = DemonstrationsConfig()
    renderer: RendererConfig = RendererConfig()

    @model_validator(mode="after")
    def _one_batch_size(self) -> Self:
        if self.batch_size and self.data.batch_size:
            raise ValueError(
                "batch_size counts conversations and data.batch_size counts packed rows; set one of them to None"
            )
        if not self.data.batch_size:
            self.batch_size = self.batch_size or BATCH_SIZE
        return self
