"""The HTML report: one file, with no scripts and nothing to fetch."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from prime_rl.compare import charts
from prime_rl.compare.comparison import Comparison
from prime_rl.compare.measures import CURVES
from prime_rl.compare.runs import Arm, latest_samples
from prime_rl.compare.table import sections
from prime_rl.monitors.console import printable

MAX_TOKENS_SHOWN = 512
SHADES = (1, 4, 16, 64)  # a token's shade counts the bounds that its mask is wider than


def shade(mask_size: int | None) -> int:
    return sum((mask_size or 0) > bound for bound in SHADES)


def visible(token: str) -> str:
    """A token with its white space in sight."""
    return printable(token.replace(" ", "·").replace("\n", "↵")) or "∅"


def paragraphs(text: str) -> str:
    return "\n".join(map(printable, text.expandtabs().split("\n")))


def render_report(title: str, comparison: Comparison, arms: Sequence[Arm]) -> str:
    environment = Environment(
        loader=PackageLoader("prime_rl.compare", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(color=charts.color, shade=shade, visible=visible, paragraphs=paragraphs)
    curves = {metric: charts.curves(arms, metric) for metric in CURVES}
    return environment.get_template("report.html.jinja").render(
        title=title,
        arms=comparison.arms,
        notes=comparison.notes,
        sections=sections(comparison),
        curves=[(CURVES[metric], metric, svg) for metric, svg in curves.items() if svg],
        histogram=charts.histogram(comparison.arms),
        samples=[latest_samples(arm.counted[0].folder, arm.steps) for arm in arms],
        shades=SHADES,
        max_tokens=MAX_TOKENS_SHOWN,
    )
