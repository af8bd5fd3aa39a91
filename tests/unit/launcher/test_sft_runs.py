"""An `sft` run from the outside: what a resume may change and still owes, and a stored run."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from prime_rl.configs.commands import EvalsConfig, RLConfig, SFTConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.spec import compile_spec
from prime_rl.entrypoints import evals
from prime_rl.errors import UserError
from prime_rl.launcher import placement
from prime_rl.launcher.commands import run_training
from prime_rl.launcher.plan import plan
from prime_rl.launcher.resume import changed_settings, evals_to_come
from prime_rl.models.local import parameter_count
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import write_report
from prime_rl.tasks.demonstrations import demonstrations
from prime_rl.trainer.sft import run_fine_tuning
from tests.sft_cases import SMALL_MODEL
from tests.trainer_cases import make_run, metrics_of
from tests.unit.launcher.test_saved_runs import ROOT, STORED, export

SAVED = RunFolder(STORED / "sft_v1")
EVALS = "--eval.source.0.env.taskset.id reverse-text --eval.interval 4"


@pytest.fixture(autouse=True)
def where_its_model_is_found(monkeypatch):
    monkeypatch.chdir(ROOT)


def load(flags=""):
    return load_config(SFTConfig, ["@", str(SAVED.config), *flags.split()])


def test_a_stored_run_goes_on_as_one_that_never_stopped(tmp_path):
    config, whole = load("--max-steps 4"), make_run(tmp_path / "whole", SMALL_MODEL, max_steps=4)
    resumed = replace(whole, folder=RunFolder(shutil.copytree(SAVED.path, tmp_path / "resumed")), start_step=2)
    for run in (whole, resumed):
        run_fine_tuning(config, run, demonstrations(config.data, config.seed))
    for name in ("loss/mean", "data/conversations", "perf/tokens"):
        assert metrics_of(resumed, 4)[name] == pytest.approx(metrics_of(whole, 4)[name], rel=1e-4)


def test_its_checkpoint_is_exported_and_can_be_scored(tmp_path):
    export(SAVED.path, "--adapter", "--step", 2, "--output-dir", tmp_path / "adapter")
    exported, final = (load_file(path / "adapter_model.safetensors") for path in (tmp_path / "adapter", SAVED.weights))
    torch.testing.assert_close(exported, final, rtol=0, atol=0)
    scored = evals.load(EvalsConfig, [str(SAVED.path), "--orchestrator.eval.source.0.env.taskset.id", "reverse-text"])
    assert (scored.from_run, scored.seq_len) == (SAVED.path, 64)


def test_a_resume_names_what_changed_and_refuses_another_model_or_command():
    assert changed_settings(compile_spec(load("--optim.lr 0.5")), SAVED) == [
        "Changed: optim.lr was 0.01, and is now 0.5."
    ]
    with pytest.raises(UserError, match=r"another model: model\.lora\.rank was 1"):
        changed_settings(compile_spec(load("--model.lora.rank 2")), SAVED)
    with pytest.raises(UserError, match="is a run of `sft`"):
        changed_settings(compile_spec(RLConfig()), SAVED)
    with pytest.raises(UserError, match="is a run of `rl`"):
        changed_settings(compile_spec(load()), RunFolder(STORED / "v2"))


def test_a_resume_owes_the_evals_that_a_stop_cut_short(tmp_path):
    spec, folder = compile_spec(load(f"--max-steps 10 {EVALS}")), RunFolder(tmp_path)
    assert evals_to_come(spec, folder) == [0, 4, 8, 10]
    shutil.copytree(SAVED.weights, folder.broadcast(4))
    assert evals_to_come(spec := spec.replace(start_step=8), folder) == [4, 8, 10]
    for step in (4, 8):
        write_report(folder, step, "eval", {})
    assert evals_to_come(spec, folder) == [10]


def test_an_optimiser_without_state_asks_for_less_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("prime_rl.launcher.plan.visible_gpus", list)
    monkeypatch.setattr(placement, "available_memory", lambda: placement.GIB + 8 * parameter_count(SMALL_MODEL))
    plan(compile_spec(load("--no-model.lora --optim.type sign_sgd")))
    with pytest.raises(UserError, match="needs at least"):
        plan(compile_spec(load("--no-model.lora --optim.type sgd")))


@pytest.mark.parametrize("key", ["data.name", "val.data.path", "eval.source.0.env.taskset.id"])
def test_a_missing_file_is_named_by_its_key_in_a_dry_run(key, tmp_path):
    config = load_config(SFTConfig, f"--model.random --{key} ./gone.py --dry-run --output-dir {tmp_path}".split())
    with pytest.raises(UserError, match=f"^{key}: .*gone.py does not exist"):
        run_training(config)
