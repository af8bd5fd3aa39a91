"""A pair with secrets in its settings and its grid: where they end up, and what a colleague can do with it."""

import json
import os
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest
import tomli_w

from prime_rl.analysis.compare.publish import wandb_of
from prime_rl.analysis.dashboard.runs import Runs
from prime_rl.analysis.runs import find_runs
from prime_rl.configs.commands import RLConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.spec import compile_spec
from prime_rl.entrypoints import compare
from prime_rl.errors import UserError
from prime_rl.files.records import write_record
from prime_rl.launcher.folder import save_config
from prime_rl.launcher.paired import arm_configs
from prime_rl.launcher.resume import changed_settings
from prime_rl.launcher.slurm import write_script
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import REWARD, write_metrics
from prime_rl.run.run import DEFAULTS_VERSION, RunInfo
from tests.stored_runs import store_eval, store_run

NOBODY = 65534
KEY = "trainer.loss.kwargs.url"
URLS = ["http://host/judge?key=hush1", "http://host/judge?key=hush2"]


@pytest.fixture
def home(monkeypatch):
    """Unlike pytest's own folders, others may enter it."""
    path, umask = Path(tempfile.mkdtemp()), os.umask(0o022)
    path.chmod(0o777)
    monkeypatch.chdir(path)
    yield path
    os.umask(umask)
    shutil.rmtree(path)


def load(home, **settings):
    loss = {"type": "custom", "import_path": "a.py:f"}
    shared = {"env_vars": {"OPENAI_KEY": "hush0"}, "trainer": {"loss": loss}, "max_steps": 1, "output_dir": "runs"}
    (home / "pair.toml").write_text(tomli_w.dumps(shared | settings))
    config = load_config(RLConfig, ["@", "reverse_text/tiny", "@", "pair.toml"])
    (home / "pair.toml").unlink()
    return config


def store(config, arm=None, level=None):
    folder = RunFolder(config.run_dir)
    write_record(folder.marker, RunInfo(prime_rl_run_id="a", arm=arm, defaults_version=DEFAULTS_VERSION))
    save_config(compile_spec(config), folder)
    if level is not None:
        write_metrics(folder.metrics, [{"step": 1, REWARD: level}])
        store_eval(folder.path, 1, {("words", ""): [level] * 20})
    return folder


def store_grid(home):
    config = load(home, paired={"grid": {KEY: URLS}, "seeds": [0, 1], "baseline": "url=value2"})
    store(config)
    for arm, run in arm_configs(config, config.paired, "group"):
        store(run, arm, URLS.index(run.trainer.loss.kwargs["url"]))
    return config.run_dir


@contextmanager
def as_a_colleague(home):
    """Root reads anything, so it becomes another user. Anyone else gives up the rights that only an owner has."""
    modes = {path: path.stat().st_mode for path in (home / "runs").rglob("*")}
    if is_root := os.geteuid() == 0:
        os.seteuid(NOBODY)
    for path, mode in {} if is_root else modes.items():
        path.chmod((mode & 0o7) * 0o111)
    try:
        yield
    finally:
        os.seteuid(os.getuid())
        for path, mode in modes.items():
            path.chmod(mode)


def leaks(home):
    """The files with a secret in their name, or in their content if others can read that."""
    public = [path for path in home.rglob("*") if path.is_file() and path.stat().st_mode & 0o044]
    return [*home.rglob("*hush*"), *(path for path in public if b"hush" in path.read_bytes())]


def run_compare(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["compare", *map(str, arguments)])
    compare.main()
    return capsys.readouterr().out


def test_a_colleague_gets_the_owners_comparison_and_neither_shows_a_secret(home, monkeypatch, capsys):
    pair = store_grid(home)
    assert "hush" not in run_compare(monkeypatch, capsys, pair)
    own = json.loads(run_compare(monkeypatch, capsys, pair, "--json"))
    (difference,) = own["differences"]
    assert (difference["arm"]["name"], difference["verdict"]) == ("url=value1", "behind")
    assert len({arm["settings"][KEY] for arm in own["arms"]}) == 2
    entries = msgspec.to_builtins(Runs([pair]).entries())

    with as_a_colleague(home):
        with pytest.raises(PermissionError):
            RunFolder(pair).config.read_text()
        assert json.loads(run_compare(monkeypatch, capsys, pair, "--json")) == own
        assert msgspec.to_builtins(Runs([pair]).entries()) == entries
    assert (home / "outputs/comparison/report.html").exists() and not leaks(home)


def test_runs_that_differ_only_in_a_secret_are_two_arms_to_a_colleague_too(home, monkeypatch, capsys):
    for seed, secret in enumerate(["hush1", "hush2", "hush1"]):
        store(load(home, env_vars={"MODE": secret}, seed=seed, run={"name": f"run{seed}"}), level=0.5)
    own = json.loads(run_compare(monkeypatch, capsys, "runs", "--json"))
    assert [[run["seed"] for run in arm["runs"]] for arm in own["arms"]] == [[0, 2], [1]]
    with as_a_colleague(home):
        assert json.loads(run_compare(monkeypatch, capsys, "runs", "--json")) == own


def test_a_resume_names_a_changed_secret_and_a_job_script_is_private(home):
    folder = store(config := load(home, slurm={"pre_run_command": "export KEY=hush3"}))
    assert "hush3" in write_script(compile_spec(config), folder).read_text() and not leaks(home)
    changes = changed_settings(
        compile_spec(load(home, env_vars={"OPENAI_KEY": "hush4"}, slurm={"pre_run_command": "hush5"})), folder
    )
    assert [line.split()[1] for line in changes] == ["env_vars.OPENAI_KEY", "slurm.pre_run_command"]
    assert "hush" not in str(changes)


def test_a_secret_keeps_its_place_in_a_grid(home):
    def paired(values, **keys):
        return load(home, paired={"grid": {KEY: values}, **keys}).paired

    assert [arm.name for arm in paired(["a", "b"], plain_names=True).planned_arms()] == ["url=a", "url=b"]
    paired([*URLS, "more"]).refuse_moved_secrets({KEY: URLS})
    with pytest.raises(UserError, match="add new values at its end"):
        paired(["more", *URLS]).refuse_moved_secrets({KEY: URLS})
    with pytest.raises(UserError, match="twice") as refusal:
        paired([*URLS, *URLS])
    assert "hush" not in str(refusal.value)


def test_wandb_gets_a_comparisons_text_only_if_every_run_is_known_to_have_asked_for_that(tmp_path):
    asked = store_run(tmp_path / "asked", [{}], monitors={"wandb": {"project": "tests"}})
    earlier = Path(__file__).parents[2] / "stored/lora_v1"
    assert "samples = 8" in RunFolder(earlier).config.read_text()
    assert wandb_of(find_runs([asked])).samples == 8
    for other in (earlier, store_run(tmp_path / "silent", [{}])):
        assert wandb_of(find_runs([asked, other])).samples == wandb_of(find_runs([other])).samples == 0
