"""Trying a table's reward functions on made-up replies, so that a mistake shows before any server starts."""

import asyncio
import signal
from contextlib import suppress

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.sources import SourceConfig
from prime_rl.custom.rewards import Replies, RewardFunction, RewardRaised, Rewards, TrainerState
from prime_rl.data.tables import Example, load_table

# Other errors may be down to the made-up reply, or to a judge that isn't up yet. The run itself will show.
MISTAKES = (NameError, ImportError, KeyError, TypeError, AttributeError)
TRIAL_S = 10


def try_rewards(config: OrchestratorConfig, max_steps: int, only: SourceConfig | None = None) -> None:
    """Read each table, or `only` one, and try its rewards. Call it on the main thread."""
    train, evals = config.sources()
    state = TrainerState(0, max_steps)
    for source in [only] if only else (*train, *evals):
        if source.data is None:
            continue
        table = load_table(source.data)
        examples = [*table.train, *table.held_out]
        for function in Rewards(source.rewards, table.columns).functions:
            if function.is_built_in:
                asyncio.run(_try_on_all(function, examples, state))
            else:  # one call, since it may be slow or cost money
                replies = _made_up(examples[0], source.group_size or config.group_size, state)
                _try_once(function, replies, min(TRIAL_S, config.env_timeout_s))


def _made_up(example: Example, count: int, state: TrainerState) -> Replies:
    return Replies(example, [f"The answer is {n}." for n in range(count)], [[1, 2, 3]] * count, state)


async def _try_on_all(function: RewardFunction, examples: list[Example], state: TrainerState) -> None:
    """Check each row's answer by scoring an empty reply, which takes no time."""
    scores = [await function(Replies(example, [""], [[]], state), {}) for example in examples]
    if all(score == [None] for score in scores):
        raise function.fault(f"has no answer in any row: its column is empty, as in {examples[0].row.place}")


def _try_once(function: RewardFunction, replies: Replies, limit_s: float) -> None:
    """Call the function once, and raise what can only be its own mistake. One that is slow has passed."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)  # `except Exception` can't catch that
    signal.setitimer(signal.ITIMER_REAL, limit_s, 1)  # it repeats: a pool waits for its threads as it unwinds
    try:
        with suppress(KeyboardInterrupt):
            asyncio.run(function(replies, {}))
    except RewardRaised as error:
        # None is what a search of the made-up reply gives.
        if isinstance(error.__cause__, MISTAKES) and "NoneType" not in str(error.__cause__):
            raise
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
