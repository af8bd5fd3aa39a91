import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_key_reference_is_that_of_the_models():
    script = runpy.run_path(ROOT / "scripts/config_reference.py")
    assert script["PAGE"].read_text() == script["current_page"](), "run scripts/config_reference.py"


def test_the_replay_head_works_as_the_docs_show():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/replay.md").read_text(), re.DOTALL)[1], names)
    assert names["logprobs"].exp().tolist() == pytest.approx([0.625, 1])
    assert names["distributions"].exp().tolist() == pytest.approx([0.625, 0.375, 1])
    assert names["weight"].grad[:, 0].tolist() == pytest.approx([0.375, -0.375, 0, 0])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
