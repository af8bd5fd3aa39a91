"""Refresh the manual's picture of the HTML report. Needs Chromium on the PATH.

uv run python scripts/report_picture.py outputs/replay_tiny
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from prime_rl.analysis.compare.publish import publish
from prime_rl.configs.shared import WandbConfig

# The whole report is too tall for a page: keep one table of verdicts, two rows of charts and one row of samples.
EXCERPT = """
#verdicts > :nth-child(n + 2), body > .lead, #curves figure:nth-child(n + 7),
#figures, #mask-sizes, .samples .card:nth-child(n + 3), .sample:nth-of-type(n + 3) {
  display: none;
}
body { padding-bottom: 48px; }
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs" / "report.png")
    parser.add_argument("--whole", action="store_true", help="the whole page, not an excerpt")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        publish(arguments.runs, Path(directory), WandbConfig(mode="disabled"))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1240, "height": 800}, device_scale_factor=1.5, offline=True)
        page.goto(Path(directory, "report.html").as_uri())
        if not arguments.whole:
            page.add_style_tag(content=EXCERPT)
        page.set_viewport_size({"width": 1240, "height": page.evaluate("document.body.offsetHeight")})
        tokens = page.locator(".token:has(.size):visible").all()
        if tokens:
            max(tokens, key=lambda token: int(token.locator(".size").inner_text())).hover()
        page.screenshot(path=arguments.output)
    print(f"Picture: {arguments.output}")


if __name__ == "__main__":
    main()
