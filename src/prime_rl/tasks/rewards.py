"""Reward functions with TRL's signature, and their trial on made-up replies before any server starts."""

import asyncio
import copy
import inspect
import math
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Self

from prime_rl.configs.data import RewardConfig
from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.sources import SourceConfig
from prime_rl.errors import UserError
from prime_rl.files.rows import plain_name
from prime_rl.rewards import BUILT_IN, column_of
from prime_rl.rollouts.episodes import Drop, Episode
from prime_rl.tasks.functions import LoadedFunction
from prime_rl.tasks.messages import Message
from prime_rl.tasks.tables import Example, load_table

KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")

# The errors that fail a trial. Others may be down to the made-up reply, or to a judge that isn't up yet.
MISTAKES = (NameError, ImportError, KeyError, TypeError, AttributeError)
TRIAL_S = 10


@dataclass(frozen=True)
class Logged:
    """What the functions gave to `log_metric` and to `log_extra`."""

    metrics: dict[str, list[float]] = field(default_factory=dict)
    extra: dict[str, list[Any]] = field(default_factory=dict)  # a value for each reply


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' class of this name that has a meaning here."""

    global_step: int  # the policy version that wrote the completions
    max_steps: int


@dataclass(frozen=True)
class Replies:
    """What the model wrote for one row."""

    example: Example
    texts: list[str]
    token_ids: list[list[int]]
    state: TrainerState
    trajectories: list[list[Message]] = field(default_factory=list)  # of an agent


class RewardRaised(UserError):
    """A reward function raised. Unlike a result of the wrong shape, that may be down to one reply or one outage."""


class Rewards:
    """The reward functions of one table."""

    def __init__(self, configs: Sequence[RewardConfig], columns: Sequence[str], has_agent: bool = False) -> None:
        self.functions = [RewardFunction(config, columns, has_agent) for config in configs]

    async def score(self, replies: Replies) -> tuple[list[Episode], dict[str, float]]:
        """Call each function. Return an episode with only the rewards for each reply, and each logged metric's mean."""
        rewards: list[dict[str, float | None]] = [{} for _ in replies.texts]
        faults, logged = [""] * len(rewards), Logged()
        for function in self.functions:
            try:
                values = await function(replies, logged)
            except RewardRaised as error:
                values, faults = [None] * len(rewards), [fault or str(error) for fault in faults]
            for number, value in enumerate(values):
                if value is not None and not math.isfinite(value):
                    problem = f"returned {value} for {replies.example.row.place}. Return None where it doesn't apply"
                    value, faults[number] = None, faults[number] or str(function.fault(problem))
                rewards[number][function.config.label] = value
        episodes = [self._episode(own, fault) for own, fault in zip(rewards, faults, strict=True)]
        extras = ({name: values[at] for name, values in logged.extra.items()} for at in range(len(episodes)))
        episodes = [replace(episode, extra=extra) for episode, extra in zip(episodes, extras, strict=True)]
        return episodes, {name: fmean(values) for name, values in logged.metrics.items()}

    def _episode(self, rewards: dict[str, float | None], fault: str) -> Episode:
        if fault:
            return Episode(rewards=rewards, dropped=Drop("error", fault))
        weights = {function.config.label: function.config.weight for function in self.functions}
        terms = [weights[name] * value for name, value in rewards.items() if value is not None and weights[name]]
        return Episode(rewards=rewards, reward=sum(terms) if terms else None)


def import_path_of(function: str) -> str:
    """The import path of a reward function. A bare name must be that of a built-in one."""
    if function.isidentifier() and function not in BUILT_IN:
        raise UserError(
            f"There is no built-in reward `{function}`. There are: {', '.join(BUILT_IN)}. "
            f"Name your own as `file.py:{function}`."
        )
    return f"prime_rl.rewards.{function}" if function in BUILT_IN else function


class RewardFunction(LoadedFunction):
    """A reward function, called with the keywords that it names, or with `**kwargs` all of them."""

    def __init__(self, config: RewardConfig, columns: Sequence[str], has_agent: bool = False) -> None:
        import_path, self.config, self._own_columns = import_path_of(config.function), config, columns
        self.is_built_in = import_path.removeprefix("prime_rl.rewards.") in BUILT_IN
        super().__init__(f"reward `{config.function}`", import_path)
        offered = (*KEYWORDS, "trajectories") if has_agent else KEYWORDS
        self._taken = self._read_built_in() if self.is_built_in else Keywords.of(self, offered, columns, config.kwargs)

    async def __call__(self, replies: Replies, logged: Logged) -> list[float | None]:
        place, keywords = replies.example.row.place, self._keywords_for(replies, logged)
        try:
            with self.blamed(f"failed on {place}"):
                with _loop_hidden():
                    result = self.function(**keywords)
                result = await result if inspect.isawaitable(result) else result
        except UserError as error:
            raise RewardRaised(f"{error}{self._hint(error.__cause__, replies)}") from error.__cause__
        expected = f"a list of {len(replies.texts)} numbers for {place}, one for each completion"
        self.require_list(result, expected)
        if len(result) != len(replies.texts):
            raise self.fault(f"must return {expected}, and returned {len(result)}")
        try:
            return [None if value is None else as_number(value) for value in result]
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise self.wrong_result(result, expected) from error

    def fault(self, problem: str, line: int | None = None) -> UserError:
        return UserError(f"The {self.title} {problem}.") if self.is_built_in else super().fault(problem, line)

    def _read_built_in(self) -> "Keywords":
        """Its parameters are settings, and one of them names the column that it reads."""
        signature, kwargs, columns = _signature(self.function), self.config.kwargs, {}
        if column := kwargs.get("column", signature.parameters["column"].default):
            if (own := column_of(str(column), self._own_columns)) is None:
                raise self.fault(
                    f"needs the column {column!r}, and {_found(self._own_columns)}. Set its `kwargs.column`"
                )
            columns[own] = own
        if unknown := kwargs.keys() - signature.parameters.keys():
            settings = ", ".join(list(signature.parameters)[1:-1])
            raise self.fault(f"has no setting `{min(unknown)}`. It has: {settings}")
        columns = {name: name for name in columns if name not in (*kwargs, *KEYWORDS)}
        try:
            signature.bind(**dict.fromkeys(["completions", *columns]) | kwargs)
        except TypeError as error:
            raise self.fault(f"can't be called with its `kwargs`: {error}") from error
        return Keywords(["completions"], columns)

    def _keywords_for(self, replies: Replies, logged: Logged) -> dict[str, Any]:
        """The function's arguments. All are copies, since it may change them."""

        def repeated(value: Any) -> list[Any]:
            return [copy.deepcopy(value) for _ in replies.texts]

        def log_metric(name: str, value: float) -> None:
            if math.isfinite(value):
                logged.metrics.setdefault(str(name), []).append(float(value))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            if isinstance(values, str) or len(values) != len(replies.texts):
                raise TypeError(f"`log_extra` takes a name and a list of {len(replies.texts)}, one for each completion")
            logged.extra[column] = list(values)

        example, is_text = replies.example, isinstance(replies.example.prompt, str)
        standard = {
            "prompts": repeated(example.prompt),
            "completions": [text if is_text else [{"role": "assistant", "content": text}] for text in replies.texts],
            "completion_ids": list(map(list, replies.token_ids)),
            "trainer_state": replies.state,
            "log_metric": log_metric,
            "log_extra": log_extra,
            "trajectories": copy.deepcopy(replies.trajectories) if "trajectories" in self._taken.standard else [],
        }
        cells = {name: repeated(example.row.get(column)) for name, column in self._taken.columns.items()}
        return cells | {name: standard[name] for name in self._taken.standard} | self.config.kwargs

    def _hint(self, error: BaseException | None, replies: Replies) -> str:
        is_text = isinstance(replies.example.prompt, str)
        if is_text and isinstance(error, TypeError) and "string indices" in str(error):
            return (
                " The prompts are text, so each completion is text too, unless you set `data.conversational = true`."
                " So is each cell of a CSV, unless `data.json_columns` names its column."
            )
        if not is_text and isinstance(error, TypeError | AttributeError) and "'list'" in str(error):
            return ' The prompts are messages, so each completion is a list: its text is `completion[0]["content"]`.'
        return f" If that is meant to be a column: {_found(self._own_columns)}." if isinstance(error, KeyError) else ""


@dataclass(frozen=True)
class Keywords:
    """Those that a function takes: of the standard ones, and of a table's columns by the names that it gives them."""

    standard: list[str]
    columns: dict[str, str]

    @classmethod
    def of(cls, own: LoadedFunction, offered: Sequence[str], columns: Sequence[str], kwargs: Mapping[str, Any]) -> Self:
        """It takes those that it names, or with `**kwargs` all. Case and separators don't count in a name."""
        try:
            signature = _signature(own.function)
        except (TypeError, ValueError) as error:
            raise own.fault(f"has no signature that can be read: {error}") from error
        parameters = signature.parameters.values()
        named = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
        by_plain_name = {plain_name(column): column for column in columns}
        by_name = by_plain_name | {column: column for column in columns}
        wanted = [name for name in (*named, *(by_name if takes_all else ())) if name not in (*kwargs, *offered)]
        found = {
            name: column for name in wanted if (column := by_name.get(name) or by_plain_name.get(plain_name(name)))
        }
        standard = [name for name in offered if takes_all or name in named]
        try:
            signature.bind(**{**dict.fromkeys([*standard, *found]), **kwargs})
        except TypeError as error:
            names = ", ".join(f"`{name}`" for name in offered[:3])
            raise own.fault(
                f"can't be called: {error}. It can take {names} and each column by name, and {_found(columns)}"
            ) from error
        return cls(standard, found)


def _found(columns: Sequence[str]) -> str:
    return f"the table has {', '.join(columns):.200}"


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """A wrapper that names parameters, such as a partial, may take other ones than the function that it wraps."""
    own = inspect.signature(function, follow_wrapped=False)
    passes_all_on = all(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in own.parameters.values())
    return inspect.signature(function) if passes_all_on else own


@contextmanager
def _loop_hidden() -> Iterator[None]:
    """Hide the running loop, so that a plain function can call `asyncio.run` to reach a judge or a sandbox.

    A thread would allow that too, but only the main thread can set the alarms by which others limit their time.
    """
    loop = asyncio.get_running_loop()
    asyncio._set_running_loop(None)  # asyncio exports it for those who write event loops
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)


def as_number(value: Any) -> float:
    if isinstance(value, str | bytes):
        raise TypeError("`float` would read it")
    return float(value)


def try_rewards(config: OrchestratorConfig, max_steps: int, only: SourceConfig | None = None) -> None:
    """Read each table, or `only` one, and try its rewards. Call it on the main thread."""
    train, evals = config.sources()
    state = TrainerState(0, max_steps)
    for source in [only] if only else (*train, *evals):
        if source.data is None:
            continue
        table = load_table(source.data)
        examples = [*table.train, *table.held_out]
        for function in Rewards(source.rewards, table.columns, bool(source.agent)).functions:
            if function.is_built_in:
                asyncio.run(_try_on_all(function, examples, state))
            else:  # one call, since it may be slow or cost money
                replies = _made_up(examples[0], source.group_size or config.group_size, state)
                _try_once(function, replies, min(TRIAL_S, config.env_timeout_s))


def _made_up(example: Example, count: int, state: TrainerState) -> Replies:
    texts = [f"The answer is {n}." for n in range(count)]
    trajectories = [[*example.conversation, {"role": "assistant", "content": text}] for text in texts]
    return Replies(example, texts, [[1, 2, 3]] * count, state, trajectories)


async def _try_on_all(function: RewardFunction, examples: list[Example], state: TrainerState) -> None:
    """Check each row's answer by scoring an empty reply, which takes no time."""
    scores = [await function(Replies(example, [""], [[]], state), Logged()) for example in examples]
    if all(score == [None] for score in scores):
        raise function.fault(f"has no answer in any row: its column is empty, as in {examples[0].row.place}")


def _try_once(function: RewardFunction, replies: Replies, limit_s: float) -> None:
    """Call the function once, and raise what can only be its own mistake. One that is slow has passed."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)  # `except Exception` can't catch that
    signal.setitimer(signal.ITIMER_REAL, limit_s, 1)  # it repeats: a pool waits for its threads as it unwinds
    try:
        with suppress(KeyboardInterrupt):
            asyncio.run(function(replies, Logged()))
    except RewardRaised as error:
        # None is what a search of the made-up reply gives.
        if isinstance(error.__cause__, MISTAKES) and "NoneType" not in str(error.__cause__):
            raise
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
