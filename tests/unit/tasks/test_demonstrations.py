"""The order and the mix of `sft`'s data, and the settings that can't go together."""

import json
from collections import Counter
from itertools import islice

import pytest

from prime_rl.configs.commands import RLConfig, SFTConfig
from prime_rl.configs.data import TableConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.sft import DemonstrationsConfig
from prime_rl.configs.spec import compile_spec
from prime_rl.errors import UserError
from prime_rl.tasks.demonstrations import demonstrations, validation_set
from prime_rl.tasks.tables import load_table

SIZES = {"a": 2, "b": 5, "c": 400}
CARD = "---\nconfigs:\n" + "".join(
    f"- config_name: {name}\n  data_files:\n  - split: train\n    path: {name}.jsonl\n"
    f"  - split: test\n    path: {name}_test.jsonl\n"
    for name in SIZES
)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("dataset")).joinpath("README.md").write_text(CARD + "---\n")
    for name, size in SIZES.items():
        for file, prompts in {name: [f"{name}{n}" for n in range(size)], f"{name}_test": [name.upper()]}.items():
            rows = (json.dumps({"prompt": prompt, "completion": "yes"}) for prompt in prompts)
            (folder / f"{file}.jsonl").write_text("\n".join(rows))
    return folder


def asked(conversations):
    return [messages[-2]["content"] for messages in conversations]


def first(count, run_seed=0, **settings):
    return asked(islice(demonstrations(DemonstrationsConfig(**settings), run_seed), count))


def test_each_epoch_has_every_row_once_in_the_order_that_the_seed_decides(dataset):
    data, rows = {"path": dataset / "b.jsonl"}, ["b0", "b1", "b2", "b3", "b4"]
    shuffled = first(10, **data)
    assert sorted(shuffled[:5]) == sorted(shuffled[5:]) == rows and shuffled[:5] != shuffled[5:]
    assert first(10, run_seed=1, seed=0, **data) == shuffled != first(10, run_seed=1, **data)
    assert first(10, shuffle=False, **data) == rows * 2


@pytest.mark.parametrize(
    ("settings", "epoch"),
    [
        ({}, "a0 b0 a1 b1 a0 b2 a1 b3 a0 b4"),
        ({"stopping_strategy": "first_exhausted"}, "a0 b0 a1 b1"),
        ({"splits": ["train", "test"]}, "a0 B a1 B"),
    ],
)
def test_subsets_take_turns_until_the_epoch_ends(settings, epoch, dataset):
    assert first(20, name=str(dataset), subsets=["a", "b"], shuffle=False, **settings) == (epoch.split() * 5)[:20]


def test_probabilities_weigh_the_subsets_whatever_their_sizes(dataset):
    drawn = first(1500, name=str(dataset), subsets=["a", "c"], probabilities=[3, 1])
    assert Counter(prompt[0] for prompt in drawn)["a"] / 1500 == pytest.approx(0.75, abs=0.04)


def test_the_built_in_task_validates_on_prompts_that_it_never_trains_on():
    prompts = {"prompts": {"generate": {"count": 200}}}
    held_out = asked(validation_set(DemonstrationsConfig(**prompts), 0))
    assert held_out and set(held_out).isdisjoint(first(400, **prompts))


def test_sft_leaves_out_the_rows_that_its_evals_take(dataset):
    table = {"path": dataset / "c.jsonl"}
    source = {"name": "c", "data": table | {"eval_fraction": 0.5}, "rewards": ["mine.py:mine"]}
    trained = set(
        asked(islice(demonstrations(compile_spec(SFTConfig(data=table, eval={"source": [source]})).sft.data, 0), 800))
    )
    held_out = {example.asked for example in load_table(TableConfig(**source["data"])).held_out}
    assert held_out and trained == {f"c{n}" for n in range(400)} - held_out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch-size 4 --data.batch-size 4", "counts packed rows"),
        ("--data.batch-size 3 --data.micro-batch-size 2", "multiple of micro_batch_size"),
        ("--data.type fake --data.name a/b", "does not use name"),
        ("--data.length variable", 'needs type = "fake"'),
        ("--data.name a/b --data.path c", "only one of"),
        ("--data.path c --data.splits train", "needs a `dataset`"),
        ("--val.data.path c --val.data.dataset-split test", "dataset_split needs a `dataset`"),
        ("--data.conversations c --data.dataset-subset main", "dataset_subset needs a `dataset`"),
        ("--data.name a/b --data.subsets a,b --data.splits train", "each of the 2 subsets"),
        ("--data.name a/b --data.subsets a,b --data.probabilities 1", "each of the 2 subsets or splits"),
        ("--no-data.loss-mask.assistant", "nothing to learn"),
        ("--val.data.type fake", "has no end"),
        ("--data.name a/b --val.data.seq-len 64", "val.data needs a `path` or a `dataset`"),
        ("--inference", "only serve evals"),
        ("--eval", r"add an \[\[eval.source\]\]"),
        ("--eval.source.0.env.taskset.id x --deployment.num-servers 0", "needs eval.client.base_url"),
        ("--eval.source.0.env.taskset.id x --slurm.num-train-nodes 2", "num_infer_nodes"),
        ("--resume --clean", "contradict"),
    ],
)
def test_settings_that_contradict_each_other_are_named(flags, message):
    with pytest.raises(UserError, match=message):
        compile_spec(load_config(SFTConfig, flags.split()))


def test_rl_refuses_to_skip_a_data_loader_that_it_does_not_have():
    with pytest.raises(UserError, match="is for `sft`"):
        compile_spec(load_config(RLConfig, ["--ckpt.skip-dataloader"]))
