"""Where prompts and tables come from."""

from pathlib import Path
from typing import ClassVar, Self

from pydantic import Field, model_validator

from prime_rl.configs.base import Section

EVAL_FRACTION = 0.1


class OriginConfig(Section):
    """A file or a dataset."""

    ORIGINS: ClassVar[tuple[str, ...]] = ("path", "dataset")

    path: Path | None = Field(None, description="A file: text with a prompt a line, JSON, CSV, TSV or parquet.")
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
    eval_fraction: float = Field(
        0.05, ge=0, lt=1, description="Share of prompts held out, by a hash of their text, from RL and SFT alike."
    )


class RowsConfig(OriginConfig):
    """A file or a dataset whose rows each have a prompt."""

    dataset_subset: str | None = Field(None, description="For a dataset that has several, such as `main`.")
    prompt_column: str = Field("prompt", min_length=1, description="The column that holds text or a list of messages.")
    system_prompt: str | None = Field(None, description="The system message of each row that has none of its own.")
    ignore_columns: list[str] = Field(
        [],
        description="Columns to keep out of the prompt, such as a `system`, `tools` or `input` with another meaning.",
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
    """A table of tasks, one a row, in place of `env`. Its other columns go to the source's `rewards`."""

    json_columns: list[str] = Field(
        [], description="Columns whose text is read as JSON, for numbers and lists in a CSV. Other cells stay text."
    )
    conversational: bool = Field(
        False, description="Give the rewards a text prompt and its replies as lists of messages, as many expect."
    )
    eval_fraction: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Share of the prompts that evals use and training never sees, chosen by a hash of their text. "
        "Unset: 0.1, but where evals have a table of their own, all of that one and none of this.",
    )

    @model_validator(mode="after")
    def _has_an_origin(self) -> Self:
        if not self.origin:
            raise ValueError("set `path` to a file, or `dataset` to a hub id or a folder")
        if self.path and (idle := self.model_dump(include={"dataset_subset", "dataset_split"}, exclude_defaults=True)):
            raise ValueError(f"{min(idle)} needs a `dataset`")
        return self
