"""The HTML report and its SVG charts: one file, with no scripts and nothing to fetch."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from prime_rl.analysis.arms import COLORS, Arm, color_numbers
from prime_rl.analysis.compare.comparison import ArmSummary, Comparison, mask_shares, size_range
from prime_rl.analysis.compare.differences import Difference
from prime_rl.analysis.compare.table import VerdictTable, own_name, sections, verdict_notes, verdict_tables
from prime_rl.analysis.measures import curves_with
from prime_rl.models.tokenizer import as_characters
from prime_rl.monitors.console import printable, printable_lines

DASHES = ("solid", "dashed", "dotted")  # for when the colours are used up
GREY = "#858c9b"  # legible on light and dark pages
MAX_POINTS = 400
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "prime_rl",
    "font.size": 9,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 5),
    "axes.labelcolor": GREY,
    "axes.edgecolor": GREY,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": GREY,
    "grid.alpha": 0.2,
    "grid.linewidth": 0.6,
    **{f"axes.spines.{side}": False for side in ("left", "top", "right")},
    **{f"{axis}tick.color": GREY for axis in "xy"},
    **{f"{axis}tick.{kind}.size": 0 for axis in "xy" for kind in ("major", "minor")},
}


class Pen(NamedTuple):
    color: str
    dashes: str


def pens(arms: Sequence[Arm]) -> list[Pen]:
    """Choose one for each arm. Those of a single pair keep their colours whichever of them are compared."""
    numbers: Sequence[int] = range(len(arms))
    names = [name for arm in arms if (name := arm.runs[0].info.arm)]
    if len(names) == len(arms) and len({arm.home for arm in arms}) == 1:
        # An edit to code or data can split an arm in two.
        names = [arms[at].name if name in names[:at] else name for at, name in enumerate(names)]
        by_name = color_numbers(arms[0].pair, names)
        numbers = [by_name[name] for name in names]
    return [Pen(COLORS[each % len(COLORS)], DASHES[each // len(COLORS) % len(DASHES)]) for each in numbers]


@contextmanager
def drawing(svg: io.StringIO, width: float) -> Iterator[Axes]:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(width, 2.35))
        yield figure.add_axes((0.52 / width, 0.17, 1 - 0.62 / width, 0.76))
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(svg, format="svg", transparent=True, metadata=unsigned)


def inline(svg: io.StringIO) -> str:
    """Make SVG for a page, with classes in place of Matplotlib's ids, which pick out an arm in all charts at once."""
    text = svg.getvalue()
    return re.sub(r'id="(line|band|bar)-(\d+)"', r'class="\1 of-\2"', text[text.index("<svg") :])


def series(arm: Arm, metric: str) -> np.ndarray:
    """Give rows of step, mean, lowest and highest over an arm's runs. A long run's steps are pooled in windows."""
    values = defaultdict(list)
    for run in arm.counted:
        for step, value in run.curve(metric).items():
            values[step].append(value)
    points = np.array([(step, sum(each) / len(each), min(each), max(each)) for step, each in sorted(values.items())])
    if len(points) > MAX_POINTS:
        points = np.array([window.mean(axis=0) for window in np.array_split(points, MAX_POINTS)])
    return points.reshape(-1, 4)


def _by_rollouts(arm: Arm, points: np.ndarray) -> np.ndarray:
    """Put the mean number of rollouts by then in place of each point's step."""
    counts = (run.rollout_counts for run in arm.counted if run.rollout_counts)
    sampled = [np.interp(points[:, 0], list(by_step), list(by_step.values())) for by_step in counts]
    return np.column_stack([np.mean(sampled, axis=0), points[:, 1:]]) if sampled else points[:0]


def curve_chart(arms: Sequence[Arm], metric: str, *, by_rollouts: bool = False) -> str | None:
    """Draw each arm's mean over its seeds, in a band from the lowest to the highest."""
    all_points = (_by_rollouts(arm, series(arm, metric)) if by_rollouts else series(arm, metric) for arm in arms)
    if not (lines := {index: points for index, points in enumerate(all_points) if len(points)}):
        return None
    all_pens = pens(arms)
    with drawing(svg := io.StringIO(), width=3.9) as axes:
        for index, points in lines.items():
            (steps, mean, low, high), (color, dashes) = points.T, all_pens[index]
            axes.fill_between(steps, low, high, color=color, alpha=0.14, linewidth=0, gid=f"band-{index}")
            stroke: dict[str, Any] = {"color": color, "linestyle": dashes, "linewidth": 1.6}
            marker = "o" if len(steps) < 8 else ""
            axes.plot(
                steps, mean, **stroke, marker=marker, markersize=3.5, zorder=3 + len(arms) - index, gid=f"line-{index}"
            )
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.set_xlabel("rollouts" if by_rollouts else "step")
    return inline(svg)


def histogram_chart(arms: Sequence[ArmSummary], pens: Sequence[Pen]) -> str | None:
    bounds, shares = mask_shares(arms)
    if not shares:
        return None
    with drawing(svg := io.StringIO(), width=12.4) as axes:
        width = 0.7 / len(shares)
        for position, (index, heights) in enumerate(shares.items()):
            centres = np.arange(len(bounds)) + (position - (len(shares) - 1) / 2) * width
            bars = axes.bar(centres, heights, width * 0.92, color=pens[index].color, gid=f"bar-{index}")
            if len(bounds) * len(shares) <= 36:
                labels = ["" if not share else f"{share:.0%}" if share >= 0.01 else "<1%" for share in heights]
                axes.bar_label(bars, labels, padding=2, color=GREY, fontsize=8)
        axes.set_xticks(range(len(bounds)), [size_range(b) if b <= 1024 else f"≤{b // 1024}K" for b in bounds])
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.margins(y=0.12)
        axes.set_xlabel("ids in the mask")
    return inline(svg)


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
