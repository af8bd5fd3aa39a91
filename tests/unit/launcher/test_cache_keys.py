from prime_rl.configs.commands import RLConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.shared import ModelConfig
from prime_rl.launcher import models, sft


def test_a_dense_random_model_is_found_where_the_release_cached_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIME_RL_CACHE", str(tmp_path))
    (cached := tmp_path / "models/2d7564e522489377").mkdir(parents=True)
    assert models.local_model(ModelConfig(random={}), seed=0) == cached


def test_a_warm_start_with_a_precision_of_its_own_is_shared_by_runs_in_another(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIME_RL_CACHE", str(tmp_path))
    monkeypatch.setattr(sft, "run_sft", lambda config, beside: (config.run.name, config.model.dtype))

    def planned(flags):
        return sft.warm_start(load_config(RLConfig, f"@ reverse_text/tiny {flags}".split()), tiny_model, print)

    entry, dtype = planned("--model.dtype bfloat16 --warm-start.dtype float32")
    assert (entry, dtype) == planned("--model.dtype float32") and dtype == "float32"
    assert planned("--model.dtype bfloat16")[0] != entry
