import shutil

import pytest

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.spec import compile_spec
from prime_rl.launcher.folder import begin, claim, is_used, save_config
from prime_rl.launcher.saved_run import open_run, starting_model_of
from prime_rl.launcher.warm_start import kept_if_needed, warm_start
from prime_rl.models.local import parameter_count
from prime_rl.run.folder import RunFolder


def load(flags=""):
    return compile_spec(load_config(RLConfig, f"@ reverse_text/tiny {flags}".split()))


@pytest.fixture
def start(tiny_model, tmp_path, monkeypatch):
    """Gives a spec's starting weights. `start.launched` has the runs of `sft` that this took."""
    monkeypatch.setenv("PRIME_RL_CACHE", str(tmp_path / "cache"))

    def launch(spec):
        start.launched.append(spec)
        shutil.copytree(tiny_model, RunFolder(spec.run_dir).weights)

    def start(spec):
        return warm_start(spec, tiny_model, launch)

    start.launched = []
    return start


def test_one_with_a_precision_of_its_own_is_shared_by_runs_in_another(start):
    dtypes = "bfloat16 --warm-start.dtype float32", "float32", "bfloat16"
    own, same, other = (start(load(f"--model.dtype {flags}")) for flags in dtypes)
    assert own == same != other
    assert [(each.model.dtype, each.ckpt) for each in start.launched] == [("float32", None), ("bfloat16", None)]


@pytest.mark.parametrize("use", ["--trainer.model.lora", "--trainer.loss.reference-kl 0.1"])
def test_it_trains_all_weights_and_outlives_the_cache_in_a_run_that_needs_it(start, tmp_path, use):
    with claim(spec := load(f"{use} --output-dir {tmp_path}")) as folder:
        begin(spec, folder)
        save_config(spec, folder)
        assert kept_if_needed(spec, start(spec), folder) == folder.base and not is_used(folder)
    assert kept_if_needed(load(), start(load()), folder).is_relative_to(tmp_path / "cache")
    assert [each.lora for each in start.launched] == [None]  # one warm start, which the plain run shared
    shutil.rmtree(tmp_path / "cache")
    folder.checkpoint(1).mkdir(parents=True)
    assert kept_if_needed(spec, starting_model_of(folder), folder) == folder.base
    moved = RunFolder(folder.path.rename(tmp_path / "moved"))
    assert open_run(moved.path).base_model() == moved.base and parameter_count(moved.base)
