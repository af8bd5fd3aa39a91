"""Every command and every block of code in the README and the docs. A new one is found with no markup."""

import pytest

from tests.manual import PAGES, ROOT, snippets
from tests.snippet_checks import FOLDERS, check


@pytest.fixture(autouse=True)
def readers_folder(tmp_path, monkeypatch):
    from vllm.platforms import current_platform

    # vLLM's parser fails where it finds no platform, as on a CPU with our plugin off.
    monkeypatch.setattr(type(current_platform), "device_type", current_platform.device_type or "cpu")
    monkeypatch.chdir(tmp_path)
    for folder in FOLDERS:
        (tmp_path / folder).symlink_to(ROOT / folder)


def mistakes(page):
    found = []
    for snippet in snippets(page):
        try:
            check(snippet, page)
        except (Exception, SystemExit) as error:
            found.append(f"line {snippet.line}, {snippet.text.splitlines()[0]!r}: {type(error).__name__}: {error}")
    return found


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_each_command_and_block_is_valid(page):
    found = mistakes(page.read_text())
    assert not found, "\n".join(found)


def block(language, code):
    return f"```{language}\n{code}\n```"


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        (block("yaml", "a: 1"), "no check for a block in the language 'yaml'"),
        (block("", "uv run rl @ reverse_text/tiny"), "no check for a block in the language ''"),
        (block("sh", "uv run train @ my.toml"), "no check for the program 'train'"),
        (block("sh", "cd x && A=1 uv run rl @ my.toml \\\n  --max-stepz 3 > log  # a comment"), "max_stepz"),
        (block("console", "$ uv run rollouts RUN --step last\nIts output"), "refused"),
        ("    uv run rl @ reverse_text/huge", "no config file reverse_text/huge"),
        ("    rll @ reverse_text/tiny", "no check for the program 'rll'"),
        ("| a |\n|---|\n| `uv run export-model RUN` |", "refused"),
        ("`evals RUN --steps ten`", "steps"),
        ("`sft @ my.toml --orchestrator.batch-size 8`", "orchestrator"),
        ("Add `--trainer.loss.type ppo2`.", "trainer.loss.type"),
        ("`rl @ my.toml --paired.grid.trainer.optim.rate 1,2`", "rate"),
        ("`uv run python scripts/check_gpu.py --device tpu`", "refused"),
        ("`scripts/gspo_trial.py dance`", "usage"),
        ("`scripts/gone.py`", "no such file"),
        ("`pytest tests/gone`", "gone"),
        ("`vllm serve MODEL --no-such-flag`", "SystemExit"),
        (block("toml", "[trainer.optim]\nlr = -1"), "trainer.optim.lr"),
        (block("toml", "rewards = 3"), "rewards"),
        (block("toml", "[inference.vllm]\nmax_num_sequences = 3"), "max_num_seqs"),
        ("    [trainer]\n    nothing = 1", "trainer.nothing"),
        ("`examples/largest.toml`:\n" + block("toml", "max_steps = 30\nseed = 1"), "largest.toml is different"),
        (block("python", "# examples/largest.py\ndef wrong(): ..."), "largest.py is different"),
        (block("sh", "python unsaved.py"), "no earlier block"),
        (block("toml", "# a.toml\norchestrator.group_size = 4") + "\n`sft @ a.toml`", "orchestrator"),
        (block("python", "import math\nmath.log(0)"), "math domain error"),
        (block("python", "import httpx\nfrom prime_rl.masks import Mask"), "ImportError"),
        (block("python", "import httpx\nhttpx.post(ulr)"), "ulr is not defined"),
        (
            block("python", "import httpx\nfrom prime_rl.masks import SamplingMasks as S\nS.from_lists([])"),
            "vocab_size",
        ),
        (block("json", '{"a": 1}\n{"a": }'), "JSONDecodeError"),
        (block("csv", "a,b\n1,2,3"), "differ in length"),
    ],
)
def test_a_mistake_or_an_unknown_kind_of_block_is_found(page, complaint):
    (found,) = mistakes(page)
    assert complaint in found.partition("': ")[2]
