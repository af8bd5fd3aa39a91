import pytest
import torch

from prime_rl.configs.commands import RLConfig, SFTConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.errors import UserError
from prime_rl.rollouts.batch import Batch
from tests.trainer_cases import (
    assert_same_gradients,
    gradients,
    make_batch,
    make_policy,
    make_trainer,
    plain_loss,
    plain_model,
)

pytestmark = pytest.mark.slow

CONFIG = TrainerConfig(model={"compile": True}, activation_checkpointing=True)


def test_compiled_layers_train_as_plain_and_other_packs_compile_nothing_more(tiny_model, monkeypatch):
    """Inductor would take a minute, so the graphs run as they were traced. `check_gpu.py` has the real thing."""
    monkeypatch.setenv("CXX", "sh")
    trainer, model, graphs = make_trainer(tiny_model, CONFIG, "bfloat16"), plain_model(tiny_model), []
    make_policy(tiny_model, TrainerConfig())  # another model is set up afterwards, as a teacher would be
    batches = [make_batch(model, step, groups=step) for step in (1, 2, 3)]
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        for batch in batches:
            trainer.forward_backward(batch)
    plain_loss(model, Batch(1, [each for batch in batches for each in batch.rollouts]), CONFIG.loss).backward()
    products = [node for each in graphs for node in each.graph.nodes if node.target is torch.nn.functional.linear]
    assert len(products) == 7  # those of one layer, once
    assert_same_gradients(gradients(trainer), model, 0.02, "bfloat16")


def test_a_missing_compiler_is_named_at_the_start(tiny_model, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UserError, match="needs the compiler no-such-compiler"):
        make_trainer(tiny_model, CONFIG)


def test_compile_is_a_switch_or_an_empty_table_and_not_for_routing_replay(tmp_path):
    (path := tmp_path / "own.toml").write_text("[trainer.model.compile]")
    assert load_config(RLConfig, ["@", "reverse_text/tiny", "@", str(path)]).trainer.model.compile is True
    assert load_config(SFTConfig, ["--model.compile"]).model.compile is True
    with pytest.raises(UserError, match=r"model\.compile can't be used with enable_router_replay"):
        load_config(RLConfig, ["@", "reverse_text/moe", "--trainer.model.compile", "--trainer.enable-router-replay"])
