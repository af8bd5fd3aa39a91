"""Settings of the loss."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, model_validator

from prime_rl.configs.algorithm import NEEDS_MASKS, KLTerm, Support, default_support
from prime_rl.configs.base import Choice, OpenTable
from prime_rl.configs.loss_inputs import LOSS_INPUTS, Axis, Given, LossInput, Model

if TYPE_CHECKING:
    Need = str
else:
    Need = Literal[tuple(name for name, declared in LOSS_INPUTS.items() if declared.given is Given.ON_REQUEST)]

# The kept-mass term as it is by default, for which docs/results.md has the evidence, and beside a given coefficient.
KEPT_MASS_RECIPE = {"kept_mass_coef": 50.0, "kept_mass_power": 16.0, "kept_mass_per_id": True}
PLAIN_KEPT_MASS = {"kept_mass_coef": 0.0, "kept_mass_power": 0.0, "kept_mass_per_id": False}


class LossConfig(Choice):
    """The policy loss."""

    KEYS = {
        "ipo": {"max_prob_gap": 0.3, "max_ratio": 8.0, "adv_tau": 1.0, "kl_tau": 0.0},
        "reinforce": {},
        "ppo": {"ratio_low": 0.8, "ratio_high": 1.2},
        "cispo": {"ratio_low": 0.0, "ratio_high": 5.0},
        "icepop": {"ratio_low": 0.2, "ratio_high": 5.0},
        "gspo": {"ratio_low": 0.97, "ratio_high": 1.03, "count_single_ids": True},
        "custom": {"import_path": ..., "kwargs": {}, "keep_all_groups": False, "needs": None},
    }

    SYNONYMS = {"eps": "max_prob_gap", "ipo_threshold": "max_prob_gap", "max_importance_ratio": "max_ratio"}

    type: Literal["ipo", "reinforce", "ppo", "cispo", "icepop", "gspo", "custom"] = Field(
        "ipo", description="The formula."
    )
    max_prob_gap: float | None = Field(
        None, gt=0, le=1, description="`ipo` (0.3): drop tokens whose two probabilities differ by more. Also `eps`."
    )
    max_ratio: float | None = Field(
        None, gt=1, description="`ipo` (8): cap on a token's importance weight. Also `max_importance_ratio`."
    )
    adv_tau: float | None = Field(None, ge=0, description="`ipo` (1): scales the advantage.")
    kl_tau: float | None = Field(None, ge=0, description="`ipo` (0): weight of the squared log-ratio, a KL penalty.")
    ratio_low: float | None = Field(
        None, ge=0, le=1, description="`ppo` (0.8), `cispo` (0), `icepop` (0.2), `gspo` (0.97): the lowest ratio."
    )
    ratio_high: float | None = Field(
        None, ge=1, description="`ppo` (1.2), `cispo` (5), `icepop` (5), `gspo` (1.03): the highest ratio."
    )
    count_single_ids: bool | None = Field(
        None, description="`gspo` (true): the mean log-ratio counts tokens whose mask is a single id."
    )
    import_path: str | None = Field(None, description="`custom`: `file.py:function`, or `module.function`.")
    kwargs: OpenTable | None = Field(None, description="`custom`: its keyword arguments.")
    keep_all_groups: bool | None = Field(None, description="`custom` (false): also train on groups with no signal.")
    needs: list[Need] | None = Field(None, description="`custom`: further fields of `LossInputs` to fill in.")
    average: Literal["token", "sequence"] | None = Field(
        None, description="Whether each `token` or each `sequence` weighs the same. Unset: `token`, except for `gspo`."
    )
    kept_mass_coef: float | None = Field(
        None, ge=0, description="Weight of the kept-mass term. Unset: 50 for a built-in loss with replay, or else 0."
    )
    kept_mass_power: float | None = Field(
        None,
        ge=0,
        description="Weight that term by the kept mass to this power. Unset: 16, or 0 if `kept_mass_coef` is set.",
    )
    kept_mass_per_id: bool | None = Field(
        None, description="Divide that term by the mask's size. Unset: on, unless `kept_mass_coef` is set."
    )
    entropy_coef: float = Field(0.0, description="Weight of the entropy bonus. Below 0 it is a penalty.")
    sequence_ratio_low: float | None = Field(
        None, gt=0, le=1, description="Drop a rollout if the product of its ratios is lower."
    )
    sequence_ratio_high: float | None = Field(None, ge=1, description="Drop a rollout if that product is higher.")
    score_centering: bool = Field(
        False, description="Subtract each token's expected policy gradient under the sampler. It needs masks."
    )
    reference_kl: float = Field(0.0, ge=0, description="Weight of the reverse KL to the starting model.")
    reference_kl_over: Support | None = Field(
        None, description="Sum it over the `mask`, `token` or `vocabulary`. Unset: `mask` with replay, or else `token`."
    )
    reference_top_k: int = Field(
        0, ge=0, description="Add this many of that model's likeliest ids to each mask, for the KL alone."
    )

    @property
    def arguments(self) -> dict[str, Any]:
        """The keys that belong to the type and are set, with their values."""
        return {key: value for key in self.KEYS[self.type] if (value := getattr(self, key)) is not None}

    @property
    def averages_sequences(self) -> bool:
        return self.average == "sequence" if self.average else self.type == "gspo"

    @property
    def drops_sequences(self) -> bool:
        return self.sequence_ratio_low is not None or self.sequence_ratio_high is not None

    @property
    def needs_whole_sequences(self) -> bool:
        """Whether a token's loss can depend on the other tokens of its episode."""
        return self.type in ("gspo", "custom") or self.drops_sequences

    @property
    def needs_entropy_gradient(self) -> bool:
        return self.type == "custom" or self.entropy_coef != 0

    @property
    def learns_without_signal(self) -> bool:
        """Whether groups whose advantages are all zero have a gradient, and so must stay in the batch."""
        return bool(self.entropy_coef or self.kl_tau or self.keep_all_groups or self.reference_kl)

    @property
    def inputs(self) -> dict[str, LossInput]:
        """The fields of `LossInputs` that are filled in for this loss."""
        names, given = set(self.needs or ()), {Given.ALWAYS}
        if any(LOSS_INPUTS[name].axis is Axis.MASK_ID for name in names):
            given.add(Given.WITH_MASK_IDS)
        if self.kept_mass_coef:
            names.add("log_kept_mass")
        if self.score_centering:
            names |= {"trainer_mask_logprobs", "inference_mask_logprobs"}
        if self.reference_kl and self.type == "custom":
            names |= {"ref_logprobs", "ref_mask_logprobs"} if self.score_centering else {"ref_logprobs"}
        return {name: declared for name, declared in LOSS_INPUTS.items() if name in names or declared.given in given}

    @property
    def needs_sampler_probabilities(self) -> bool:
        """Whether the batch must have the field `mask_logprobs`."""
        return "inference_mask_logprobs" in self.inputs

    @property
    def needs_reference(self) -> bool:
        """Whether the trainer holds a frozen copy of the starting model."""
        return self.reference_kl > 0 or any(declared.model is Model.REFERENCE for declared in self.inputs.values())

    def resolved(self, replay: bool) -> Self:
        """The same, with the kept-mass term's keys as they apply to rollouts with or without masks."""
        has_default = self.kept_mass_coef is None and replay and self.type != "custom"
        defaults = KEPT_MASS_RECIPE if has_default else PLAIN_KEPT_MASS
        return self.model_copy(update={key: value for key, value in defaults.items() if getattr(self, key) is None})

    def reference_term(self, replay: bool) -> KLTerm | None:
        over = self.reference_kl_over or default_support(replay)
        return KLTerm(self.reference_kl, over, self.reference_top_k) if self.reference_kl else None

    def contradictions(self, replay: bool, teacher: bool) -> dict[str, object]:
        """Each way in which it can clash with the rest of a run, and whether it does. `teacher`: any source has one."""
        needs = {f"`{name}` in trainer.loss.needs": LOSS_INPUTS[name] for name in self.needs or ()}
        return {
            f"trainer.loss.score_centering {NEEDS_MASKS}": self.score_centering and not replay,
            **{f"trainer.loss.{key} {NEEDS_MASKS}": getattr(self, key) and not replay for key in KEPT_MASS_RECIPE},
            f'trainer.loss.reference_kl_over = "mask" {NEEDS_MASKS}': self.reference_kl_over == "mask" and not replay,
            f"trainer.loss.reference_top_k {NEEDS_MASKS}": self.reference_top_k and not replay,
            **{f"{need} {NEEDS_MASKS}": declared.needs_masks and not replay for need, declared in needs.items()},
            **{
                f'{need} has no teacher; set orchestrator.algo.type = "opd"': not teacher
                for need, declared in needs.items()
                if declared.model is Model.TEACHER
            },
        }

    @model_validator(mode="after")
    def _terms_combine(self) -> Self:
        if not self.reference_kl and (self.reference_top_k or self.reference_kl_over):
            raise ValueError("reference_top_k and reference_kl_over do nothing unless reference_kl is above 0")
        for key in KEPT_MASS_RECIPE:
            if getattr(self, key) and not self.resolved(replay=True).kept_mass_coef:
                raise ValueError(f"{key} does nothing unless kept_mass_coef is above 0")
        if self.reference_top_k and self.reference_kl_over not in (None, "mask"):
            over = self.reference_kl_over
            raise ValueError(f'reference_top_k widens the mask, so it has no use with reference_kl_over = "{over}"')
        if self.score_centering and (self.type == "gspo" or self.drops_sequences):
            rule = "gspo" if self.type == "gspo" else "a bound on the sequence's ratio"
            raise ValueError(f"score_centering needs a token-level loss, and {rule} ties the tokens of an episode")
        if self.score_centering and self.needs:
            raise ValueError("score_centering can't be added to a loss that sets `needs`; centre it in the function")
        return self

    @model_validator(mode="before")
    @classmethod
    def _synonyms(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        given: dict[str, str] = {}
        for name in (name for name, value in table.items() if value is not None or name not in cls.model_fields):
            if (other := given.setdefault(cls.SYNONYMS.get(name, name), name)) != name:
                raise ValueError(f"`{other}` and `{name}` are two names for one key; use only `{other}`")
        return {key: table[name] for key, name in given.items()}


class CrossEntropyConfig(LossConfig):
    """The loss of `sft`. It ignores rewards, so `rl` does not offer it."""

    KEYS = LossConfig.KEYS | {"cross_entropy": {}}

    type: Literal["cross_entropy"] = "cross_entropy"  # type: ignore[assignment]
