"""Settings of the algorithm: advantages, teachers and curricula."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from prime_rl.configs.base import Choice, OpenTable, Section

NEEDS_MASKS = "needs masks; truncate the sampling with top_p, top_k or min_p, and leave replay on"

HINT = "{demonstration}"
DEFAULT_TEMPLATE = f"Use this to answer what follows:\n{HINT}"
KL_KEYS = {"kl": "reverse", "kl_over": None, "kl_weight": 1.0, "reward_weight": 0.0}  # of both kinds of distillation

Direction = Literal["reverse", "forward"]
Support = Literal["mask", "token", "vocabulary"]


class TeacherConfig(Section):
    """The model that `opd` distils from. It needs the student's tokenizer."""

    name: str = Field(min_length=1, description="A hub id or a local folder.")
    base_url: str | None = Field(
        None, pattern=r"^https?://", description="A server that holds it. Unset: the trainer holds a frozen copy."
    )
    api_key_var: str | None = Field(None, description="The environment variable with that server's API key.")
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

    @property
    def uses_tail(self) -> bool:
        """Whether tail draws extend it. They follow the policy, so they would miss most of a forward KL."""
        return self.over == "mask" and self.direction == "reverse"


def default_support(replay: bool) -> Support:
    return "mask" if replay else "token"


class LengthPenaltyConfig(Section):
    """Lower the rewards of a group's longer rollouts.

    Each falls by weight x the group's mean reward x count / the group's largest count, for three counts.
    """

    type: Literal["linear"] = Field("linear", description="Only `linear`.")
    num_output_tokens_weight: float = Field(0.25, ge=0, description="For sampled tokens.")
    num_input_tokens_weight: float = Field(0.1, ge=0, description="For tokens of prompts and tool results.")
    num_turns_weight: float = Field(0.1, ge=0, description="For the model's turns.")


class AlgoConfig(Choice):
    """What a source learns from: its rewards or a teacher."""

    KEYS = {
        "grpo": {"scale_by_std": False},
        "max_rl": {},
        "opd": {"teacher": ..., **KL_KEYS},
        "opsd": {
            "demo_from": "task",
            "demo_reader": "policy",
            "demo_key": None,
            "demo_min_reward": None,
            "template": DEFAULT_TEMPLATE,
            **KL_KEYS,
        },
        "custom": {"import_path": ..., "kwargs": {}, "needs": None},
    }

    type: Literal["grpo", "max_rl", "opd", "opsd", "custom"] = Field(
        "grpo",
        description="`grpo`, `max_rl` or a `custom` advantage, or distillation from `teacher` (`opd`) or from the "
        "policy reading a hint (`opsd`).",
    )
    scale_by_std: bool | None = Field(None, description="`grpo`: divide by the group's standard deviation (false).")
    import_path: str | None = Field(None, description="`custom`: `file.py:function`, or `module.function`.")
    kwargs: OpenTable | None = Field(None, description="`custom`: its keyword arguments.")
    needs: list[Literal["mask_logprobs"]] | None = Field(
        None, description="`custom`: `mask_logprobs` gives it the sampler's logprobs over each mask."
    )
    demo_from: Literal["task", "group", "feedback"] | None = Field(
        None,
        description="`opsd` (task): the hint is a field of the `task`, a success in the `group`, or logged `feedback`.",
    )
    demo_key: str | None = Field(
        None, description="`opsd`: the name of that field (demonstration) or log entry (feedback)."
    )
    demo_min_reward: float | None = Field(None, description="`opsd` from the group (1): the least reward of a success.")
    demo_reader: Literal["policy", "reference"] | None = Field(
        None, description="`opsd` (policy): who reads the hint, the `policy` or the frozen `reference`."
    )
    template: str | None = Field(
        None, description="`opsd`: the teacher's leading system message, with `{demonstration}` for the hint."
    )
    kl: Direction | None = Field(None, description="`opd`, `opsd` (reverse): the `reverse` or the `forward` KL.")
    kl_over: Support | None = Field(
        None,
        description="`opd`, `opsd`: sum it over the `mask`, `token` or `vocabulary`. Unset: `mask` with replay, or "
        "else `token`.",
    )
    kl_weight: float | None = Field(None, ge=0, description="`opd`, `opsd` (1): the KL's weight.")
    reward_weight: float | None = Field(
        None, ge=0, description="`opd`, `opsd` (0): weight of `grpo`'s advantage beside it."
    )
    teacher: TeacherConfig | None = None
    length_penalty: LengthPenaltyConfig | None = None

    @property
    def uses_rewards(self) -> bool:
        """If not, the source needs no reward, and a group may be a single rollout."""
        return self.reward_weight != 0

    @property
    def distils(self) -> bool:
        return self.type in ("opd", "opsd")

    @property
    def hint_key(self) -> str:
        return self.demo_key or ("feedback" if self.demo_from == "feedback" else "demonstration")

    def teacher_term(self, replay: bool) -> KLTerm | None:
        if not self.distils:
            return None
        over, top_k = self.kl_over or default_support(replay), self.teacher.top_k if self.teacher else 0
        return KLTerm(self.kl_weight or 0.0, over, top_k, self.kl or "reverse")

    def teacher_fields(self, replay: bool, tail: bool = False) -> tuple[str, ...]:
        """The fields that the batch must have for the teacher: a served one's scores, or a hint."""
        if self.type == "opsd":
            return ("hint_ids",)
        if self.teacher is None or not self.teacher.served:
            return ()
        top = ("teacher_top_ids", "teacher_top_logprobs") if self.teacher.top_k else ()
        of_draws = ("teacher_token_logprobs", "teacher_tail_logprobs") if tail else ()
        return ("teacher_logprobs", *top, *of_draws) if replay else ("teacher_token_logprobs",)

    def contradictions(self, replay: bool, temperature: float) -> dict[str, object]:
        """Each way in which it can clash with its source's sampling, and whether it does."""
        if replay:
            return {}
        return {
            f"algo.needs {NEEDS_MASKS}": self.needs,
            f'algo.kl_over = "mask" {NEEDS_MASKS}': self.kl_over == "mask",
            f"algo.teacher.top_k {NEEDS_MASKS}": self.teacher and self.teacher.top_k,
            f'algo.kl = "forward" {NEEDS_MASKS}, or set kl_over = "vocabulary"': (
                self.kl == "forward" and self.kl_over != "vocabulary"
            ),
            "without masks, a served teacher's scores can't be given another temperature; "
            "set sampling.temperature = 1, or truncate the sampling": self.teacher
            and self.teacher.served
            and temperature != 1,
        }

    @model_validator(mode="after")
    def _penalty_leaves_a_mean(self) -> Self:
        weights = self.length_penalty.model_dump(exclude={"type"}).values() if self.length_penalty else ()
        if self.type == "max_rl" and sum(weights) >= 1:
            raise ValueError("`max_rl` divides by the mean reward, so the length penalty's weights must sum to under 1")
        return self

    @model_validator(mode="after")
    def _can_distil(self) -> Self:
        if not self.distils:
            return self
        if self.length_penalty and not self.uses_rewards:
            raise ValueError(
                "length_penalty lowers rewards, which distillation ignores unless reward_weight is above 0"
            )
        if self.teacher and self.teacher.top_k and self.kl_over not in (None, "mask"):
            raise ValueError(f'teacher.top_k widens the mask, so it has no use with kl_over = "{self.kl_over}"')
        if self.kl == "forward" and self.kl_over == "token":
            raise ValueError('the student\'s own tokens estimate only the reverse KL; sum kl = "forward" over the mask')
        if self.teacher and self.teacher.served and self.kl_over == "vocabulary":
            raise ValueError('kl_over = "vocabulary" needs the teacher in the trainer; unset teacher.base_url')
        if self.template is not None and HINT not in self.template:
            raise ValueError(f"the template needs {HINT}, which stands for the hint")
        if self.demo_from == "group" and self.demo_key:
            raise ValueError('demo_from = "group" takes the hint from a rollout, so it has no use for demo_key')
        if self.demo_from != "group" and self.demo_min_reward is not None:
            raise ValueError('demo_min_reward is for demo_from = "group"')
        return self


class PoolConfig(Section):
    """Tasks of about the same difficulty."""

    threshold: float = Field(description="The highest mean reward of a task in this pool.")
    weight: float = Field(ge=0, description="How often each of its tasks is drawn, against 1 for an unplayed task.")


class TaskSamplerConfig(Choice):
    """How a source's next task is chosen."""

    KEYS = {
        "standard": {},
        "custom": {"import_path": ..., "kwargs": {}},
        "difficulty_pool": {
            "pools": {
                "hard": {"threshold": 0.25, "weight": 0.2},
                "normal": {"threshold": 0.75, "weight": 1.0},
                "easy": {"threshold": 1.0, "weight": 0.2},
            }
        },
    }

    type: Literal["standard", "difficulty_pool", "custom"] = Field(
        "standard",
        description="`standard`, `custom`, or `difficulty_pool`, which weights each task by its last mean reward.",
    )
    import_path: str | None = Field(None, description="`custom`: `file.py:Class`, or `module.Class`.")
    kwargs: OpenTable | None = Field(None, description="`custom`: its keyword arguments.")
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
    """Which tasks are sampled, and which groups are trained on."""

    sampler: TaskSamplerConfig = TaskSamplerConfig()
    gates: dict[str, GateConfig] = Field(
        {},
        description='With `NAME.type = "advantage_range"`, leave out groups whose advantages all lie from '
        "`NAME.reject_min` to `NAME.reject_max` (both 0).",
    )
