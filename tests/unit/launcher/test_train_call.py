"""What `train` makes of its arguments. A whole run is in `integration/test_train.py`."""

import functools
import threading
from pathlib import Path

import datasets
import pandas
import pytest

from prime_rl import script, train
from prime_rl.errors import UserError
from prime_rl.rewards import regex
from prime_rl.tasks.tables import load_table

ROWS = [{"prompt": f"{n} + 1?", "answer": n + 1} for n in range(20)]


@pytest.fixture
def launched(tmp_path, monkeypatch):
    """The source of the spec that a call launches, and its table's rows."""
    monkeypatch.chdir(tmp_path)
    found = []

    def launch(spec, **_):
        (source,) = spec.orchestrator.sources()[0]
        table = load_table(source.data)
        found[:] = spec, source, sorted((each.row.cells for each in (*table.train, *table.held_out)), key=str)

    monkeypatch.setattr("prime_rl.launcher.train.launch", launch)
    return lambda *arguments, **settings: train(*arguments, **settings) and found


@pytest.mark.parametrize("kind", ["list", "generator", "dataset", "frame", "path", "table"])
def test_rows_may_come_in_any_usual_form(launched, kind):
    pandas.DataFrame(ROWS).to_parquet("sums.parquet")
    data = {
        "list": ROWS,
        "generator": iter(ROWS),
        "dataset": datasets.Dataset.from_list(ROWS).with_format("numpy"),
        "frame": pandas.DataFrame(ROWS),
        "path": Path("sums.parquet"),
        "table": {"dataset": ROWS, "eval_fraction": 0.5},
    }[kind]
    _, _, rows = launched("model", data, "exact_match")
    assert rows == sorted(ROWS, key=str) and type(rows[0]["answer"]) is int


def test_keywords_win_over_files_and_built_in_rewards_go_by_their_names(launched):
    rewards = [functools.partial(regex, pattern="a"), {"function": lambda completions: [], "weight": 0.5}]
    spec, source, _ = launched("mine", ROWS, rewards, config="reverse_text/tiny", orchestrator={"batch_size": 16})
    assert (spec.run_dir.name, spec.seq_len, spec.orchestrator.batch_size) == ("tiny", 128, 16)
    assert (spec.model.name, spec.model.random) == ("mine", None)
    found = [(each.function, each.kwargs, each.weight) for each in source.rewards]
    assert found == [("regex", {"pattern": "a"}, 1), ("<script>:reward", {}, 0.5)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_step": 3}, "max_step: unknown key. The nearest valid one is `max_steps`"),
        ({"data": ["1 + 1?"]}, "must be a dict of columns, and row 1 is"),
        ({"data": datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))}, "has the splits train"),
        ({"rewards": [lambda completions, lock=threading.Lock(): []]}, "`reward` can't be sent .*lock"),  # noqa: B008
        ({"slurm": {}}, "can't reach another host"),
    ],
)
def test_a_mistake_is_raised(launched, arguments, message):
    with pytest.raises(UserError, match=message):
        launched(**{"model": "model", "data": ROWS, "rewards": ["exact_match"]} | arguments)


def test_a_functions_digest_follows_its_code_and_constants_and_not_its_place():
    def digest(source):
        exec(source, names := {})
        with script.sharing({"<script>:f": names["f"]}):
            return script.function_digest("<script>:f")

    source = "BONUS, calls = 1, []\ndef g(x): return x + BONUS\ndef f(x): return [g(x) for _ in calls]"
    assert digest(source) == digest("\n\n# moved\n" + source)
    for each in (
        "import re\nA = re.compile('7')\ndef f(x): return A",
        "A = {'words': [{'7'}]}\nA['itself'] = A\ndef f(x): return A",
        "import contextlib\n@contextlib.contextmanager\ndef f(x): yield 7",
        "import contextlib\n@contextlib.contextmanager\ndef g(): yield 7\ndef f(x): return g()",
    ):
        assert digest(each) == digest(each) != digest(each.replace("7", "8"))
    assert (
        len({digest(source.replace(*edit)) for edit in [("", ""), ("= 1", "= 2"), ("+", "-"), ("g(x) for", "x for")]})
        == 4
    )
    with pytest.raises(UserError, match="in the memory of the script"):
        script.resolve("<script>:f")
