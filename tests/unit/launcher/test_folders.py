import shutil
from pathlib import Path

import pytest

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.shared import CheckpointConfig
from prime_rl.configs.spec import compile_spec
from prime_rl.errors import UserError
from prime_rl.files.atomic import partial_path, write_atomically
from prime_rl.launcher.folder import begin, claim, save_config
from prime_rl.launcher.preflight import require_inputs
from prime_rl.launcher.resume import (
    advice_after_stop,
    as_resumed,
    changed_settings,
    choose_checkpoint,
    lost_evals,
    rewind,
)
from prime_rl.run.checkpoints import flush_reports, keep_checkpoint, prune_checkpoints, seal_checkpoint
from prime_rl.run.folder import RunFolder, steps_in
from prime_rl.run.reports import overdue_evals


@pytest.fixture
def config(tmp_path):
    return lambda command="rl", **settings: compile_spec(RLConfig(output_dir=tmp_path, **settings), command)


@pytest.fixture
def folder(config):
    """A run that stopped after step 5, while writing its checkpoint."""
    with claim(config()) as folder:
        info = begin(config(), folder)
        save_config(config(), folder)
    for step in range(1, 6):
        write_atomically(folder.batch(step), b"")
        write_atomically(folder.report(step, "trainer"), b"")
    for step in (3, 4, 5):
        write_atomically(folder.broadcast(step) / "model.safetensors", b"of step %d" % step)
    for step in (2, 4):
        write_atomically(folder.checkpoint(step) / "state", b"weights")
        seal_checkpoint(folder.checkpoint(step), step, info.prime_rl_run_id, {"a": step})
    write_atomically(partial_path(folder.checkpoint(5)) / "state", b"wei")
    return folder


def test_a_used_folder_is_refused_until_it_is_cleaned(config, folder):
    with pytest.raises(UserError, match=r"--resume.*--clean"), claim(config()):
        pass
    assert steps_in(folder.checkpoints) == [2, 4]
    with claim(config(clean=True)):
        assert folder.checkpoints.exists()  # the checks come here
        begin(config(clean=True), folder)
        assert not folder.checkpoints.exists()


@pytest.mark.parametrize("name", ["thesis.tex", "run.json"])
def test_clean_leaves_a_folder_that_is_not_ours(config, tmp_path, name):
    write_atomically(tmp_path / "run" / name, b"{}")
    with pytest.raises(UserError, match="not one of our run folders"), claim(config(clean=True)):
        pass
    assert [path.name for path in (tmp_path / "run").iterdir()] == [name]


def test_two_launchers_cannot_share_a_folder(config):
    with claim(config()), pytest.raises(UserError, match="Another launcher"), claim(config(clean=True)):
        pass


def test_a_dry_run_changes_nothing_of_a_run(config, folder):
    before = folder.config.read_text()
    dry = config(dry_run=True, clean=True, seed=9)
    with claim(dry):
        begin(dry, folder)
        save_config(dry, folder)
    assert (folder.config.read_text(), steps_in(folder.checkpoints)) == (before, [2, 4])


def test_a_partial_checkpoint_is_ignored_and_the_last_whole_one_resumes(config, folder):
    assert choose_checkpoint(config(resume={}), folder).data_position == {"a": 4}
    rewind(folder, 4)
    assert steps_in(folder.batches) == steps_in(folder.reports) == [1, 2, 3, 4]
    assert sorted(path.name for path in folder.checkpoints.iterdir()) == ["step_2", "step_4"]


def test_a_damaged_checkpoint_is_refused_with_the_way_to_the_one_before(config, folder):
    (folder.checkpoint(4) / "state").write_bytes(b"weighTs")
    with pytest.raises(UserError, match=r"damaged.*--resume.step 2"):
        choose_checkpoint(config(resume={}), folder)
    assert choose_checkpoint(config(resume={"step": 2}), folder).step == 2
    rewind(folder, 2)
    assert steps_in(folder.checkpoints) == [2]
    assert len(list(folder.checkpoints.glob("set_aside_*/step_4/state"))) == 1


def test_a_changed_setting_is_reported_and_another_model_refused(config, folder):
    assert changed_settings(config(trainer={"optim": {"lr": 0.5}}), folder) == [
        "Changed: trainer.optim.lr was 1e-06, and is now 0.5."
    ]
    with pytest.raises(UserError, match=r"model\.name"):
        changed_settings(config(model={"name": "other"}), folder)
    with pytest.raises(UserError, match="past max_steps"):
        choose_checkpoint(config(resume={}, max_steps=3), folder)


def test_a_resume_names_a_damaged_config(config, folder):
    folder.config.write_text("seed =")
    with pytest.raises(UserError, match=r"resolved\.toml is damaged"):
        changed_settings(config(), folder)


def test_a_changed_secret_is_not_shown(config, folder):
    source = {"name": "judged", "env": {"taskset": {"id": "reverse-text", "api_key": "first-secret"}}}
    save_config(config(orchestrator={"train": {"source": [source]}}), folder)
    source["env"]["taskset"]["api_key"] = "second-secret"
    (change,) = changed_settings(config(orchestrator={"train": {"source": [source]}}), folder)
    assert "api_key was" in change and "-secret" not in change


def test_a_resume_reports_only_what_the_user_changed(config, folder, monkeypatch):
    assert changed_settings(config(ckpt={"interval": 2}), folder) == ["Changed: ckpt.interval was unset, and is now 2."]
    assert changed_settings(config(ckpt=False), folder) == ["Changed: ckpt was set, and is now False."]
    stored = RunFolder(Path(__file__).parents[2] / "stored/v1")  # it lacks the keys that are newer
    flags = ["@", str(stored.config), "--orchestrator.train.source.0.ratio", "2", "--resume"]
    monkeypatch.chdir(stored.path.parents[2])  # its `output_dir` is relative
    assert changed_settings(compile_spec(as_resumed(load_config(RLConfig, flags))), stored) == [
        "Changed: orchestrator.train.source.0.ratio was 1.0, and is now 2.0."
    ]


def test_an_eval_that_the_checkpoint_has_overtaken_is_redone_if_its_weights_are_left(config, folder):
    every_step = config(orchestrator={"eval": {"interval": 1}})
    write_atomically(folder.broadcast(2) / "nccl.json", b"")
    rewind(folder, 4)
    assert lost_evals(every_step, folder, 4) == [1, 2]
    assert overdue_evals(folder, every_step.orchestrator.eval, 4, 20, 3) == [3]
    write_atomically(folder.broadcast(1) / "model.safetensors", b"only the start of a chain")
    assert overdue_evals(folder, every_step.orchestrator.eval, 4, 20, 1) == [3]
    shutil.rmtree(folder.broadcast(1))
    write_atomically(folder.report(3, "eval"), b"")
    assert overdue_evals(folder, every_step.orchestrator.eval, 4, 20, 3) == []
    assert overdue_evals(folder, every_step.orchestrator.eval, 1, 20, 3) == [0]
    assert overdue_evals(folder, every_step.orchestrator.eval, 0, 20, 3) == overdue_evals(folder, None, 4, 20, 3) == []


def test_no_resume_deletes_weights_that_its_checkpoint_lacks(config, folder):
    for step in (4, 2, 0):
        rewind(folder, step)
    kept = {path.read_bytes() for path in folder.broadcasts.glob("set_aside_*/step_*/model.safetensors")}
    assert kept == {b"of step 3", b"of step 5"} and steps_in(folder.broadcasts) == []
    shutil.rmtree(folder.checkpoints)
    with pytest.raises(UserError, match="already holds a run"), claim(config()):
        pass


@pytest.mark.parametrize("kind", ["model", "table", "reward", "taskset"])
def test_clean_does_not_delete_what_the_run_is_made_from(config, folder, kind):
    (file := folder.path / "mine.py").touch()
    sources = {
        "table": {"data": {"path": file}, "rewards": ["exact_match"]},
        "reward": {"data": {"path": "sums.csv"}, "rewards": [f"{file}:correct"]},
        "taskset": {"env": {"taskset": {"id": str(file)}}},
    }
    own = (
        {"orchestrator": {"train": {"source": [sources[kind]]}}} if kind in sources else {"model": {"name": str(file)}}
    )
    with pytest.raises(UserError, match=f"would delete {file}"), claim(config(clean=True, **own)):
        pass


@pytest.mark.parametrize("origin", ["~/run", "~/run/arm"])
def test_the_trainer_alone_does_not_delete_the_batches_that_it_is_to_read(config, folder, monkeypatch, origin):
    monkeypatch.setenv("HOME", str(folder.path.parent))
    write_atomically(RunFolder(Path(origin).expanduser()).batch(1), b"")
    alone = config("trainer", clean=True, model={"random": {}}, trainer={"batches_from": origin})
    with pytest.raises(UserError, match="needs another folder"):
        require_inputs(alone)


def test_the_advice_after_a_stop_is_what_a_resume_would_do(config, folder):
    newer = f" The weights of step 5 are in {folder.broadcast(5)}."
    assert (
        advice_after_stop(RLConfig(output_dir=folder.path.parent))
        == f"With --resume, the run goes on after step 4.{newer}"
    )
    assert "--resume in place of --clean" in advice_after_stop(RLConfig(output_dir=folder.path.parent, clean=True))
    shutil.rmtree(folder.checkpoints)
    assert advice_after_stop(RLConfig(output_dir=folder.path.parent)).endswith(f"starts again from step 1.{newer}")


def test_forgetting_many_steps_lists_each_directory_no_more_often_than_forgetting_one(folder, monkeypatch):
    listings, glob = [], Path.glob
    monkeypatch.setattr(Path, "glob", lambda path, pattern: listings.append(path) or glob(path, pattern))
    rewind(folder, 4)
    for_one = len(listings)
    for step in range(5, 3005):
        folder.report(step, "trainer").touch()
    rewind(folder, 4)
    assert len(listings) == 2 * for_one and steps_in(folder.reports) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, [2, 4, 6, 8, 9]),
        ({"keep_interval": 5}, [2, 4, 5, 6, 8, 9]),
        ({"keep_last": 1}, [9]),
        ({"keep_last": 3}, [4, 6, 9]),
        ({"keep_last": 6}, [2, 4, 6, 7, 8, 9]),
    ],
)
def test_timed_checkpoints_are_the_first_to_be_pruned_and_by_default_the_only_ones(folder, settings, kept):
    for step in range(5, 10):
        folder.checkpoint(step).mkdir()
        seal_checkpoint(folder.checkpoint(step), step, "id", {}, timed=True)
    keep_checkpoint(folder.checkpoint(6))
    prune_checkpoints(folder, CheckpointConfig(**settings))
    assert steps_in(folder.checkpoints) == kept


def test_the_reports_since_the_last_checkpoint_reach_the_disk_with_the_next(folder, monkeypatch):
    flushed = []
    monkeypatch.setattr("prime_rl.run.checkpoints.flush", flushed.append)
    write_atomically(folder.report(3, "orchestrator"), b"")
    flush_reports(folder, 4)
    trainers = [folder.report(step, "trainer") for step in (2, 3, 4)]
    assert set(flushed) == {*trainers, folder.report(3, "orchestrator"), folder.reports}
