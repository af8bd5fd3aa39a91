"""A run as the user watches it: a live bar on a terminal, and plain lines anywhere else."""

import re
import sys
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from prime_rl.errors import shortened
from prime_rl.run.metrics import (
    EVAL_REWARD,
    INITIAL_EVAL_REWARD,
    MASK_SIZE,
    MISMATCH_KL,
    RATIO,
    REFERENCE_KL,
    REWARD,
    TEACHER_KL,
    Metrics,
)
from prime_rl.run.reports import Sample

QUIET_S = 5  # supervised steps can be so quick that a line for each would bury everything else
MAX_SAMPLE_CHARS = 400
SOURCE_PROMPTS = re.compile(r"eval/(?!initial/)([^/]+)/prompts")
# Control characters drive a terminal, and direction overrides reorder what stands beside them.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Put text on one line, with escapes in place of the characters that a display would obey."""
    return UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_lines(text: str) -> str:
    return "\n".join(printable(line.expandtabs()) for line in text.split("\n"))


def encodable(console: Console, text: str) -> str:
    return text.encode(console.encoding, "backslashreplace").decode(console.encoding)


def print_plain(console: Console, text: str, style: str = "") -> None:
    """Print text as it is: never as markup, never folded, and whatever the stream's encoding."""
    console.print(Text(encodable(console, printable_lines(text)), style), soft_wrap=True)


def figures(row: Metrics, formats: dict[str, str]) -> list[str]:
    return [template.format(row[key]) for key, template in formats.items() if key in row]


class Display:
    def __init__(self, max_steps: int, start_step: int, eval_samplings: Sequence[str] = ()) -> None:
        self._max_steps, self._eval_samplings = max_steps, eval_samplings
        # A notebook gets plain lines: a live bar there needs widgets, and its kernel only poses as a terminal.
        self._console = console = Console(force_jupyter=False, force_interactive=None if sys.stdout.isatty() else False)
        self._arrivals: deque[tuple[float, int]] = deque(maxlen=50)
        self._printed_at = -float("inf")
        self._progress = Progress(
            SpinnerColumn("dots" if console.encoding.startswith("utf") else "line"),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[figures]}", markup=False),
            console=console,
            refresh_per_second=2,
            transient=True,
        )
        self._task = self._progress.add_task("Starting", total=max_steps, completed=start_step, figures="")

    def start(self) -> None:
        if self._console.is_interactive:
            self._progress.start()

    def stop(self) -> None:
        if self._console.is_interactive:
            self._progress.stop()

    def log(self, text: str, style: str = "") -> None:
        print_plain(self._console, text, style)

    def warn(self, text: str) -> None:
        self.log(f"Warning: {text}", "yellow")

    def phase(self, text: str) -> None:
        self._progress.update(self._task, description=printable(text))
        if not self._console.is_interactive:
            self.log(text)

    def scored(self, count: int) -> None:
        self._progress.update(self._task, description="Scoring", completed=count)

    def step(self, row: Metrics) -> None:
        step, now = int(row["step"]), time.monotonic()
        left = self._time_left(step, now)
        signals = figures(row, {REWARD: "reward {:.3f}", TEACHER_KL: "teacher KL {:.3g}"})
        main = signals or figures(row, {"loss/mean": "loss {:.4f}"})
        main = main + figures(row, {REFERENCE_KL: "reference KL {:.3g}", MISMATCH_KL: "mismatch KL {:.1e}"})
        self._progress.update(self._task, description="Training", completed=step, figures="  ".join(main + left))

        if INITIAL_EVAL_REWARD in row:
            self.log(f"Held-out reward before training: {self._scores(row, 'eval/initial')}", "cyan")
        if "val/initial/loss" in row:
            self.log(f"Validation loss before training: {row['val/initial/loss']:.4f}", "cyan")
        if signals or step == self._max_steps or now - self._printed_at >= QUIET_S:
            self._printed_at = now
            more = figures(row, {RATIO: "ratio {:.3f}", MASK_SIZE: "mask size {:.1f}", "time/step": "{:.1f} s"})
            count = f"Step {step:>{len(str(self._max_steps))}}/{self._max_steps}"
            self.log("  ".join([count, *main, *more, *([] if self._console.is_interactive else left)]))
        if "val/loss" in row:
            self.log(f"Validation loss after step {step}: {row['val/loss']:.4f}", "cyan")
        if EVAL_REWARD in row:
            self.log(f"Held-out reward after step {step}: {self._scores(row, 'eval')}", "cyan")
        else:  # only some sources were due
            for source in (match[1] for name in row if (match := SOURCE_PROMPTS.fullmatch(name))):
                self.log(
                    f"Held-out reward of {source} after step {step}: {self._scores(row, f'eval/{source}')}", "cyan"
                )

    def samples(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            earned = "" if sample.reward is None else f", with reward {sample.reward:.2f}"
            self.log(f"\nA sample from {printable(sample.source)}{earned}", "bold")
            for label, text in (("prompt", sample.prompt), ("reply ", sample.answer)):
                shown = shortened(text, MAX_SAMPLE_CHARS)
                self.log(f"  {label}  {printable(shown)}", "dim" if label == "prompt" else "")
        if samples:
            self.log("")

    def _scores(self, row: Metrics, prefix: str) -> str:
        """Format the mean reward and its standard error, under each sampling."""
        error = " ± {:.3f}" if self._console.encoding.startswith("utf") else " +/- {:.3f}"
        scores = []
        for label, its_prefix in [("", prefix), *((f"{name} ", f"{prefix}/{name}") for name in self._eval_samplings)]:
            if score := figures(row, {f"{its_prefix}/reward/mean": "{:.3f}", f"{its_prefix}/reward/stderr": error}):
                scores.append(label + "".join(score))
        return ", ".join(scores)

    def _time_left(self, step: int, now: float) -> list[str]:
        """Estimate it at the pace of recent steps. The first is left out, since it holds the start-up."""
        self._arrivals.append((now, step))
        since, first = self._arrivals[0]
        if step in (first, self._max_steps):
            return []
        return [f"{timedelta(seconds=round((now - since) / (step - first) * (self._max_steps - step)))} left"]
