"""The reward functions of a table."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from prime_rl.configs.base import OpenTable, Section


class RewardConfig(Section):
    """A reward function. In the list `rewards`, a string stands for a table with only `function`."""

    function: str = Field(
        min_length=1,
        description="`file.py:name`, `module.name`, or built in: `exact_match`, `last_number`, `math_answer`, `regex`.",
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
