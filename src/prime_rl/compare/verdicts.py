"""The differences in words: their tables, and the notes on what their intervals cover."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prime_rl.compare.differences import TRAINING_LABEL, Difference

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
