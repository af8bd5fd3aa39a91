"""What loading in shards takes of transformers. test_trainer_ranks.py runs it on real ranks."""

import torch

from prime_rl.configs.shared import ModelConfig
from prime_rl.trainer.model.loading import ShardedModel, decoder_layers, load_model
from prime_rl.trainer.model.probe import head_shape, switch_to_tree_attention
from prime_rl.trainer.ranks import Ranks
from tests.trainer_cases import SEQ_LEN, plain_model


def test_another_transformers_loads_the_whole_model_and_says_why(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr("transformers.PreTrainedModel.maybe_distribute_model", lambda *_: None)
    ranks = Ranks(torch.device("cpu"), rank=1, world_size=2)
    sharded_model = ShardedModel(ModelConfig(name=str(tiny_model)), ranks, frozen=False)
    torch.testing.assert_close(sharded_model.model.state_dict(), plain_model(tiny_model).state_dict(), rtol=0, atol=0)
    assert "Each rank loads the whole model" in caplog.text and "PreTrainedModel.maybe_distribute_model" in caplog.text


def test_the_probes_gather_a_layer_three_times(tiny_model):
    model, passes = load_model(ModelConfig(name=str(tiny_model))), []
    decoder_layers(model)[0].register_forward_pre_hook(lambda *_: passes.append(1))
    assert head_shape(model).scale == 1 and switch_to_tree_attention(model, SEQ_LEN) is None
    assert len(passes) == 3
