"""Where prompts and demonstrations come from."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from prime_rl.configs.base import Section

REVERSE_TEXT_DATASET = "PrimeIntellect/Reverse-Text-RL"
REVERSE_TEXT_INSTRUCTION = "Reverse the text character by character. Answer inside <reversed_text> tags."


class GeneratorConfig(Section):
    """Make prompts from a built-in list of common English words."""

    count: int = Field(20_000, ge=2, description="Prompts to draw. Repeats are removed.")
    min_words: int = Field(2, ge=1, description="Fewest words in a prompt.")
    max_words: int = Field(4, ge=1, description="Most words in a prompt.")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_words > self.max_words:
            raise ValueError("min_words is above max_words")
        return self


class PromptsConfig(Section):
    """One of `generate`, `path` and `dataset`. With none, the hub dataset `PrimeIntellect/Reverse-Text-RL`."""

    generate: GeneratorConfig | None = None
    path: Path | None = Field(None, description="A text file with a prompt a line, or a `.jsonl` file.")
    dataset: str | None = Field(None, description="A hub dataset, or a folder that `datasets` can load.")
    dataset_split: str = Field("train", description="The dataset's split.")
    column: str = Field("prompt", description="The field of a dataset or `.jsonl` file that holds the text.")
    eval_fraction: float = Field(
        0.05, ge=0, lt=1, description="Share of prompts held out, by a hash of their text, from RL and SFT alike."
    )

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        given = [key for key in ("generate", "path", "dataset") if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"set only one of {' and '.join(given)}")
        return self


class FlawsConfig(Section):
    """Shares of demonstrations to spoil, so that RL has something to put right."""

    unreversed: float = Field(0.0, ge=0, le=1, description="The text is copied, not reversed.")
    cut_short: float = Field(0.0, ge=0, le=1, description="The answer stops early.")
    typos: float = Field(0.0, ge=0, le=1, description="Some letters are wrong.")

    @model_validator(mode="after")
    def _shares(self) -> Self:
        if self.unreversed + self.cut_short + self.typos > 1:
            raise ValueError("the shares add up to more than 1")
        return self


class DemonstrationsConfig(Section):
    """What to fine-tune on: Reverse Text answers made from `prompts`, or your own `conversations`."""

    prompts: PromptsConfig = PromptsConfig()
    instruction: str = Field(REVERSE_TEXT_INSTRUCTION, description="The system message. Empty: none.")
    flaws: FlawsConfig = FlawsConfig()
    conversations: Path | None = Field(
        None, description="A `.jsonl` file whose lines each have `messages`, ending with the assistant's."
    )

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.conversations and self.model_dump(exclude_defaults=True).keys() - {"conversations"}:
            raise ValueError("conversations can't be combined with prompts, instruction or flaws")
        return self
