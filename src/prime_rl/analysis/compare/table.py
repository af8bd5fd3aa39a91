"""A comparison's figures and verdicts as tables of text, for the terminal and for Markdown."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from prime_rl.analysis.compare.comparison import COMPARISON_FILE, ArmSummary, Comparison, Figure
from prime_rl.analysis.compare.differences import TRAINING_LABEL, Difference
from prime_rl.analysis.measures import Measure, sections_with
from prime_rl.monitors.console import encodable, print_plain, printable

NO_INTERVAL = "none"


@dataclass(frozen=True)
class VerdictTable:
    """The differences in one reward. What all of them have in common is in the caption, and not in a column."""

    title: str
    caption: str
    columns: list[str]
    by_baseline: dict[str, list[tuple[Difference, list[str]]]]  # each difference, and its text under each column


def verdict(difference: Difference) -> str:
    if difference.verdict in ("ahead", "behind"):
        return difference.verdict + ("" if difference.covers_seeds else " in these runs")
    return difference.verdict + ("*" if _is_clear_alone(difference) else "")


def _is_clear_alone(difference: Difference) -> bool:
    return difference.interval is not None and not difference.interval[0] <= 0 <= difference.interval[1]


def coverage(difference: Difference) -> str:
    arm, baseline = difference.arm, difference.baseline
    seeds = f"{arm.seeds} seeds" if difference.same_seeds else f"{arm.seeds} and {baseline.seeds} unpaired seeds"
    if difference.prompts == 0:
        return "no shared prompts"
    if difference.covers_seeds:
        return f"{seeds} and {difference.prompts} prompts" if difference.covers_prompts else f"{seeds} only"
    return f"{difference.prompts} prompts only" if difference.covers_prompts else "one seed"


def fields(difference: Difference) -> dict[str, str]:
    arm, baseline, interval = difference.arm, difference.baseline, difference.interval
    match = f"{'never' if arm.rollouts_to_match is None else arm.rollouts_to_match} vs {baseline.rollouts_to_match}"
    return {
        "Reward": f"{arm.reward:.3f} vs {baseline.reward:.3f}",
        "Difference": f"{difference.mean:+.3f}",
        "95% interval": f"{interval[0]:+.3f} to {interval[1]:+.3f}" if interval else NO_INTERVAL,
        "Verdict": verdict(difference),
        "Rollouts to match": "" if baseline.rollouts_to_match is None else match,
        "Step": str(arm.step) if arm.step == baseline.step else f"{arm.step} vs {baseline.step}",
        "Over": coverage(difference),
    }


def verdict_tables(differences: Sequence[Difference]) -> list[VerdictTable]:
    by_label = defaultdict(list)
    for difference in differences:
        by_label[difference.label].append((difference, fields(difference)))
    tables = []
    for label, lines in by_label.items():
        first = lines[0][1]
        common = [name for name in ("Step", "Over") if all(texts[name] == first[name] for _, texts in lines)]
        columns = [name for name in first if name not in common and any(texts[name] for _, texts in lines)]
        by_baseline = defaultdict(list)
        for difference, texts in lines:
            by_baseline[difference.baseline.name].append((difference, [texts[name] for name in columns]))
        caption = ", ".join(f"{name.lower()} {first[name]}" for name in common)
        tables.append(VerdictTable(label, caption, columns, dict(by_baseline)))
    return tables


def own_name(difference: Difference) -> str:
    """Shorten the arm's name by the values of the grid that its baseline has too."""
    shared = {part for part in difference.baseline.name.split(",") if "=" in part}
    return ",".join(part for part in difference.arm.name.split(",") if part not in shared) or difference.arm.name


def verdict_notes(differences: Sequence[Difference]) -> Iterator[str]:
    if any(each.label == TRAINING_LABEL for each in differences):
        yield "No run has an eval. A training reward also depends on how each arm samples, and is not held out."
    differences = [each for each in differences if not each.objection]
    if len(differences) > 1:
        yield (
            f"Each interval is for its difference alone. The verdicts allow for there being {len(differences)}: "
            'the chance that any "ahead" or "behind" is luck is at most 5%.'
        )
    if any(each.verdict == "can't tell" and _is_clear_alone(each) for each in differences):
        yield "* Its interval leaves out 0, but among so many that may be luck. New seeds can settle it."
    if any(each.covers_prompts and not each.covers_seeds for each in differences):
        yield (
            "Where an arm has one seed, an interval covers the prompts only. It compares these very weights, "
            "and says nothing of what training with another seed would give."
        )
    if any(each.prompts is None and each.covers_seeds for each in differences):
        yield "Where a run has no scores for each prompt, an interval covers the seeds only, on these very prompts."
    if any(each.prompts is None and not each.covers_seeds for each in differences):
        yield "With one seed and no scores for each prompt, nothing shows how much of a difference is luck."
    if any(each.prompts == 0 for each in differences):
        yield "Arms that were evaluated on different prompts get no interval and no verdict."
    if most := max((each.prompts_left_out for each in differences if each.prompts), default=0):
        yield f"Prompts that some run didn't score are left out of a difference: up to {most}."
    sides = [side for each in differences for side in (each.arm, each.baseline)]
    if short := dict.fromkeys(side.name for side in sides if side.runs_left_out):
        yield (
            f"Runs of {'; '.join(short)} are left out of a difference, for they or their partners of the same seed "
            "didn't get that far. If they failed, those that are left may flatter the arm."
        )
    if any(each.baseline.rollouts_to_match is not None for each in differences):
        yield (
            "Rollouts to match are those sampled until the mean curve first reaches the baseline's reward, "
            "for the arm and for the baseline itself. They have no interval."
        )


MISSING = "-"
MAX_SETTINGS_SHOWN = 16
UNLIMITED_WIDTH = 10_000
LABEL_WIDTH, CELL_WIDTH, CELL_PADDING = 26, 24, 2  # a longer label or cell may be folded


@dataclass(frozen=True)
class Cell:
    value: str
    spread: str = ""
    remark: str = ""  # how it stands to the first arm

    def __str__(self) -> str:
        return " ".join(filter(None, (self.value, self.spread, self.remark)))


Lines = dict[str, list[Cell]]  # a label, and a cell for each arm
Rows = Mapping[str, Sequence[Sequence[object]]]  # under each title


def setting_cell(value: Any) -> Cell:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return Cell("unset" if value is None else printable(text))


def figure_cells(measure: Measure, arms: Sequence[ArmSummary]) -> list[Cell]:
    figures = [arm.figures.get(measure.key) for arm in arms]
    least = min(figure.mean for figure in figures if figure)
    return [figure_cell(measure, figure, least) for figure in figures]


def figure_cell(measure: Measure, figure: Figure | None, least: float) -> Cell:
    """Format a figure. The least one of its line sets the unit and the digits of a time."""
    if figure is None:
        return Cell(MISSING)
    spec, scale, unit, remark = measure.format, 1, "", ""
    if spec == "time":
        scale, unit = (1000, " ms") if least < 1 else (1, " s")
        spec = f".{sum(least * scale < bound for bound in (10, 100))}f"
        if figure.within_spread is False and figure.difference and (baseline := figure.mean - figure.difference) > 0:
            remark = f"({figure.mean / baseline:.2f}x)"
    remark = "≈" if figure.within_spread else remark
    if figure.spread is None:
        return Cell(f"{figure.mean * scale:{spec}}{unit}", remark=remark)
    return Cell(f"{figure.mean * scale:{spec}}", f"± {figure.spread * scale:{spec}}{unit}", remark)


def run_cells(arm: ArmSummary) -> tuple[Cell, Cell]:
    counted = [run for run in arm.runs if run.counted]
    seeds = ", ".join(MISSING if run.seed is None else str(run.seed) for run in counted)
    steps, planned = sorted({run.steps for run in counted}), counted[0].max_steps or 0
    return Cell(seeds), Cell(", ".join(map(str, steps)) + (f" of {planned}" if steps[0] < planned else ""))


def sections(comparison: Comparison) -> dict[str, Lines]:
    """Lay out the table's parts by title, without the lines that no arm has."""
    arms = comparison.arms
    seeds, steps = zip(*map(run_cells, arms), strict=True)
    keys = list(arms[0].settings)
    settings = {printable(key): [setting_cell(arm.settings[key]) for arm in arms] for key in keys[:MAX_SETTINGS_SHOWN]}
    if more := len(keys[MAX_SETTINGS_SHOWN:]):
        settings[f"and {more} more, in {COMPARISON_FILE}"] = [Cell("") for _ in arms]
    table = {
        "Runs": {"Seeds": list(seeds), "Steps": list(steps)},
        "Settings that differ": settings,
    }
    for title, measures in sections_with(comparison.samplings).items():
        table[title] = {
            measure.label: figure_cells(measure, arms)
            for measure in measures
            if any(measure.key in arm.figures for arm in arms)
        }
    return {title: lines for title, lines in table.items() if lines}


def print_table(comparison: Comparison, console: Console) -> None:
    """Print the figures, and then the verdicts, which are left in sight."""
    if not console.is_terminal:  # a file or a pipe has no width to fold to
        console = Console(file=console.file, width=UNLIMITED_WIDTH)
    parts = sections(comparison)
    headings = [arm.name.replace(",", ",\n") if console.is_terminal else arm.name for arm in comparison.arms]
    for columns in _columns_that_fit(parts, headings, console.width):
        rows = {
            title: [[label, *(cells[index] for index in columns)] for label, cells in lines.items()]
            for title, lines in parts.items()
        }
        _print_rows(console, ["", *(headings[index] for index in columns)], rows)
    for note in comparison.notes:
        print_plain(console, printable(note))
    for table in verdict_tables(comparison.differences):
        _print_verdicts(console, table)
    if notes := list(verdict_notes(comparison.differences)):
        print_plain(console, "\n".join(["", *map(printable, notes)]))


def _columns_that_fit(parts: dict[str, Lines], headings: Sequence[str], width: int) -> list[range]:
    """Split many arms over several tables, or every figure would be folded."""
    lines = [line for part in parts.values() for line in part.items()]
    texts = [*(str(cell) for _, cells in lines for cell in cells), *"\n".join(headings).split("\n")]
    room = width - min(max(len(label) for label, _ in lines), LABEL_WIDTH) - CELL_PADDING
    fitting = max(2, room // (min(max(map(len, texts)), CELL_WIDTH) + CELL_PADDING))
    each = math.ceil(len(headings) / math.ceil(len(headings) / fitting))
    return [range(len(headings))[start : start + each] for start in range(0, len(headings), each)]


def _print_rows(console: Console, headings: Sequence[str], rows: Rows) -> None:
    def text(content: object, style: str = "") -> Text:
        return Text(encodable(console, printable(str(content))), style)

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=console.width < 120)
    for index, heading in enumerate(headings):
        lines = Text("\n").join(map(text, heading.split("\n")))
        table.add_column(lines, justify="right" if index else "left", overflow="fold")
    for title, its_rows in rows.items():
        table.add_row(text(title, "bold cyan"))
        for row in its_rows:
            table.add_row(*map(text, row))
        table.add_section()
    console.print(table)


def _print_verdicts(console: Console, table: VerdictTable) -> None:
    """Print plain lines: in one of rich's tables, a baseline's long name would be folded into the first column."""
    rows = {"": [["", *table.columns]], **_verdict_rows(table)}
    texts = {title: [[printable(str(cell)) for cell in row] for row in lines] for title, lines in rows.items()}
    widths = [max(map(len, column)) for column in zip(*chain(*texts.values()), strict=True)]
    first = 1 if sum(widths) + CELL_PADDING * len(widths) <= console.width else 2  # the rewards are in the table above
    print_plain(console, "\n" + printable(_heading(table)), "bold")
    for title, lines in texts.items():
        if title:
            print_plain(console, printable(title), "bold cyan")
        for line in lines:
            cells = (line[index].rjust(widths[index] + CELL_PADDING) for index in range(first, len(line)))
            print_plain(console, f"  {line[0].ljust(widths[0])}{''.join(cells)}")


def _heading(table: VerdictTable) -> str:
    return ": ".join(filter(None, (table.title, table.caption)))


def _verdict_rows(table: VerdictTable) -> Rows:
    return {
        f"Against {baseline}": [[own_name(difference), *texts] for difference, texts in lines]
        for baseline, lines in table.by_baseline.items()
    }


def markdown(comparison: Comparison) -> str:
    parts = sections(comparison).items()
    rows = {title: [[label, *cells] for label, cells in lines.items()] for title, lines in parts}
    blocks = [_markdown_rows([arm.name for arm in comparison.arms], rows), _markdown_list(comparison.notes)]
    for table in verdict_tables(comparison.differences):
        blocks += [f"**{_escape(_heading(table))}**", _markdown_rows(table.columns, _verdict_rows(table))]
    return "\n\n".join(filter(None, [*blocks, _markdown_list(verdict_notes(comparison.differences))]))


def _markdown_rows(headings: Sequence[str], rows: Rows) -> str:
    lines = [["", *map(_escape, headings)], ["---", *("---:" for _ in headings)]]
    for title, its_rows in rows.items():
        lines.append([f"**{_escape(title)}**", *("" for _ in headings)])
        lines += [list(map(_escape, row)) for row in its_rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _markdown_list(notes: Iterable[str]) -> str:
    return "\n".join(f"- {_escape(note)}" for note in notes)


def _escape(content: object) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(str(content)))
