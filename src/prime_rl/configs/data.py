"""Settings of the data: files, datasets, the built-in task, and a table's rewards."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from prime_rl.configs.base import OpenTable, Section
from prime_rl.configs.tree import flatten

EVAL_FRACTION = 0.1


class OriginConfig(Section):
    """A file or a dataset."""

    ORIGINS: ClassVar[tuple[str, ...]] = ("path", "dataset")

    path: Path | None = Field(None, description="A text, JSON, CSV, TSV or parquet file.")
    dataset: str | None = Field(None, description="A hub dataset, or a folder that `datasets` can load.")
    dataset_split: str = Field("train", description="The dataset's split.")

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        given = [key for key in self.ORIGINS if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"set only one of {' and '.join(given)}")
        return self


class PromptSourceConfig(OriginConfig):
    """A file or a dataset of prompts."""

    column: str = Field("prompt", description="The column that holds the text.")
    eval_fraction: float = Field(0.05, ge=0, lt=1, description="Share of prompts held out from RL and SFT alike.")


class RowsConfig(OriginConfig):
    """A file or a dataset whose rows each have a prompt."""

    dataset_subset: str | None = Field(None, description="Its subset, such as `main`.")
    prompt_column: str = Field("prompt", min_length=1, description="The column with text or a list of messages.")
    system_prompt: str | None = Field(None, description="The system message of rows that have none.")
    ignore_columns: list[str] = Field(
        [], description="Columns to keep out of the prompt, such as `system`, `tools` or `input`."
    )

    @property
    def origin(self) -> str:
        """What to call it in a message. Empty if none is set."""
        return str(self.path or self.dataset or "")

    def has_rows_of(self, other: "RowsConfig") -> bool:
        if self.path and other.path:
            return self.path.expanduser().resolve() == other.path.expanduser().resolve()
        return all(getattr(self, key) == getattr(other, key) for key in ("dataset", "dataset_subset", "dataset_split"))


class TableConfig(RowsConfig):
    """A table with a task in each row. Its other columns go to the source's `rewards`."""

    json_columns: list[str] = Field([], description="Columns whose text is read as JSON.")
    conversational: bool = Field(
        False, description="Give the rewards a text prompt and its replies as lists of messages."
    )
    eval_fraction: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Share of the prompts held out for evals. Unset: 0.1, but if evals have their own table, all of "
        "that one and none of this.",
    )

    @model_validator(mode="after")
    def _has_an_origin(self) -> Self:
        if not self.origin:
            raise ValueError("set `path` to a file, or `dataset` to a hub id or a folder")
        if self.path and (idle := self.model_dump(include={"dataset_subset", "dataset_split"}, exclude_defaults=True)):
            raise ValueError(f"{min(idle)} needs a `dataset`")
        return self


REVERSE_TEXT_IDS = ("reverse-text", "prime_rl/reverse-text")
REVERSE_TEXT_DATASET = "PrimeIntellect/Reverse-Text-RL"
REVERSE_TEXT_INSTRUCTION = "Reverse the text character by character. Answer inside <reversed_text> tags."


class GeneratorConfig(Section):
    """Make prompts from common English words."""

    count: int = Field(20_000, ge=2, description="Prompts to draw. Repeats are removed.")
    min_words: int = Field(2, ge=1, description="Fewest words in a prompt.")
    max_words: int = Field(4, ge=1, description="Most words in a prompt.")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_words > self.max_words:
            raise ValueError("min_words is above max_words")
        return self


class PromptsConfig(PromptSourceConfig):
    """One of `generate`, `path` and `dataset`. With none, the hub dataset `PrimeIntellect/Reverse-Text-RL`."""

    ORIGINS: ClassVar[tuple[str, ...]] = ("generate", *PromptSourceConfig.ORIGINS)

    generate: GeneratorConfig | None = None


class FlawsConfig(Section):
    """Shares of demonstrations to spoil."""

    unreversed: float = Field(0.0, ge=0, le=1, description="The text is copied, not reversed.")
    cut_short: float = Field(0.0, ge=0, le=1, description="The answer stops early.")
    typos: float = Field(0.0, ge=0, le=1, description="Some letters are wrong.")

    @model_validator(mode="after")
    def _shares(self) -> Self:
        if self.unreversed + self.cut_short + self.typos > 1:
            raise ValueError("the shares add up to more than 1")
        return self


class ReverseTextDemonstrationsConfig(Section):
    """Answers that are made from the prompts."""

    prompts: PromptsConfig = PromptsConfig()
    instruction: str = Field(REVERSE_TEXT_INSTRUCTION, description="The system message. Empty: none.")
    flaws: FlawsConfig = FlawsConfig()

    def shows_eval_prompts_of(self, taskset: Mapping[str, Any]) -> bool:
        """Whether these demonstrations hold out fewer prompts than a source's `env.taskset` does."""
        held_out = flatten(taskset).get("prompts.eval_fraction", PromptsConfig().eval_fraction)
        is_ours = taskset.get("id") in REVERSE_TEXT_IDS and isinstance(held_out, int | float)
        return is_ours and held_out > self.prompts.eval_fraction


class RewardConfig(Section):
    """A reward function. A string in the list stands for its `function`."""

    function: str = Field(
        min_length=1, description="`file.py:name`, `module.name`, or a built-in reward such as `exact_match`."
    )
    weight: float = Field(1.0, description="Its weight in the sum. With 0 it is only logged.")
    name: str | None = Field(None, pattern=r"^[\w.-]+$", description="Its name in metrics. Unset: the function's.")
    kwargs: OpenTable = Field({}, description="Further keywords for the function.")

    @property
    def label(self) -> str:
        return self.name or re.split("[:.]", self.function)[-1]

    @model_validator(mode="before")
    @classmethod
    def _from_a_string(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value


def _can_be_summed(rewards: list[RewardConfig]) -> list[RewardConfig]:
    labels = [reward.label for reward in rewards]
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise ValueError(f"two rewards are named {repeated[0]!r}; give one a `name` of its own")
    if rewards and not any(reward.weight for reward in rewards):
        raise ValueError("every weight is 0, so there is no reward")
    return rewards


def _as_a_list(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


Rewards = Annotated[list[RewardConfig], BeforeValidator(_as_a_list), AfterValidator(_can_be_summed)]
