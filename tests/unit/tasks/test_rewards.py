import textwrap

import pytest
import uvloop

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.sources import SourceConfig
from prime_rl.errors import UserError
from prime_rl.tasks.rewards import Replies, Rewards, TrainerState, try_rewards
from prime_rl.tasks.tables import load_table

TEXT = "prompt,Final answer,answer\n2 + 2?,007,4\n3 + 3?,x,six\n"
MESSAGES = '{"prompt": [{"role": "user", "content": "Hi"}], "tags": ["a"]}\n{"prompt": "Ho", "rare": 1}\n'


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(code, rewards="r.py:f", table=TEXT, **data):
        (tmp_path / "r.py").write_text(textwrap.dedent(code))
        (tmp_path / "t.csv").write_text(table)
        return SourceConfig(data={"path": "t.csv", "eval_fraction": 0, **data}, rewards=rewards)

    return make


def score(source):
    table = load_table(source.data)
    rewards = Rewards(source.rewards, table.columns)
    replies = Replies(table.train[0], ["4", "five"], [[1], [2, 3]], TrainerState(3, 10))
    episodes, metrics = uvloop.run(rewards.score(replies))
    return episodes, metrics, rewards.functions[0].function


def test_a_function_gets_the_keywords_that_trl_gives(source):
    code = """
        def f(completions, **kwargs):
            f.given = kwargs | {"completions": completions}
            kwargs["log_metric"]("seen", 1)
            kwargs["log_metric"]("seen", 3)
            kwargs["log_extra"]("column", completions)
            return [1, 0]
    """
    _, metrics, function = score(source(code))
    expected = {"prompts": ["2 + 2?"] * 2, "completions": ["4", "five"], "completion_ids": [[1], [2, 3]]}
    expected |= {"Final answer": ["007"] * 2, "final_answer": ["007"] * 2, "trainer_state": TrainerState(3, 10)}
    assert {name: function.given[name] for name in expected} == expected and metrics == {"seen": 2}
    given = score(source(code, table=MESSAGES))[2].given
    assert given["completions"][1] == [{"role": "assistant", "content": "five"}]
    assert (given["prompts"][0], given["rare"]) == ([{"role": "user", "content": "Hi"}], [None, None])


@pytest.mark.parametrize(
    "code",
    [
        "def f(prompts, completions, answer, **columns): return [c == a for c, a in zip(completions, answer)]",
        "def f(completions, *, final_answer, other=None): return (float(final_answer[0] == '007'), 0)",
        "async def f(completion_ids): return [2 - len(ids) for ids in completion_ids]",
        "import numpy\ndef f(**kwargs): return numpy.float32([1, 0])",
        "import functools\nf = functools.partial(lambda top, completions: [top, 0], 1)",
        "class Judge:\n  async def __call__(self, completions): return [1, 0]\nf = Judge()",
        "from functools import *\ndef g(completions, n): return [n, 0]\nf = update_wrapper(partial(g, n=1), g)",
        "import functools\ndef g(texts): return [1, 0]\n@functools.wraps(g)\ndef f(completions): return g(completions)",
        "import functools\ndef g(completions): return [1, 0]\n@functools.wraps(g)\ndef f(*a, **kw): return g(*a, **kw)",
        "import asyncio\ndef f(completions): return asyncio.run(asyncio.sleep(0.001, [1, 0]))",
        "import signal\ndef f(completions):\n  signal.signal(10, signal.signal(10, print))\n  return [1, 0]",
    ],
)
def test_any_kind_of_function_runs(source, code):
    assert [each.reward for each in score(source(code))[0]] == [1, 0]


def test_an_async_function_can_follow_one_that_runs_a_loop_of_its_own(source):
    code = """
        import asyncio
        def f(completions):
            asyncio.run(asyncio.sleep(0.001))
            raise ValueError
        async def g(completions): return await asyncio.sleep(0.001, [1, 0])
    """
    first, _ = score(source(code, ["r.py:f", "r.py:g"]))[0]
    assert first.rewards == {"f": None, "g": 1} and "ValueError" in first.dropped.detail


def test_the_reward_is_the_weighted_sum_of_the_parts_that_apply(source):
    code = """
        def f(completions, tags, give):
            assert completions.pop() and tags[0].pop() and tags[1]  # no other function sees this
            return [give, None]
        def logged(completions): return [5, 6]
    """
    rewards = [{"function": "r.py:f", "name": f"f{n}", "weight": n / 4, "kwargs": {"give": n}} for n in (1, 2)]
    first, second = score(source(code, [*rewards, {"function": "r.py:logged", "weight": 0}], MESSAGES))[0]
    assert (first.rewards, first.reward) == ({"f1": 1, "f2": 2, "logged": 5}, 1.25)
    assert (second.rewards, second.reward) == ({"f1": None, "f2": None, "logged": 6}, None)


def test_nan_spoils_one_rollout(source):
    good, bad = score(source("def f(completions): return [1, float('nan')]"))[0]
    assert not good.dropped and "the reward `r.py:f` returned nan for t.csv, line 2" in bad.dropped.detail


def test_an_exception_spoils_its_group(source):
    for each in score(source("def f(completions):\n  return [int(c) for c in completions]"))[0]:
        assert (
            "r.py, line 2: the reward `r.py:f` failed on t.csv, line 2: ValueError: invalid literal"
            in each.dropped.detail
        )


@pytest.mark.parametrize(
    ("code", "rewards", "complaint"),
    [
        ("def f(completions): return 1.0", "r.py:f", r"`r.py:f` must return a list of 8 numbers for t.csv, line 2"),
        ("def f(completions): return [1.0]", "r.py:f", "one for each completion, and returned 1"),
        ("def f(completions): return ['1'] * 8", "r.py:f", r"and returned \['1'"),
        ("def f(completions): pass", "r.py:f", "and returned None"),
        ("def f(completions, solution): pass", "r.py:f", "'solution'.* the table has prompt, Final answer, answer"),
        ("def f(**kw): kw['solution']", "r.py:f", "KeyError: 'solution'.* the table has"),
        ("def f(completions): completions[0][0]['content']", "r.py:f", "each completion is text.*conversational"),
        ("def f(completions): re.search", "r.py:f", "NameError"),
        ("def g(): pass", "r.py:f", "has no function `f`. It has: g"),
        ("", "correct", "no built-in reward `correct`. There are: exact_match, last_number, math_answer, regex"),
        ("", "last_number", "`last_number` failed on t.csv, line 3: the column 'answer' must hold a number"),
        ("", {"function": "exact_match", "kwargs": {"column": "a"}}, "needs the column 'a'"),
        ("", {"function": "exact_match", "kwargs": {"case": 1}}, "no setting `case`. It has: column, ignore_case"),
        ("", "regex", "missing a required argument: 'pattern'"),
        ("", {"function": "regex", "kwargs": {"pattern": "("}}, "is not valid"),
    ],
)
def test_a_mistake_shows_before_any_server_starts(source, code, rewards, complaint):
    with pytest.raises(UserError, match=complaint):
        try_rewards(OrchestratorConfig(train={"source": [source(code, rewards)]}), max_steps=1)


@pytest.mark.parametrize("body", ["int(completions[0])", "re.search('<a>', completions[0])[0]", "time.sleep(60)"])
def test_the_trial_leaves_to_the_run_what_a_made_up_reply_may_have_caused(source, body, tmp_path):
    code = f"import re, time\ndef f(completions):\n  open('called', 'w').close()\n  {body}"
    try_rewards(OrchestratorConfig(train={"source": [source(code)]}, env_timeout_s=0.2), max_steps=1)
    assert (tmp_path / "called").exists()


def test_the_trial_ends_though_a_reward_hangs_in_a_pool(source):
    code = """
        import concurrent.futures, threading
        def f(completions):
            release = threading.Event()
            try:
                with concurrent.futures.ThreadPoolExecutor() as pool:
                    pool.submit(release.wait, 60).result()
            except KeyboardInterrupt as error:
                f.interrupted_twice = isinstance(error.__context__, KeyboardInterrupt)
                raise
            finally:
                release.set()
    """
    made = source(code)
    try_rewards(OrchestratorConfig(train={"source": [made]}, env_timeout_s=0.2), max_steps=1)
    assert Rewards(made.rewards, []).functions[0].function.interrupted_twice


VERL = '{"prompt": "2 + 2?", "Reward Model": {"style": "rule", "ground_truth": "4"}}\n'
SAVED = """prompt,answer,reward_model\n2 + 2?,"[""4"", ""four""]","{'style': 'rule', 'ground_truth': '4'}"\n"""
FLATTENED = "prompt,reward_model.ground_truth\n2 + 2?,4\n"


@pytest.mark.parametrize("function", ["exact_match", "last_number", "prime_rl.rewards.math_answer"])
@pytest.mark.parametrize(("table", "json_columns"), [(VERL, []), (SAVED, ["reward_model"]), (FLATTENED, [])])
def test_a_built_in_reward_reads_a_dotted_column(source, function, table, json_columns):
    reward = {"function": function, "kwargs": {"column": "reward_model.ground_truth"}}
    assert [each.reward for each in score(source("", reward, table, json_columns=json_columns))[0]] == [1, 0]


@pytest.mark.parametrize("function", ["exact_match", "last_number", "math_answer"])
@pytest.mark.parametrize(
    ("table", "column", "complaint"),
    [
        (VERL, "reward_model", 'line 1.* is a dict.*"reward_model.ground_truth"'),
        (VERL, "reward_model.truth", "has no key 'truth', only: style, ground_truth"),
        ("prompt,answer\nWhy?,\nHow?, \n", "answer", "no answer in any row"),
        (SAVED, "answer", "line 2.* looks like a list.*data.json_columns"),
        (SAVED, "reward_model", "looks like a list or a dict"),
        (SAVED, "reward_model.ground_truth", 'add "reward_model" to `data.json_columns`'),
    ],
    ids=["dict", "misspelt key", "empty", "list as text", "dict as text", "key of text"],
)
def test_an_answer_that_no_reply_could_match_is_named_at_the_start(source, function, table, column, complaint):
    sources = [source("", {"function": function, "kwargs": {"column": column}}, table)]
    with pytest.raises(UserError, match=complaint):
        try_rewards(OrchestratorConfig(train={"source": sources}), max_steps=1)
