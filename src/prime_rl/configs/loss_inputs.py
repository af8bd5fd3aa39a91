"""The inputs of a loss, each declared once.

The trainer, the check of `trainer.loss.needs` and the trial of a custom loss all follow from these declarations. To add
an input, declare it here and give the model's head (`trainer/heads.py`) the attribute that it names.
"""

# ruff: noqa: RUF009  (`_declared` makes a field, and no shared default)
from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # every process reads the config, and most have no use for torch
    from torch import Tensor


class Axis(Enum):
    """What an input has a row for."""

    TOKEN = auto()
    MASK_ID = auto()


class Model(Enum):
    """Who scores the tokens. The sampler's values come with the batch, as do the advantages."""

    SAMPLER = auto()
    POLICY = auto()
    TEACHER = auto()
    REFERENCE = auto()


class Given(Enum):
    """When a loss gets an input. Those that cost time or bytes come only if `trainer.loss.needs` names them."""

    ALWAYS = auto()
    ON_REQUEST = auto()
    WITH_MASK_IDS = auto()  # beside any requested input that has a row for each mask id


@dataclass(frozen=True)
class LossInput:
    model: Model
    attribute: str  # of that model's head
    axis: Axis = Axis.TOKEN
    given: Given = Given.ALWAYS
    has_gradient: bool = False
    over_masks: bool = False  # it has a row for each token, and yet no meaning without masks

    @property
    def needs_masks(self) -> bool:
        return self.over_masks or self.axis is Axis.MASK_ID


def _declared(*declaration: Any, **options: Any) -> Any:
    return field(default=None, metadata={LossInput: LossInput(*declaration, **options)})


@dataclass(frozen=True, eq=False)
class DeclaredInputs:
    """The fields of `prime_rl.algorithm.LossInputs`. A teacher's are None for a source that has no teacher."""

    trainer_logprobs: Tensor = _declared(Model.POLICY, "logprobs", has_gradient=True)
    inference_logprobs: Tensor = _declared(Model.SAMPLER, "logprobs")
    ref_logprobs: Tensor | None = _declared(Model.REFERENCE, "logprobs", Axis.TOKEN, Given.ON_REQUEST)
    advantages: Tensor = _declared(Model.SAMPLER, "advantages")
    loss_mask: Tensor = _declared(Model.SAMPLER, "loss_mask")  # all true: prompt and tool tokens are left out
    entropy: Tensor | None = _declared(Model.POLICY, "entropy", has_gradient=True)  # over the mask, if there is one
    mask_sizes: Tensor | None = _declared(Model.SAMPLER, "mask_sizes")  # None when replay is off
    fields: Mapping[str, Tensor] = field(default_factory=dict)  # the rollouts' further per-token fields
    teacher_logprobs: Tensor | None = _declared(Model.TEACHER, "logprobs", Axis.TOKEN, Given.ON_REQUEST)
    trainer_mask_logprobs: Tensor | None = _declared(
        Model.POLICY, "mask_logprobs", Axis.MASK_ID, Given.ON_REQUEST, has_gradient=True
    )
    inference_mask_logprobs: Tensor | None = _declared(Model.SAMPLER, "mask_logprobs", Axis.MASK_ID, Given.ON_REQUEST)
    teacher_mask_logprobs: Tensor | None = _declared(Model.TEACHER, "mask_logprobs", Axis.MASK_ID, Given.ON_REQUEST)
    ref_mask_logprobs: Tensor | None = _declared(Model.REFERENCE, "mask_logprobs", Axis.MASK_ID, Given.ON_REQUEST)
    mask_ids: Tensor | None = _declared(Model.SAMPLER, "mask_ids", Axis.MASK_ID, Given.WITH_MASK_IDS)
    token_ids: Tensor | None = _declared(Model.SAMPLER, "ids", Axis.TOKEN, Given.WITH_MASK_IDS)
    log_kept_mass: Tensor | None = _declared(  # the log of the whole softmax's probability inside the mask
        Model.POLICY, "log_kept_mass", Axis.TOKEN, Given.ON_REQUEST, has_gradient=True, over_masks=True
    )


LOSS_INPUTS: dict[str, LossInput] = {
    each.name: each.metadata[LossInput] for each in fields(DeclaredInputs) if each.metadata
}
