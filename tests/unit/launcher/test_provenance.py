"""What a run records that it was made from, and what a resume makes of it."""

import shutil
from pathlib import Path

import pytest

from prime_rl.configs.commands import RLConfig, SFTConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.spec import compile_spec
from prime_rl.errors import UserError
from prime_rl.files.records import write_record
from prime_rl.launcher.paired import is_finished
from prime_rl.launcher.provenance import edits_since_launch, record_inputs, take_inputs
from prime_rl.launcher.resume import as_resumed, changed_settings
from prime_rl.run.folder import RunFolder
from prime_rl.run.provenance import inputs_of_eval, read_inputs
from prime_rl.run.reports import write_report
from prime_rl.run.run import DEFAULTS_VERSION, RunInfo

STORED = Path(__file__).parents[2] / "stored"
FILES = {
    "reward.py": "from helper import bonus\nimport json\ndef correct(completions): ...",
    "helper.py": "def bonus():\n    import deeper.part",
    "deeper/part.py": "",
    "judges/__init__.py": "",
    "game.py": "",
    "levels.json": "[]",
    "loss.py": "",
    "other/reward.py": "",
    "unused.py": "",
    "model/model.safetensors": "student",
    "teacher/model.safetensors": "teacher",
}
CONFIG = """
model.name = "model"
trainer.loss = { type = "custom", import_path = "loss.py:loss" }
[orchestrator]
algo = { type = "opd", teacher.name = "teacher" }
train.source = [
    { data.path = "sums.csv", rewards = ["reward.py:correct", "other/reward.py:f", "judges.strict", "exact_match"] },
    { env.taskset = { id = "game.py", levels = "levels.json", key = "hush" } },
]
"""


@pytest.fixture
def take(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in (FILES | {"run.toml": CONFIG}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    config = load_config(RLConfig, ["@", "run.toml"])
    return lambda teacher="teacher": take_inputs(compile_spec(config), Path("model"), {"teacher": Path(teacher)}, {})


@pytest.fixture
def folder(take, tmp_path):
    record_inputs(take(), folder := RunFolder(tmp_path / "run"))
    folder.checkpoint(2).mkdir(parents=True)
    return folder


@pytest.mark.parametrize(
    ("file", "name", "scores"),
    [
        ("reward.py", "reward.py", True),
        ("deeper/part.py", "reward.py", True),
        ("other/reward.py", "reward.py", True),
        ("judges/__init__.py", "judges", True),
        ("game.py", "game.py", True),
        ("levels.json", "the `levels` of game", False),  # a task's key changes with its content
        ("loss.py", "loss.py", False),
    ],
)
def test_an_edit_to_data_or_code_is_listed(take, folder, file, name, scores):
    Path("unused.py").write_text("edited = True")
    assert edits_since_launch(take(), folder) == []
    Path(file).write_text(FILES[file] + "\n")
    first, *rest = edits_since_launch(take(), folder)
    assert first == f"Changed: {name} has been edited." and bool(rest) == scores
    assert "hush" not in folder.provenance.read_text()


@pytest.mark.parametrize(("name", "role"), [("model", "starting model"), ("teacher", "teacher of sums")])
def test_other_weights_are_refused_and_moved_ones_are_not(take, folder, name, role):
    assert edits_since_launch(take(shutil.copytree("teacher", "moved")), folder) == []
    Path(name, "model.safetensors").write_text("replace")
    with pytest.raises(UserError, match=f"Can't resume with another {role}"):
        edits_since_launch(take(), folder)


def test_each_eval_is_put_down_to_the_launch_that_made_it(take, folder):
    for step in (0, 2):
        write_report(folder, step, "eval", {})
    Path("reward.py").write_text("")
    record_inputs(take(), folder, start_step=2)
    first, second = launches = read_inputs(folder)
    assert [inputs_of_eval(launches, step) for step in (0, 1, 2, 4)] == [first, second, first, second]
    assert second.edited_since(first) == ["reward.py"]


def test_a_stored_run_resumes_with_the_defaults_that_it_began_with(tmp_path):
    folder = RunFolder(shutil.copytree(STORED / "v2", tmp_path / "run"))
    own = 'seq_len = 1024\norchestrator.train.source = [{ data.path = "a.csv", rewards = ["exact_match"] }]\n'
    (tmp_path / "run.toml").write_text(f"{own}[orchestrator.eval]")
    saved = "[orchestrator.eval.sampling]\nmax_completion_tokens = 128\n[trainer]\nenable_router_replay = false"
    saved += '\n[monitors.wandb]\nproject = "prime-rl"\nsamples = 0'
    limit = "orchestrator.train.sampling.max_completion_tokens = 128"
    folder.config.write_text(f'output_dir = "{tmp_path}"\n{own}{limit}\n{saved}')

    def resumed(*flags):
        return as_resumed(load_config(RLConfig, ["@", f"{tmp_path}/run.toml", "--output-dir", str(tmp_path), *flags]))

    config = resumed("--resume")
    assert changed_settings(compile_spec(config), folder) == [] and config.resume
    assert config.orchestrator.train.sampling.max_completion_tokens == 128
    assert config.trainer.enable_router_replay is False
    assert "system" in config.orchestrator.train.source[0].data.ignore_columns
    longer = resumed("--resume", "--orchestrator.train.sampling.max-completion-tokens", "200")
    assert longer.orchestrator.train.sampling.max_completion_tokens == 200
    assert resumed("--clean").orchestrator.train.sampling.max_completion_tokens is None


@pytest.mark.parametrize("version", ["v1", "provenance_v1"])
def test_a_stored_run_resumes_without_the_kept_mass_term_and_tail_draws(tmp_path, version):
    folder = RunFolder(shutil.copytree(STORED / version, tmp_path / "run"))

    def resumed(*flags):
        place = ["--output-dir", str(tmp_path), "--run.name", "run", "--trainer.loss.reference-kl", "0.1"]
        spec = compile_spec(as_resumed(load_config(RLConfig, ["@", str(folder.config), *place, *flags])))
        return spec.trainer.loss.kept_mass_coef, max(each.tail_draws for each in spec.orchestrator.samplings().values())

    assert resumed("--resume") == (0, 0)
    assert resumed("--resume", "--trainer.loss.kept-mass-coef", "2") == (2, 0)
    assert resumed("--clean") == (None, 4)


def test_a_requeue_does_not_repeat_what_was_asked_of_the_first_start(tmp_path, monkeypatch):
    folder, asked = (
        RunFolder(tmp_path / "run"),
        {"skip_optimizer": True, "skip_scheduler": True, "skip_dataloader": True},
    )
    info = RunInfo(prime_rl_run_id="id", defaults_version=DEFAULTS_VERSION, slurm_job="7", launched_at_step=2)
    write_record(folder.marker, info)
    folder.checkpoint(2).mkdir(parents=True)

    def launched(job, restarts, **actions):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        config = as_resumed(SFTConfig(output_dir=tmp_path, ckpt=asked, **actions or {"resume": {"step": 2}}))
        return {getattr(config.ckpt, key) for key in asked}, config.resume and config.resume.step, config.clean

    assert launched("7", "1") == ({True}, None, False)  # it has saved nothing yet
    folder.checkpoint(5).mkdir()
    assert launched("7", "1") == launched("7", "2", clean=True) == ({False}, None, False)
    assert launched("7", "0") == launched("8", "1") == ({True}, 2, False)  # the user has asked again


def test_an_arm_that_finished_early_is_not_run_again(tmp_path):
    marker = RunFolder(tmp_path / "run").marker
    for reason in (None, "nothing is left to learn"):
        write_record(marker, RunInfo(prime_rl_run_id="id", finished_step=3, early_finish=reason))
        assert is_finished(RLConfig(output_dir=tmp_path)) == bool(reason)
