import re
import runpy

import pytest

from prime_rl.configs.commands import EvalsConfig, RLConfig, SFTConfig
from prime_rl.configs.tree import is_table, type_at
from tests.manual import PAGES, ROOT, spans


def test_the_key_reference_is_that_of_the_models():
    script = runpy.run_path(ROOT / "scripts/config_reference.py")
    assert script["PAGE"].read_text() == script["current_page"](), "run scripts/config_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def unknown_keys(markdown):
    """Of the spans that begin as a key of `rl` does. An item of a list of tables may be written with no index."""
    for span in spans(markdown):
        key = re.fullmatch(r"\[*([a-z_]+(?:\.\w+)+)\]*( = .*)?", span)
        names = re.sub(r"\.source\.(?=[a-z])", ".source.0.", key[1]).split(".") if key else [""]
        is_key = is_table(type_at(RLConfig, names[:1])) and names[-1] not in (
            "json",
            "log",
            "py",
            "safetensors",
            "toml",
        )
        if is_key and not any(type_at(model, names) for model in (RLConfig, SFTConfig, EvalsConfig)):
            yield span


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "migrating.md"], ids=lambda page: page.name)
def test_each_key_that_a_page_names_is_ours(page):
    assert not list(unknown_keys(page.read_text()))


def test_a_misspelt_key_is_found():
    page = (
        "`trainer.optim.lr`, `trainer.optim.rate = 1`, `trainer.log`, `[ckpt.last]`, `orchestrator.train.source.name`"
    )
    assert list(unknown_keys(page)) == ["trainer.optim.rate = 1", "[ckpt.last]"]


def test_the_loops_on_the_architecture_page_are_the_real_ones():
    page = (ROOT / "docs/internals/architecture.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for block, file in zip(blocks, ["orchestrator/loop.py", "orchestrator/loop.py", "trainer/rl.py"], strict=True):
        source = map(str.strip, (ROOT / "src/prime_rl" / file).read_text().splitlines())
        for line in filter(None, map(str.strip, block.splitlines())):
            assert line in source, f"{file} doesn't have this line, or not in this order: {line}"
