"""Which groups are trained on, and how often each task is sampled."""

from collections.abc import Iterable, Mapping, Sequence

from prime_rl.configs.algorithm import GateConfig, PoolConfig

UNSEEN_WEIGHT = 1.0


def has_signal(advantages: Sequence[float]) -> bool:
    return any(advantages)


def passes_gates(advantages: Sequence[float], gates: Iterable[GateConfig]) -> bool:
    """Whether, for each gate, some advantage lies outside the range that it rejects."""
    return not any(all(gate.reject_min <= value <= gate.reject_max for value in advantages) for gate in gates)


def pool_of(mean_reward: float, pools: Mapping[str, PoolConfig]) -> str:
    """The pool with the lowest threshold that the reward doesn't exceed. Above them all, it is the highest."""
    names = sorted(pools, key=lambda name: pools[name].threshold)
    return next((name for name in names if mean_reward <= pools[name].threshold), names[-1])


def task_weight(mean_reward: float | None, pools: Mapping[str, PoolConfig]) -> float:
    """A task's chance of being drawn is in proportion to this. Its last mean reward is None until it is sampled."""
    return UNSEEN_WEIGHT if mean_reward is None else pools[pool_of(mean_reward, pools)].weight
