"""Settings of supervised fine-tuning."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from prime_rl.configs.data import RowsConfig, TableConfig
from prime_rl.configs.lora import LoRAConfig
from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.reverse_text import ReverseTextDemonstrationsConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.trainer import Compile, OptimizationConfig


class DemonstrationsConfig(ReverseTextDemonstrationsConfig, RowsConfig):
    """What to fine-tune on: a `path` or a `dataset` whose rows each have `messages`, or a prompt and its completion.

    With neither, the built-in task's answers to `prompts`. A prompt that a table in `held_out_by` keeps for evals is
    left out, and a warm start adds the run's own tables there.
    """

    ORIGINS: ClassVar[tuple[str, ...]] = (*RowsConfig.ORIGINS, "conversations")

    conversations: Path | None = Field(None, description="Another name for `path`.")
    completion_column: str = Field("completion", min_length=1, description="The column that holds the answer.")
    held_out_by: list[TableConfig] = []

    @property
    def rows(self) -> RowsConfig | None:
        """The user's own, if there are any."""
        rows = self.model_copy(update={"path": self.path or self.conversations})
        return rows if rows.origin else None

    def shows_eval_prompts_of(self, taskset: Mapping[str, Any]) -> bool:
        return self.rows is None and super().shows_eval_prompts_of(taskset)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        given, built_in = self.model_dump(exclude_defaults=True).keys(), ReverseTextDemonstrationsConfig.model_fields
        if self.rows and given & built_in.keys():
            origin = next(key for key in self.ORIGINS if key in given)
            raise ValueError(f"{origin} can't be combined with prompts, instruction or flaws")
        if not self.rows and (idle := given - built_in.keys()):
            raise ValueError(f"{min(idle)} needs a `path` or a `dataset`")
        return self


class SFTModelConfig(ModelConfig):
    """The model to fine-tune."""

    compile: Compile = False
    lora: LoRAConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_any_model(cls, given: Any) -> Any:
        return {name: getattr(given, name) for name in given.model_fields_set} if type(given) is ModelConfig else given


class FineTuneConfig(OptimizationConfig):
    """Supervised fine-tuning."""

    max_steps: int = Field(100, ge=1, description="Optimiser steps.")
    batch_size: int = Field(32, ge=1, description="Conversations a step.")
    data: DemonstrationsConfig = DemonstrationsConfig()
    renderer: RendererConfig = RendererConfig()
