"""Settings of the KL terms: towards a teacher, and towards the starting model."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import Field, model_validator

from prime_rl.configs.base import Section

NEEDS_MASKS = "needs masks; truncate the sampling with top_p, top_k or min_p, and leave replay on"

Direction = Literal["reverse", "forward"]
Support = Literal["mask", "token", "vocabulary"]


class TeacherConfig(Section):
    """With `type = "opd"`: the model to distil from. It needs the student's tokenizer."""

    name: str = Field(min_length=1, description="A hub id or a local folder.")
    base_url: str | None = Field(
        None, pattern=r"^https?://", description="A server that holds it. Unset: the trainer holds a frozen copy."
    )
    api_key_var: str | None = Field(None, description="With `base_url`: the environment variable that has its API key.")
    top_k: int = Field(0, ge=0, description="Add this many of its likeliest ids to each mask, for the KL alone.")

    @property
    def served(self) -> bool:
        return self.base_url is not None

    @model_validator(mode="after")
    def _key_has_a_server(self) -> Self:
        if self.api_key_var and not self.served:
            raise ValueError("api_key_var is for a teacher on a server; set base_url too")
        return self


@dataclass(frozen=True)
class KLTerm:
    """A KL divergence between the policy and another model, as one term of each token's loss."""

    weight: float
    over: Support
    top_k: int = 0
    direction: Direction = "reverse"


def default_support(replay: bool) -> Support:
    return "mask" if replay else "token"
