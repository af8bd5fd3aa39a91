"""Settings of the algorithm: the advantage, the choice of groups and tasks, and the loss."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from prime_rl.configs.base import OpenTable, Section
from prime_rl.configs.distillation import Direction, KLTerm, Support, TeacherConfig, default_support

# Algorithms that Prime Intellect's prime-rl has, and this project does not.
MISSING_ALGORITHMS = ("rae", "hierarchical_grpo", "echo", "opsd", "sft")
NEEDS_MASKS = "needs masks; truncate the sampling with top_p, top_k or min_p, and leave replay on"

# The fields of `LossInputs` that cost time or bytes, and so are filled in only for a loss that asks.
Need = Literal[
    "trainer_mask_logprobs",
    "inference_mask_logprobs",
    "teacher_logprobs",
    "teacher_mask_logprobs",
    "ref_logprobs",
    "ref_mask_logprobs",
]


class Choice(Section):
    """A table whose first key, `type`, decides which of the others apply, and their defaults."""

    model_config = ConfigDict(validate_default=True)

    # For each type, its keys and their defaults, with `...` for a required one. A key that none lists applies to all.
    KEYS: ClassVar[dict[str, dict[str, Any]]]
    SYNONYMS: ClassVar[dict[str, str]] = {}  # other names for its keys

    @field_validator("*", mode="before")
    @classmethod
    def _belongs_to_the_type(cls, value: Any, info: ValidationInfo) -> Any:
        kind, key = info.data.get("type"), info.field_name or ""
        owners = cls._owners(key)
        if kind is None or not owners:
            return value
        if value is not None and kind not in owners:
            raise ValueError(f'type = "{kind}" does not use this key, which is for {", ".join(owners)}')
        if value is None and (value := cls.KEYS[kind].get(key)) is ...:
            raise ValueError(f'type = "{kind}" needs this key')
        return value

    @classmethod
    def under(cls, table: Mapping[str, Any], overlay: Mapping[str, Any]) -> dict[str, Any]:
        """A layer that chooses another type leaves the old type's keys behind, and a key replaces its synonyms."""
        old = table.get("type", cls.model_fields["type"].default)
        gone = {cls.SYNONYMS.get(name, name) for name in overlay if name not in table}
        if overlay.get("type", old) != old and isinstance(old, str):
            gone |= cls.KEYS.get(old, {}).keys()
        return {name: value for name, value in table.items() if cls.SYNONYMS.get(name, name) not in gone}

    @classmethod
    def _owners(cls, key: str) -> list[str]:
        return [kind for kind, keys in cls.KEYS.items() if key in keys]


class LengthPenaltyConfig(Section):
    """Lower each reward by weight x the group's mean reward x count / the group's largest count, for three counts."""

    type: Literal["linear"] = Field("linear", description="Shape of the penalty.")
    num_output_tokens_weight: float = Field(0.25, ge=0, description="For the tokens that the model sampled.")
    num_input_tokens_weight: float = Field(0.1, ge=0, description="For the tokens of prompts and tool results.")
    num_turns_weight: float = Field(0.1, ge=0, description="For the model's turns.")


class AlgoConfig(Choice):
    """What a source learns from: its rewards, as advantages within each group, or a teacher."""

    KEYS = {
        "grpo": {"scale_by_std": False},
        "max_rl": {},
        "opd": {"teacher": ..., "kl": "reverse", "kl_over": None, "kl_weight": 1.0, "reward_weight": 0.0},
        "custom": {"import_path": ..., "kwargs": {}},
    }

    type: Literal["grpo", "max_rl", "opd", "custom"] = Field(
        "grpo",
        description="`grpo` is the reward less the group's mean, `max_rl` divides that by the mean, "
        "and `opd` is on-policy distillation from `teacher`.",
    )
    scale_by_std: bool | None = Field(None, description="`grpo`: divide by the group's standard deviation (false).")
    import_path: str | None = Field(None, description="`custom`: `file.py:function`, or `module.function`.")
    kwargs: OpenTable | None = Field(None, description="`custom`: keyword arguments for the function.")
    kl: Direction | None = Field(None, description="`opd` (reverse): the direction of the KL to the teacher.")
    kl_over: Support | None = Field(
        None, description="`opd`: what the KL is summed over. Unset: `mask` with replay, and otherwise `token`."
    )
    kl_weight: float | None = Field(None, ge=0, description="`opd` (1): weight of the KL to the teacher.")
    reward_weight: float | None = Field(None, ge=0, description="`opd` (0): weight of `grpo`'s advantage beside it.")
    teacher: TeacherConfig | None = None
    length_penalty: LengthPenaltyConfig | None = None

    @property
    def uses_rewards(self) -> bool:
        """If not, the source needs no reward, and a group may be a single rollout."""
        return self.reward_weight != 0

    @property
    def learns_without_signal(self) -> bool:
        """Whether its groups must stay in the batch even if their advantages are all zero."""
        return self.teacher is not None

    def teacher_term(self, replay: bool) -> KLTerm | None:
        if self.teacher is None:
            return None
        over = self.kl_over or default_support(replay)
        return KLTerm(self.kl_weight or 0.0, over, self.teacher.top_k, self.kl or "reverse")

    def teacher_fields(self, replay: bool) -> tuple[str, ...]:
        """The per-token fields that a served teacher must put in the batch."""
        if self.teacher is None or not self.teacher.served:
            return ()
        top = ("teacher_top_ids", "teacher_top_logprobs") if self.teacher.top_k else ()
        return ("teacher_logprobs", *top) if replay else ("teacher_token_logprobs",)

    def contradictions(self, replay: bool, temperature: float) -> dict[str, object]:
        """Each way in which it can clash with its source's sampling, and whether it does."""
        if self.teacher is None or replay:
            return {}
        return {
            f'algo.kl_over = "mask" {NEEDS_MASKS}': self.kl_over == "mask",
            f"algo.teacher.top_k {NEEDS_MASKS}": self.teacher.top_k,
            f'algo.kl = "forward" {NEEDS_MASKS}, or set kl_over = "vocabulary"': (
                self.kl == "forward" and self.kl_over != "vocabulary"
            ),
            "without masks, a served teacher's scores can't be given another temperature; "
            "set sampling.temperature = 1, or truncate the sampling": self.teacher.served and temperature != 1,
        }

    @field_validator("type", mode="before")
    @classmethod
    def _is_ours(cls, kind: Any) -> Any:
        if kind in MISSING_ALGORITHMS:
            raise ValueError(
                f"`{kind}` is an algorithm of prime-rl, which this project does not have. "
                f"Use one of {', '.join(cls.KEYS)}"
            )
        return kind

    @model_validator(mode="after")
    def _penalty_leaves_a_mean(self) -> Self:
        weights = self.length_penalty.model_dump(exclude={"type"}).values() if self.length_penalty else ()
        if self.type == "max_rl" and sum(weights) >= 1:
            raise ValueError("`max_rl` divides by the mean reward, so the length penalty's weights must sum to under 1")
        return self

    @model_validator(mode="after")
    def _can_distil(self) -> Self:
        if self.teacher is None:
            return self
        if self.length_penalty and not self.uses_rewards:
            raise ValueError("length_penalty lowers rewards, which `opd` ignores unless reward_weight is above 0")
        if self.teacher.top_k and self.kl_over not in (None, "mask"):
            raise ValueError(f'teacher.top_k widens the mask, so it has no use with kl_over = "{self.kl_over}"')
        if self.kl == "forward" and self.kl_over == "token":
            raise ValueError('the student\'s own tokens estimate only the reverse KL; sum kl = "forward" over the mask')
        if self.teacher.served and self.kl_over == "vocabulary":
            raise ValueError('kl_over = "vocabulary" needs the teacher in the trainer; unset teacher.base_url')
        return self


class PoolConfig(Section):
    """Tasks of about the same difficulty."""

    threshold: float = Field(description="The highest mean reward of a task in this pool.")
    weight: float = Field(ge=0, description="How often each of its tasks is drawn, against 1 for an unplayed task.")


class TaskSamplerConfig(Choice):
    """How a source's next task is chosen."""

    KEYS = {
        "standard": {},
        "difficulty_pool": {
            "pools": {
                "hard": {"threshold": 0.25, "weight": 0.2},
                "normal": {"threshold": 0.75, "weight": 1.0},
                "easy": {"threshold": 1.0, "weight": 0.2},
            }
        },
    }

    type: Literal["standard", "difficulty_pool"] = Field(
        "standard", description="`difficulty_pool` weights each task by the mean reward of its last group."
    )
    pools: dict[str, PoolConfig] | None = Field(
        None,
        min_length=1,
        description="`difficulty_pool`: `NAME.threshold` and `NAME.weight` for every pool. "
        "Unset: `hard` 0.25 and 0.2, `normal` 0.75 and 1, `easy` 1 and 0.2.",
    )

    @field_validator("pools")
    @classmethod
    def _usable(cls, pools: dict[str, PoolConfig] | None) -> dict[str, PoolConfig] | None:
        if pools and len({pool.threshold for pool in pools.values()}) < len(pools):
            raise ValueError("two pools have the same threshold")
        if pools and not any(pool.weight for pool in pools.values()):
            raise ValueError("at least one pool needs a weight above 0")
        return pools


class GateConfig(Section):
    """Leave out groups whose advantages all lie from `reject_min` to `reject_max`."""

    type: Literal["advantage_range"] = "advantage_range"
    reject_min: float = 0.0
    reject_max: float = 0.0

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.reject_min > self.reject_max:
            raise ValueError(f"reject_min ({self.reject_min}) is above reject_max ({self.reject_max})")
        return self


class CurriculumConfig(Section):
    """Which of a source's tasks are played, and which of its groups are trained on."""

    sampler: TaskSamplerConfig = TaskSamplerConfig()
    gates: dict[str, GateConfig] = Field(
        {},
        description='With `NAME.type = "advantage_range"`, leave out groups whose advantages all lie from '
        "`NAME.reject_min` to `NAME.reject_max` (both 0).",
    )


class LossConfig(Choice):
    """The policy loss. A key marked with types is an error with any other, and has its defaults in brackets."""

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
        "ipo", description="The formulas are in docs/algorithms.md."
    )
    max_prob_gap: float | None = Field(
        None, gt=0, le=1, description="`ipo` (0.3): drop tokens whose two probabilities differ by more. Also `eps`."
    )
    max_ratio: float | None = Field(
        None,
        gt=1,
        description="`ipo` (8): cap on the importance ratio that weights a token's gradient. "
        "Also `max_importance_ratio`.",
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
        None, description="`gspo` (true): the mean log-ratio also counts tokens whose mask is a single id."
    )
    import_path: str | None = Field(None, description="`custom`: `file.py:function`, or `module.function`.")
    kwargs: OpenTable | None = Field(None, description="`custom`: keyword arguments for the function.")
    keep_all_groups: bool | None = Field(
        None, description="`custom` (false): also train on groups whose advantages are all zero."
    )
    needs: list[Need] | None = Field(
        None, description="`custom`: further fields of `LossInputs` to fill in, such as `trainer_mask_logprobs`."
    )
    average: Literal["token", "sequence"] | None = Field(
        None, description="What weighs the same in the mean. Unset: `sequence` for `gspo`, and otherwise `token`."
    )
    entropy_coef: float = Field(0.0, ge=0, description="Weight of the entropy bonus.")
    sequence_ratio_low: float | None = Field(
        None, gt=0, le=1, description="Drop an episode if the product of its tokens' ratios is lower."
    )
    sequence_ratio_high: float | None = Field(
        None, ge=1, description="Drop an episode if the product of its tokens' ratios is higher."
    )
    score_centering: bool = Field(
        False, description="Subtract each token's expected policy gradient under the sampler. It needs masks."
    )
    reference_kl: float = Field(0.0, ge=0, description="Weight of the reverse KL to the starting model.")
    reference_kl_over: Support | None = Field(
        None, description="What that KL is summed over. Unset: `mask` with replay, and otherwise `token`."
    )
    reference_top_k: int = Field(
        0, ge=0, description="Add this many of the starting model's likeliest ids to each mask, for that KL alone."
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
        return self.type == "custom" or self.entropy_coef > 0

    @property
    def learns_without_signal(self) -> bool:
        """Whether groups whose advantages are all zero have a gradient, and so must stay in the batch."""
        return bool(self.entropy_coef or self.kl_tau or self.keep_all_groups or self.reference_kl)

    @property
    def inputs(self) -> frozenset[str]:
        """The optional fields of `LossInputs` that must be filled in."""
        names = set[str](self.needs or ())
        if self.score_centering:
            names |= {"trainer_mask_logprobs", "inference_mask_logprobs"}
        if self.reference_kl and self.type == "custom":
            names |= {"ref_logprobs", "ref_mask_logprobs"} if self.score_centering else {"ref_logprobs"}
        return frozenset(names)

    @property
    def needs_mask_ids(self) -> bool:
        return any("_mask_" in name for name in self.needs or ())

    @property
    def needs_sampler_probabilities(self) -> bool:
        """Whether the batch must have the field `mask_logprobs`."""
        return "inference_mask_logprobs" in self.inputs

    @property
    def needs_reference(self) -> bool:
        """Whether the trainer holds a frozen copy of the starting model."""
        return self.reference_kl > 0 or bool(self.inputs & {"ref_logprobs", "ref_mask_logprobs"})

    def reference_term(self, replay: bool) -> KLTerm | None:
        over = self.reference_kl_over or default_support(replay)
        return KLTerm(self.reference_kl, over, self.reference_top_k) if self.reference_kl else None

    def contradictions(self, replay: bool, teacher: bool) -> dict[str, object]:
        """Each way in which it can clash with the rest of a run, and whether it does. `teacher`: any source has one."""
        needs = self.needs or ()
        return {
            f"trainer.loss.score_centering {NEEDS_MASKS}": self.score_centering and not replay,
            f'trainer.loss.reference_kl_over = "mask" {NEEDS_MASKS}': self.reference_kl_over == "mask" and not replay,
            f"trainer.loss.reference_top_k {NEEDS_MASKS}": self.reference_top_k and not replay,
            **{f"`{name}` in trainer.loss.needs {NEEDS_MASKS}": "_mask_" in name and not replay for name in needs},
            **{
                f'`{name}` in trainer.loss.needs has no teacher; set orchestrator.algo.type = "opd"': not teacher
                for name in needs
                if name.startswith("teacher_")
            },
        }

    @model_validator(mode="after")
    def _terms_combine(self) -> Self:
        if not self.reference_kl and (self.reference_top_k or self.reference_kl_over):
            raise ValueError("reference_top_k and reference_kl_over do nothing unless reference_kl is above 0")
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
