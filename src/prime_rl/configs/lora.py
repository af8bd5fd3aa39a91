"""Settings of LoRA."""

import re

from pydantic import Field, field_validator

from prime_rl.configs.base import Section


class LoRAConfig(Section):
    """Train a low-rank adapter on a frozen base, in place of all the weights."""

    rank: int = Field(16, ge=1, description="Rank of each layer's update.")
    alpha: float = Field(32.0, gt=0, description="The update is scaled by `alpha / rank`.")
    dropout: float = Field(0.0, ge=0, lt=1, description="Dropout on the adapter's input. Only `sft` takes it.")
    target_modules: list[str] | None = Field(
        None,
        min_length=1,
        description="The linear layers to adapt: names such as `q_proj` or `mlp`, or regular expressions. "
        "Unset: all in the decoder layers, but for routers and experts.",
    )
    modules_to_save: list[str] = Field([], description="It must stay empty: no module is trained whole.")

    @field_validator("target_modules")
    @classmethod
    def _patterns(cls, targets: list[str] | None) -> list[str] | None:
        for target in targets or ():
            if not target:
                raise ValueError("an empty name would match every layer")
            try:
                re.compile(target)
            except re.error as error:
                raise ValueError(f"{target!r} is neither a name nor a regular expression: {error}") from error
        return targets

    @field_validator("modules_to_save")
    @classmethod
    def _only_the_adapter(cls, modules: list[str]) -> list[str]:
        if modules:
            raise ValueError(
                f"{modules[0]} can't be trained whole beside an adapter, since vLLM would not load the result. "
                "Train without LoRA to change it"
            )
        return modules
