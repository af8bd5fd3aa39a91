"""The colours of arms and runs, which the report and the dashboard share."""

from collections.abc import Iterable

from prime_rl.configs.paired import PairedConfig

COLORS = (
    *("#2f6fed", "#e8710a", "#12a37f", "#c44fd0", "#d9a400", "#e5484d", "#20a8c9", "#7d8597"),
    *("#7cb518", "#f28cb1", "#9c6644", "#6741d9"),
)


def color_numbers(pair: PairedConfig | None, arms: Iterable[str]) -> dict[str, int]:
    """Number a pair's arms in the order of its plan, so that none moves when another starts or becomes the baseline."""
    planned = [arm.name for arm in pair.planned_arms()] if pair else []
    return {name: number for number, name in enumerate(dict.fromkeys([*planned, *arms]))}
