import shutil

import pytest

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.loading import load_config
from prime_rl.launcher import warm_start
from prime_rl.launcher.claim import begin, claim, is_used, save_config
from prime_rl.launcher.models import parameter_count
from prime_rl.launcher.saved_run import open_run, starting_model_of
from prime_rl.run.folder import RunFolder


def load(flags=""):
    return load_config(RLConfig, f"@ reverse_text/tiny {flags}".split())


@pytest.fixture
def fine_tuned(tiny_model, tmp_path, monkeypatch):
    """The configs that `sft` was asked to run."""
    monkeypatch.setenv("PRIME_RL_CACHE", str(tmp_path / "cache"))
    asked = []

    def run_sft(config):
        asked.append(config)
        shutil.copytree(tiny_model, RunFolder(config.run_dir).weights)

    monkeypatch.setattr(warm_start, "run_sft", run_sft)
    return asked


def test_one_with_a_precision_of_its_own_is_shared_by_runs_in_another(tiny_model, fine_tuned):
    own, same, other = (
        warm_start.warm_start(load(f"--model.dtype {flags}"), tiny_model)
        for flags in ("bfloat16 --warm-start.dtype float32", "float32", "bfloat16")
    )
    assert own == same != other
    assert [(each.model.dtype, each.ckpt) for each in fine_tuned] == [("float32", None), ("bfloat16", None)]


@pytest.mark.parametrize("use", ["--trainer.model.lora", "--trainer.loss.reference-kl 0.1"])
def test_it_trains_all_weights_and_outlives_the_cache_in_a_run_that_needs_it(tiny_model, tmp_path, fine_tuned, use):
    config = load(f"{use} --output-dir {tmp_path}")
    with claim(config) as folder:
        begin(config, folder)
        save_config(config, folder)
        assert warm_start.starting_weights(config, folder, tiny_model) == folder.base and not is_used(folder)
    assert warm_start.starting_weights(load(), folder, tiny_model).is_relative_to(tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    folder.checkpoint(1).mkdir(parents=True)
    assert warm_start.starting_weights(config, folder, tiny_model, starting_model_of(folder)) == folder.base
    assert [each.model.lora for each in fine_tuned] == [None]  # one warm start, which the plain run shared
    moved = RunFolder(folder.path.rename(tmp_path / "moved"))
    assert open_run(moved.path).base_model() == moved.base and parameter_count(moved.base)
