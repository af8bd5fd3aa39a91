import datetime
import json
import random
from itertools import islice

import pytest
from pydantic import ValidationError

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.data import TableConfig
from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.sft import DemonstrationsConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.spec import compile_spec
from prime_rl.errors import UserError
from prime_rl.launcher.preflight import require_inputs
from prime_rl.orchestrator.sources import load_sources, load_tasks, sources_to_evaluate
from prime_rl.orchestrator.task_stream import HeldOut, TaskStream, eval_tasks, fields_of
from prime_rl.orchestrator.workers.rendering import opening_of
from prime_rl.run.folder import RunFolder
from prime_rl.run.run import Run
from prime_rl.tasks.demonstrations import demonstrations
from prime_rl.tasks.tables import load_table

ASK = [{"role": "user", "content": "2 + 2?"}]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, *lines):
    with open(name, "w") as file:
        file.writelines((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines)
    return name


def sums(numbers, name="sums.csv"):
    return write(name, "prompt,answer", *(f"{n} + 1?,{n + 1}" for n in numbers))


def source(path, rewards="exact_match", **data):
    return {"data": {"path": path, **data}, "rewards": rewards}


def split(train, *evals, seed=0, count=None):
    """The prompts that 600 groups train on, and those of the eval."""
    config = OrchestratorConfig(train={"source": [train]}, eval={"source": list(evals)})
    sources, named = load_sources(config)
    held = [eval_tasks(each, count) for each in sources_to_evaluate(config, sources, named)]
    groups = islice(TaskStream(sources, HeldOut(held), seed, {}), 600)
    return {group.task.data.prompt for group in groups}, [task.data.prompt for tasks in held for task in tasks]


def test_a_tenth_is_held_out_whatever_the_seed_and_is_never_trained_on():
    trained, held = split(source(sums(range(300))))
    assert 20 <= len(held) <= 40 and len(trained) == 300 - len(held) and trained.isdisjoint(held)
    assert split(source("sums.csv"), seed=1, count=5) == (trained, held[:5])


def test_held_out_rows_keep_their_order_and_keys_when_the_file_is_shuffled_and_grows():
    before = [each.key for each in load_table(TableConfig(path=sums(range(200)))).held_out]
    after = load_table(TableConfig(path=sums(random.Random(0).sample(range(300), 300))))
    assert [each.key for each in after.held_out if each.key in before] == before


def test_rows_with_one_prompt_stay_together_and_each_has_a_key_of_its_own():
    table = load_table(TableConfig(path=sums([*range(50), *range(50)]), eval_fraction=0.5))
    assert {each.asked for each in table.train}.isdisjoint(each.asked for each in table.held_out)
    assert len({each.key for each in (*table.train, *table.held_out)}) == 100


@pytest.mark.parametrize("fraction", [0.001, 0.999])
def test_a_small_table_has_a_row_on_each_side(fraction):
    table = load_table(TableConfig(path=sums(range(3)), eval_fraction=fraction))
    assert sorted([len(table.train), len(table.held_out)]) == [1, 2]


def test_an_eval_file_is_used_whole_and_none_of_its_prompts_is_trained_on():
    evals = {"data": {"path": sums(range(90, 110), "test.csv")}}
    trained, held = split(source(sums(range(100))), evals, count=2)
    assert trained == {f"{n} + 1?" for n in range(90)} and len(held) == 2
    assert len(split(source("sums.csv"), evals)[1]) == 20


def test_an_eval_source_that_names_the_training_file_gets_its_held_out_rows():
    assert split(source(sums(range(100))), source("./sums.csv")) == split(source("sums.csv"))


def test_an_eval_table_with_no_rewards_is_read_and_scored_as_the_training_one():
    for name in ("a.csv", "b.csv"):
        write(name, "question,answer", f"{name}?,1")
    train = {"source": [source("a.csv", prompt_column="question", system_prompt="Be brief.")]}
    _, (named,) = load_sources(OrchestratorConfig(train=train, eval={"source": [{"data": {"path": "b.csv"}}]}))
    assert [message["content"] for message in opening_of(eval_tasks(named, None)[0])] == ["Be brief.", "b.csv?"]
    assert (named.name, named.config.rewards[0].label) == ("b", "exact_match")


def test_a_conversational_table_differs_only_in_what_the_rewards_get():
    def held_out(**data):
        train = {"source": [source(sums(range(50)), system_prompt="Add.", **data)]}
        _, (named,) = load_sources(OrchestratorConfig(train=train, eval={"source": [{"data": {"path": "sums.csv"}}]}))
        return eval_tasks(named, None)

    for text, listed in zip(held_out(), held_out(conversational=True), strict=True):
        assert (text.key, opening_of(text)) == (listed.key, opening_of(listed))
        assert listed.example.prompt == [{"role": "user", "content": text.example.prompt}]


def test_cells_stay_text_unless_their_column_is_named_as_json():
    path = write("t.csv", "prompt,code,price,count,tags", "a,007,1.50,3,\"['x', 'y']\"", "b,NA,1e3,,[1]")
    table = load_table(TableConfig(path=path, json_columns=["Count", "tags"], eval_fraction=0))
    cells = [list(each.row.cells.values()) for each in table.train]
    assert cells == [["a", "007", "1.50", 3, ["x", "y"]], ["b", "NA", "1e3", None, [1]]]
    with pytest.raises(UserError, match=r"t\.csv, line 2: 'code' is read as JSON, and '007' isn't"):
        load_table(TableConfig(path=path, json_columns=["code"]))


def test_a_prompt_may_be_messages_in_any_format():
    from pyarrow import Table, parquet

    own = [{"role": "system", "content": "Mine."}, *ASK]
    parquet.write_table(Table.from_pylist([{"prompt": own, "day": datetime.date(2026, 1, 2)}]), "t.parquet")
    files = {
        write("t.jsonl", {"prompt": ASK}): "Ours.",
        write("pandas.csv", "prompt,n", f'"{ASK}",1'): "Ours.",
        "t.parquet": "Mine.",
    }
    for path, system in files.items():
        table = source(path, {"function": "regex", "kwargs": {"pattern": "4"}}, system_prompt="Ours.")
        (task,) = load_sources(OrchestratorConfig(train={"source": [table]}))[0][0].env.taskset
        assert opening_of(task) == [{"role": "system", "content": system}, *ASK]
    assert fields_of(task) == {"prompt": own, "day": datetime.date(2026, 1, 2)}


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        (
            [{"question": "a", "answer": 1}],
            "line 1: there is no column 'prompt' or 'instruction'; it has question, answer",
        ),
        ([{"prompt": "a", "answer": 1}, {"prompt": " "}], "line 2: 'prompt' must be text that is not blank"),
        ([{"prompt": [*ASK, {"role": "assistant", "content": "4"}]}], "line 1: .* must end with the user's"),
        ([{"prompt": "a", "answer": "\ud83d"}], "line 1: .* half of a character"),
        ([{"prompt": "a", "answer": 1}], "No row of t.jsonl is held out"),
        ([], "has no rows"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused_with_its_place(rows, complaint, tmp_path):
    config = OrchestratorConfig(train={"source": [source(write("t.jsonl", *rows))]}, eval={})
    with pytest.raises(UserError, match=complaint):
        load_tasks(config, Run(RunFolder(tmp_path), ModelConfig(), 1, 2048), None, trains=True)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({}, "needs a table"),
        ({"data": {}}, "set `path`"),
        ({"data": {"path": "sums.csv", "dataset_split": "test"}}, "dataset_split needs a `dataset`"),
        ({**source("sums.csv"), "env": {"taskset": {"id": "x"}}}, "can't have `data`"),
        (source("sums.csv", []), "no `rewards`"),
        (source("sums.csv", ["a.py:f", "b.py:f"]), "two rewards are named 'f'"),
        (source("sums.csv", {"function": "regex", "weight": 0}), "every weight is 0"),
        (source("absent.csv"), r"source\.0\.data\.path: .*absent\.csv does not exist"),
        (source("sums.csv", "absent.py:f"), r"source\.0\.rewards\.0\.function: .*absent\.py does not exist"),
    ],
)
def test_a_mistake_in_a_source_shows_in_a_dry_run(given, complaint):
    sums(range(3))
    with pytest.raises((ValidationError, UserError), match=complaint):
        config = RLConfig(model={"random": {}}, orchestrator={"train": {"source": [given]}})
        require_inputs(compile_spec(config))


def test_a_dataset_folder_serves_as_tasks_and_as_demonstrations(tmp_path):
    (tmp_path / "set" / "main").mkdir(parents=True)
    write("set/README.md", "---", "configs:", "- config_name: main", "  data_files: main/*", "---")
    write("set/main/train.csv", "Question,answer", "7?,007")
    data = {"dataset": "set", "dataset_subset": "main", "prompt_column": "question", "system_prompt": "Pad."}
    assert load_table(TableConfig(**data)).train[0].row["answer"] == "007"
    shown = next(demonstrations(DemonstrationsConfig(**data, completion_column="answer"), seed=0))
    assert [tuple(each.values()) for each in shown] == [("system", "Pad."), ("user", "7?"), ("assistant", "007")]


def test_demonstrations_may_be_messages_as_pandas_saves_them():
    messages = [*ASK, {"role": "assistant", "content": "4"}]
    config = DemonstrationsConfig(path=write("pandas.csv", "messages,n", f'"{messages}",1'))
    assert next(demonstrations(config, seed=0)) == messages


@pytest.mark.parametrize("remote", [[], ["orchestrator"]])
def test_a_warm_start_never_sees_a_prompt_that_a_table_holds_out(remote):
    trained, _ = split(source(sums(range(100))))
    own = {"data": {"path": "sums.csv", "completion_column": "answer"}}
    hosts = {"deployment": {"remote": remote}, "inference": {"host": "0.0.0.0"}}
    config = RLConfig(warm_start=own, orchestrator={"train": {"source": [source("sums.csv")]}}, **hosts)
    data = compile_spec(config).warm_start.data
    assert {each[0]["content"] for each in islice(demonstrations(data, seed=0), 200)} == trained


def test_a_held_out_row_is_not_trained_on_through_another_column():
    write("t.csv", "question,prompt,answer", *(f"{n}?,Say {n},{n}" for n in range(100)))
    train, evals = source("t.csv", prompt_column="question", json_columns=["answer"]), source("t.csv")
    trained, held = split(train, evals)
    assert len(trained) > 70 and held and trained.isdisjoint(prompt[4:] + "?" for prompt in held)
    own = {"data": {"path": "t.csv", "prompt_column": "question", "completion_column": "answer"}}
    config = RLConfig(warm_start=own, orchestrator={"train": {"source": [train]}, "eval": {"source": [evals]}})
    data = compile_spec(config).warm_start.data
    assert {each[0]["content"] for each in islice(demonstrations(data, seed=0), 200)} == trained
