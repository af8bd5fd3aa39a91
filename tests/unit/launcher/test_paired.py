"""Grids, and going on with one. Training itself is left to the paired run in `integration/test_rl.py`."""

import json
import re
import tomllib

import pytest
import tomli_w
from msgspec.structs import replace

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.paired import point_name
from prime_rl.errors import UserError
from prime_rl.files.records import read_record, write_record
from prime_rl.launcher import paired
from prime_rl.launcher.commands import run_training
from prime_rl.launcher.paired import arm_configs
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import REWARD, write_metrics
from prime_rl.run.run import RunInfo

LR = "paired.grid.trainer.optim.lr"
STUDY = """
[paired]
arms.on = {}
arms.off.orchestrator.train.sampling.replay = false
arms.whole.orchestrator.train.sampling.top_p = 1
[paired.grid]
"orchestrator.train.sampling.top_p" = [0.8, 0.95]
trainer.loss.type = ["ipo", "gspo"]
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(flags="", text=""):
        (tmp_path / "grid.toml").write_text(text)
        return load_config(RLConfig, f"@ reverse_text/tiny @ grid.toml --monitors.wandb.mode disabled {flags}".split())

    return load


def planned(config):
    return {run.run.name: run for _, run in arm_configs(config, config.paired, "group")}


@pytest.fixture
def launch(load, monkeypatch, no_preflight):
    """Runs a pair with the processes of each run left out, and with faults in some. Gives the runs that started."""
    monkeypatch.setattr("prime_rl.analysis.compare.publish.render_report", lambda *_: "")

    def launch(flags, faults=None):
        def without_processes(spec, folder, *_):
            launch.started.append(folder.path.name)
            write_metrics(folder.metrics, [{"step": 1, REWARD: 0.5}])
            if fault := (faults or {}).get(folder.path.name):
                raise fault

        launch.started = []
        monkeypatch.setattr("prime_rl.launcher.launch._run", without_processes)
        config = load(f"--no-paired.warm-up --max-steps 1 {flags}")
        paired.run_pair(config)
        return launch.started

    return launch


def test_the_grid_is_crossed_with_arms_and_seeds_except_where_an_arm_sets_the_key(load):
    config = load("--paired.seeds 3,4", STUDY)
    runs = planned(config)
    assert len(runs) == (2 * 4 + 2) * 2 and all(name.endswith("-seed3") for name in list(runs)[:10])
    assert list(runs)[:3] == [
        "on,top_p=0.8,loss.type=ipo-seed3",
        "off,top_p=0.8,loss.type=ipo-seed3",
        "whole,loss.type=ipo-seed3",
    ]
    off, whole = runs["off,top_p=0.8,loss.type=gspo-seed4"], runs["whole,loss.type=gspo-seed4"]
    sampling = off.orchestrator.train.sampling
    assert (off.seed, off.starting_seed, off.trainer.loss.type) == (4, 0, "gspo")
    assert (sampling.top_p, sampling.replays, whole.orchestrator.train.sampling.top_p) == (0.8, False, 1)
    assert RLConfig.model_validate(tomllib.loads(tomli_w.dumps(config.as_data()))) == config


def test_flags_replace_add_and_drop_keys_however_the_file_spelt_them(load):
    flags = f"--paired.grid.orchestrator.train.sampling.top-p .5 --no-paired.grid.trainer.loss.type --{LR} 1e-4,2e-5"
    grid = load(f"{flags} --paired.grid.model.name 007,a/b", STUDY).paired.grid
    assert grid == {
        "orchestrator.train.sampling.top_p": [0.5],
        "trainer.optim.lr": [1e-4, 2e-5],
        "model.name": ["007", "a/b"],
    }
    assert list(planned(load("--no-paired.grid", STUDY))) == ["on", "off", "whole"]


def test_arms_and_the_grid_can_unset_a_key_and_be_saved(load):
    flags = "--orchestrator.eval.interval 5 --paired.arms.a.orchestrator.eval.interval None"
    config = load(f"{flags} --ckpt.interval 9 --paired.grid.ckpt.interval None,2")
    saved = RLConfig.model_validate(tomllib.loads(tomli_w.dumps(config.as_data())))
    found = {name: (run.orchestrator.eval.interval, run.ckpt.interval) for name, run in planned(saved).items()}
    assert found == {"a,ckpt.interval=unset": (None, None), "a,ckpt.interval=2": (None, 2)}


def test_arms_and_the_grid_edit_items_of_a_list(load):
    source = "orchestrator.train.source.0"
    text = f"[paired]\narms.a.{source}.ratio = 2\ngrid.{source}.env.taskset.prompts.generate.max_words = [5, 6]"
    (source,) = planned(load(text=text))["a,max_words=6"].orchestrator.train.source
    assert (source.name, source.ratio) == ("reverse-text", 2)
    assert source.env["taskset"]["prompts"]["generate"] == {"min_words": 2, "max_words": 6}


def test_an_arm_that_numbers_whole_items_gives_the_whole_list(load):
    text = """orchestrator.client.base_url = ["http://a", "http://b"]
    [paired]
    grid.orchestrator.train.source.0.ratio = [2]
    [paired.arms.a.orchestrator]
    client.base_url.0 = "http://c"
    train.source.0 = { name = "other", env.taskset.id = "other" }"""
    (run,) = planned(load("--paired.arms.a.orchestrator.train.source.0.env.taskset.size 5", text)).values()
    (source,) = run.orchestrator.train.source
    assert (source.env, source.ratio) == ({"taskset": {"id": "other", "size": 5}}, 2)
    assert run.orchestrator.client.base_url == ["http://c"]


def test_names_are_readable_distinct_and_fit_for_a_folder():
    def name(value):
        return point_name(None, {"a.b": value}, ["a.b"])

    assert [name(value) for value in (1e-5, 1.0, -1, True, "bf16")] == ["b=1e-05", "b=1", "b=-1", "b=true", "b=bf16"]
    odd = ["../x", "y/x", "", "a b", "a\nb", "é", "x" * 300, "x" * 301, {"k": 1}, [1, 2], "http://me:hush@host:1/"]
    names = [name(value) for value in odd]
    assert len(set(names)) == len(odd) and "hush" not in str(names)
    assert all(re.fullmatch(r"b=[\w.+-]{1,32}", each, re.ASCII) for each in names)
    both = {"trainer.optim.lr": 1, "warm_start.optim.lr": 2}
    assert point_name("a", both, both) == "a,trainer.optim.lr=1,warm_start.optim.lr=2"
    long = [point_name("a" * 128, {"b": value}, ["b"]) for value in (1, 2)]
    assert long[0] != long[1] and len(f"{long[0]}-seed{2**32}") <= 128


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid.trainer.optim.lr = 1e-4", f"grid.toml, line 2: {LR}: this must be a list"),
        ('grid."trainer.optim.lr" = []', f"grid.toml, line 2: {LR}: this must be a list of one value or more"),
        ("grid.trainer.optim.lr = [1, 2, 1.0]", "1.0 is in the list twice"),
        ("grid.seed = [1, 2]", "line 2: paired.grid.seed: give the seeds as `paired.seeds`"),
        ("grid.run.name = ['a']", "all arms share this key"),
        ("grid.max_steps = false", "no grid key 'max_steps' to drop"),
        ("seeds = [1, 2]", "nothing to compare"),
        ("grid.max_steps = [1]\narms.a.max_steps = 2", "every arm sets max_steps itself"),
        ("grid.max_steps = [1]\nbaseline = 'a'", "The arms: max_steps=1"),
        (
            "grid.trainer.optim.lrr = [1, 2]",
            "In lrr=1; lrr=2: paired.grid: trainer.optim.lrr: unknown key. The nearest valid one is `lr`",
        ),
        (
            "grid.trainer.optim.lr = [1, -1]",
            "In lr=-1: paired.grid: trainer.optim.lr: this should be greater than or equal to 0",
        ),
        ("grid.seq_len = [128, 40]", "In seq_len=40: orchestrator.train.sampling.max_completion_tokens leaves no"),
        ("grid.max_steps = [1]\narms.a.seq_lenn = 1", "In a,max_steps=1: paired.arms.a: seq_lenn: unknown key"),
        ("grid.trainer.loss.max_prob_gap = [0.1]\narms.a.trainer.loss.type = 'ppo'", "does not use this key"),
    ],
)
def test_a_mistake_is_named_before_anything_is_made(load, tmp_path, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        config = load(text=f"[paired]\n{text}")
        paired.run_pair(config)
    assert not (tmp_path / "outputs").exists()


def test_only_the_runs_that_are_missing_are_run(launch, tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        launch(f"--{LR} 1,2,3", {"lr=2": KeyboardInterrupt()})
    assert launch(f"--{LR} 1,2,3 --resume") == ["lr=2", "lr=3"]
    assert launch(f"--{LR} 0.5,1,2 --resume --dry-run") == []
    assert "2 of 3 runs have finished, and are kept.\nRuns to do: 1\n  lr=0.5\n" in capsys.readouterr().out
    more = launch(f"--{LR} 0.5,1 --paired.seeds 0,1 --resume")
    assert more == ["lr=0.5-seed0", "lr=0.5-seed1", "lr=1-seed1"]
    arms = json.loads((tmp_path / "outputs/grid/comparison.json").read_text())["arms"]
    assert {arm["name"]: [run["seed"] for run in arm["runs"]] for arm in arms} == {"lr=0.5": [0, 1], "lr=1": [0, 1]}
    assert launch(f"--{LR} 0.5,1,2 --paired.seeds 1 --resume") == ["lr=2-seed1"]


def test_changed_settings_are_warned_of_and_only_another_model_is_refused(launch, tmp_path, capsys):
    grid, pair = f"--{LR} 1,2", tmp_path / "outputs/grid"
    with pytest.raises(UserError, match="failed"):
        launch(grid, {"lr=2": UserError("out of memory")})
    (pair / "lr=1/checkpoints/step_1").mkdir(parents=True)
    saved = (pair / "configs/resolved.toml").read_text()
    with pytest.raises(UserError, match=r"another model: model.random.num_layers was 3"):
        launch(f"{grid} --resume --model.random.num-layers 2")
    assert not launch.started and (pair / "configs/resolved.toml").read_text() == saved
    (pair / "lr=1/checkpoints/step_1").rmdir()
    free = "--trainer.micro-batch-tokens 512 --ckpt.interval 2 --orchestrator.concurrency.env-workers 2"
    launch(f"{grid} --resume --dry-run {free}")
    assert "Warning" not in capsys.readouterr().out
    assert launch(f"{grid} --resume --orchestrator.group-size 4") == ["lr=2"]
    before, _, after = capsys.readouterr().out.partition("Report: ")
    assert all("Warning: In lr=1: orchestrator.group_size was 8, and is now 4." in text for text in (before, after))
    assert "orchestrator.group_size" in json.loads((pair / "comparison.json").read_text())["arms"][0]["settings"]


def test_more_steps_go_to_every_run_with_a_warning_of_the_schedule(launch, tmp_path, capsys):
    launch(f"--{LR} 1,2")
    (tmp_path / "outputs/grid/lr=1/checkpoints/step_1").mkdir(parents=True)
    launch(f"--{LR} 1,2 --resume --max-steps 2 --dry-run")
    said = capsys.readouterr().out
    assert "In lr=1: max_steps was 1, and is now 2, so the learning rates" in said and "Runs to do: 2" in said


def test_each_arm_with_code_of_its_own_is_checked_first(load, monkeypatch, no_preflight):
    tried = []
    monkeypatch.setattr(paired, "preflight", lambda run, *_, thorough: tried.append(run))
    text = """orchestrator.train.source = [{ data.path = "a.csv", rewards = ["exact_match"] }]
    paired.grid.orchestrator.train.source.0.rewards = [["a.py:f"], ["b.py:g"]]"""
    config = load(f"--{LR} 1,2", text)
    paired._check_each(config, config.paired)
    assert [run.orchestrator.train.source[0].rewards[0].function for run in tried] == ["a.py:f", "b.py:g"]


def test_a_failing_run_costs_no_other_and_is_tried_again(launch, tmp_path):
    grid, diverged = f"--{LR} 9,1 --paired.seeds 0,1", UserError("It diverged.\nThe log's tail")
    with pytest.raises(UserError, match=r"2 of 4 runs failed.\nIn lr=9-seed0; lr=9-seed1: It diverged.\nWith --resume"):
        launch(grid, dict.fromkeys(["lr=9-seed0", "lr=9-seed1"], diverged))
    assert len(launch.started) == 4 and (tmp_path / "outputs/grid/comparison.json").exists()
    assert launch(f"{grid} --resume") == ["lr=9-seed0", "lr=9-seed1"]
    with pytest.raises(UserError, match="2 of 4 runs failed"):
        launch(f"{grid} --clean", dict.fromkeys(["lr=9-seed0", "lr=1-seed0"], diverged))
    assert launch.started == ["lr=9-seed0", "lr=1-seed0"]


def test_a_resume_names_the_kept_runs_whose_code_has_been_edited(launch, tmp_path, capsys):
    flags = f"--{LR} 1,2 --trainer.loss.type custom --trainer.loss.import-path loss.py:loss"
    (tmp_path / "loss.py").write_text("")
    launch(flags)
    (tmp_path / "outputs/grid/lr=1/weights").mkdir()
    (tmp_path / "loss.py").write_text("SCALE = 2")
    assert launch(f"{flags} --resume") == []
    assert "Warning: In lr=1: loss.py has been edited." in capsys.readouterr().out


def test_a_requeued_pair_keeps_its_finished_runs(launch, load, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(KeyboardInterrupt):
        launch(f"--{LR} 1,2 --clean", faults := {"lr=2": KeyboardInterrupt()})
    faults.clear()
    marker = RunFolder(tmp_path / "outputs/grid/lr=2").marker
    write_record(marker, replace(read_record(marker, RunInfo), launched_at_step=3))
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    launch.started.clear()
    run_training(load(f"--no-paired.warm-up --max-steps 1 --{LR} 1,2 --clean"))
    assert launch.started == ["lr=2"]
    assert read_record(marker, RunInfo).launched_at_step == 3  # by which a later requeue judges `ckpt.skip_optimizer`
