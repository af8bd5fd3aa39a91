"""How long the dashboard takes, in Chromium, to open a large step of a long run.

The run is made up, and every step has the same rollouts. Each round starts a new server and a new browser profile, so
only the system's cache of files is warm. A time runs from the link or the click to the frame that shows the result.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from benchlib import Timing, report
from playwright.sync_api import Browser, Page, sync_playwright

from prime_rl.analysis.measures import CURVES
from prime_rl.files.records import write_record
from prime_rl.rollouts.transcripts import Transcript, write_transcripts
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import REWARD, write_metrics
from prime_rl.run.reports import write_report
from prime_rl.run.run import RunInfo

GROUP_SIZE, METRICS, TARGET_S = 16, 120, 1.0
COLD, CLICKED = "A step, from a link to a new server", "A step, from a click on a curve"


def make_run(path: Path, steps: int, rollouts: int, reply_chars: int) -> None:
    folder, rng = RunFolder(path), random.Random(0)
    words = (files("prime_rl.tasks.reverse_text") / "words.txt").read_text().split()

    def text(chars: int) -> str:
        return " ".join(rng.choices(words, k=chars // 3))[:chars]

    def transcript(index: int) -> Transcript:
        prompt, reward = text(400), rng.random()
        return Transcript(
            source="words",
            group=index // GROUP_SIZE,
            messages=[{"role": "user", "content": prompt}, {"role": "assistant", "content": text(reply_chars)}],
            task={"question": prompt, "answer": text(20)},
            rewards={"correct": reward, "short": rng.random()},
            reward=reward,
            advantage=reward - 0.5,
            finish_reason="stop",
        )

    write_record(folder.marker, RunInfo(prime_rl_run_id="bench"))
    names = [*CURVES, *(f"other/metric_{number}/mean" for number in range(METRICS - len(CURVES)))]
    write_metrics(
        folder.metrics, ({"step": step + 1, **{name: rng.random() for name in names}} for step in range(steps))
    )
    write_transcripts(folder.transcript(1), map(transcript, range(rollouts)))
    write_report(folder, 1, "orchestrator", {})
    write_report(folder, 1, "trainer", {})
    for step in range(2, steps + 1):
        os.link(folder.transcript(1), folder.transcript(step))
        for part in ("orchestrator", "trainer"):
            os.link(folder.report(1, part), folder.report(step, part))


@contextmanager
def new_dashboard(browser: Browser, run: Path) -> Iterator[tuple[Page, str]]:
    command = [sys.executable, "-m", "prime_rl.entrypoints.dashboard", str(run), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, browser.new_page() as page:
        try:
            yield page, next(word for word in server.stdout.readline().split() if word.startswith("http"))
        finally:
            server.terminate()


def until_shown(page: Page, action: Callable[[], object], selector: str) -> float:
    started = time.perf_counter()
    action()
    page.wait_for_function("selector => !!document.querySelector(selector)", arg=selector)
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    return time.perf_counter() - started


def one_round(browser: Browser, run: Path, step: int) -> Iterator[tuple[str, float]]:
    with new_dashboard(browser, run) as (page, url):
        yield COLD, until_shown(page, lambda: page.goto(f"{url}#run={run.name}&step={step}"), ".group")
        page.fill("input[type=search]", "er")
        yield "A search in it", until_shown(page, lambda: page.keyboard.press("Enter"), ".group mark")
        yield "A conversation", until_shown(page, lambda: page.dispatch_event(".texts", "click"), ".message")
        find = f"{url}#run={run.name}&find=er"
        yield "A search of the run, to its first match", until_shown(page, lambda: page.goto(find), ".result")
    with new_dashboard(browser, run) as (page, url):
        yield "The curves, from a link to a new server", until_shown(page, lambda: page.goto(url), "svg path")
        page.hover(f"[data-metric='{REWARD}'] svg")
        page.mouse.down()
        yield CLICKED, until_shown(page, page.mouse.up, ".group")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--rollouts", type=int, default=4096, help="in a step")
    parser.add_argument("--reply-chars", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if not (chromium := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        sys.exit("This needs Chromium on the PATH.")
    timings: dict[str, Timing] = defaultdict(lambda: Timing([]))
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        run = Path(scratch) / "run"
        make_run(run, arguments.steps, arguments.rollouts, arguments.reply_chars)
        megabytes = RunFolder(run).transcript(1).stat().st_size / 1e6
        browser = playwright.chromium.launch(executable_path=chromium)
        for _ in range(arguments.rounds):
            for name, seconds in one_round(browser, run, (arguments.steps + 1) // 2):
                timings[name].seconds.append(seconds)
    report(f"{arguments.steps} steps of {arguments.rollouts} rollouts ({megabytes:.1f} MB a step)", timings)
    for name in (COLD, CLICKED):
        median = timings[name].median
        print(f"{name}: {median:.2f} s (target {TARGET_S} s: {'met' if median <= TARGET_S else 'MISSED'})")


if __name__ == "__main__":
    main()
