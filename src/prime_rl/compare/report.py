"""The HTML report: one file, with no scripts and nothing to fetch."""

import re
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from prime_rl.compare.arms import Arm
from prime_rl.compare.charts import curve_chart, histogram_chart, pens
from prime_rl.compare.comparison import Comparison
from prime_rl.compare.differences import Difference
from prime_rl.compare.measures import curves_with
from prime_rl.compare.table import sections
from prime_rl.compare.verdicts import VerdictTable, own_name, verdict_notes, verdict_tables
from prime_rl.models.token_texts import as_characters
from prime_rl.monitors.console import printable, printable_lines

MAX_TOKENS_SHOWN = 512
MAX_ARMS_IN_FULL = 4  # with more, bands and samples are shown only on request
SHADES = (1, 4, 16, 64)  # a token's shade counts the bounds that its mask is wider than


def shade(mask_size: int | None) -> int:
    return sum((mask_size or 0) > bound for bound in SHADES)


def visible(token: str) -> str:
    """Show a token with its white space in sight."""
    return printable(token.replace(" ", "·").replace("\n", "↵")) or "∅"


def breakable(name: str) -> list[str]:
    """Split an arm's name where a line may end."""
    return re.findall(r"[^,=]*[,=]|[^,=]+", name)


def interval_bar(difference: Difference, table: VerdictTable) -> str:
    """Write CSS for where 0, the difference and its interval's ends lie on an axis that the table's rows share."""
    others = [other for lines in table.by_baseline.values() for other, _ in lines]
    ends = [0.0, *(end for other in others for end in other.interval or [other.mean])]
    least, span = min(ends), max(ends) - min(ends)
    low, high = difference.interval or (difference.mean, difference.mean)
    places = {"zero": 0.0, "mean": difference.mean, "low": low, "high": high}
    return "; ".join(f"--{name}: {(value - least) / span if span else 0.5:.1%}" for name, value in places.items())


def _curves(comparison: Comparison, arms: Sequence[Arm]) -> list[tuple[str, str, str]]:
    """Draw each curve. Where the arms' batch sizes differ, the held-out rewards are drawn against rollouts too."""
    titles = curves_with(comparison.samplings)
    drawn = [(title, metric, curve_chart(arms, metric)) for metric, title in titles.items()]
    if "orchestrator.batch_size" in comparison.arms[0].settings:
        evals = [metric for metric in titles if metric.startswith("eval/")]
        again = [(titles[metric], metric, curve_chart(arms, metric, by_rollouts=True)) for metric in evals]
        drawn[len(evals) + 1 : len(evals) + 1] = again
    return [(title, metric, svg) for title, metric, svg in drawn if svg]


def render_report(title: str, comparison: Comparison, arms: Sequence[Arm]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(as_characters=as_characters, shade=shade, visible=visible, paragraphs=printable_lines)
    environment.filters.update(interval_bar=interval_bar, own_name=own_name, breakable=breakable)
    return environment.get_template("report.html.jinja").render(
        title=title,
        arms=comparison.arms,
        pens=pens(arms),
        missing_verdicts=comparison.missing_verdicts,
        notes=[note for note in comparison.notes if note not in comparison.missing_verdicts],
        sections=sections(comparison),
        verdicts=verdict_tables(comparison.differences),
        verdict_notes=list(verdict_notes(comparison.differences)),
        index_of={arm.name: index for index, arm in enumerate(arms)},
        crowded=len(arms) > MAX_ARMS_IN_FULL,
        curves=_curves(comparison, arms),
        histogram=histogram_chart(comparison.arms, pens(arms)),
        samples=[arm.counted[0].latest_samples(arm.counted[0].steps) for arm in arms],
        shades=SHADES,
        max_tokens=MAX_TOKENS_SHOWN,
    )
