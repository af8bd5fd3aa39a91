import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from prime_rl.configs.trainer import TrainerConfig
from prime_rl.errors import UserError
from prime_rl.models.folder import is_multimodal
from prime_rl.rollouts.batch import Batch, Rollout
from prime_rl.trainer.model import probe
from prime_rl.trainer.state.broadcast import broadcast
from prime_rl.trainer.state.restoring import export_checkpoint
from tests.published_models import HEAD, MODELS, TRAINED_ONLY, publish
from tests.trainer_cases import assert_trains_as_plain, make_batch, make_policy, make_trainer, plain_model, text_weights

pytestmark = pytest.mark.slow

CONFIG = TrainerConfig()
SMALL = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": 0, "eos_token_id": 1}
ATTENTION = {**SMALL, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
HYBRID = {"layer_types": ["conv", "full_attention"]}
WINDOWED = {**ATTENTION, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
PACKED = {
    "untied head": ("llama", {**ATTENTION, "tie_word_embeddings": False}),
    "learned positions": ("gpt2", {**SMALL, "num_attention_heads": 4}),
    "head bias": ("phi", ATTENTION),
    "logit scale": ("granite", {**ATTENTION, "logits_scaling": 0.25}),
    "soft-capped logits": ("gemma2", {**ATTENTION, "attn_logit_softcapping": None, "final_logit_softcapping": 0.2}),
    "scaled embedding": ("gemma3_text", {**ATTENTION, "sliding_window": 512}),
    "short window": ("mistral", {**ATTENTION, "sliding_window": 6}),
    "a window in one layer": ("gemma3_text", WINDOWED),
    "a window that only its mask has": ("phimoe", {**ATTENTION, "sliding_window": 6, "num_local_experts": 4}),
    "experts": ("qwen3_moe", {**ATTENTION, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
}
ONE_AT_A_TIME = {
    "a mask that it rewrites": ("doge", {**ATTENTION, "sliding_window": 6}),
    "attention soft cap": ("gemma2", {**ATTENTION, "attn_logit_softcapping": 0.01, "final_logit_softcapping": None}),
    "alibi": ("bloom", {**SMALL, "num_attention_heads": 4}),
    "recurrent": ("mamba", SMALL),
    "hybrid": ("lfm2", {**ATTENTION, **HYBRID}),
}


def save(folder, kind, settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
    if model.get_output_embeddings().bias is not None:
        torch.nn.init.normal_(model.get_output_embeddings().bias)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("case", [*PACKED, *ONE_AT_A_TIME])
def test_an_architecture_trains_as_plain_and_is_broadcast_as_stored(case, tmp_path):
    folder = save(tmp_path / "model", *(PACKED | ONE_AT_A_TIME)[case])
    assert_trains_as_plain(folder, make_batch(plain_model(folder), group_size=2), CONFIG)
    policy = make_policy(folder, CONFIG)
    assert bool(policy.micro_batch_tokens) == (case in PACKED)
    broadcast(policy, tmp_path / "broadcast")
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("broadcast", "model")))


@pytest.mark.parametrize("name", [*MODELS, *TRAINED_ONLY])
def test_a_published_models_export_and_broadcast_load_as_the_trained_model(name, tmp_path):
    folder, config = publish(name, tmp_path / "model"), TrainerConfig(optim={"lr": 1e-2})
    trainer = make_trainer(folder, config)
    assert_trains_as_plain(folder, batch := make_batch(plain_model(folder), group_size=2), CONFIG)
    assert bool(trainer.policy.micro_batch_tokens) or name.startswith(("gemma2", "gemma3n", "llama4"))
    trainer.forward_backward(batch)
    trainer.optim_step()
    trainer.save_weights(tmp_path / "broadcast")
    trainer.save_model(tmp_path / "export")
    trainer.save_state(tmp_path / "state")
    export_checkpoint(tmp_path / "state/checkpoint", trainer.source, tmp_path / "restored")
    policy = trainer.policy
    for saved in ("broadcast", "export", "restored"):
        torch.testing.assert_close(text_weights(plain_model(tmp_path / saved)), policy.master_weights, atol=0, rtol=0)
        assert AutoConfig.from_pretrained(tmp_path / saved).tie_word_embeddings == (HEAD not in policy.master_weights)
    original = {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}
    towers = {name: each for name, each in original.items() if re.search("vision|visual|multi_modal", name)}
    assert bool(towers) == is_multimodal(folder)
    for saved in ("export", "restored") if towers else ():
        exported = load_file(tmp_path / saved / "model.safetensors")
        assert all(torch.equal(exported[name], towers[name]) for name in towers)
        assert exported.keys() == original.keys() - {"mtp.fc.weight"}
        assert AutoConfig.from_pretrained(tmp_path / saved).model_type == AutoConfig.from_pretrained(folder).model_type


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_hybrids_states_go_from_a_long_prompt_into_each_answer(checkpointing, tmp_path):
    folder = publish("qwen3-next", tmp_path, max_position_embeddings=512)
    rng, rollouts = np.random.default_rng(0), []
    for prompt in (rng.integers(10, 100, size) for size in (150, 2)):
        for size in (1, 2, 3, 5, 70, 140):  # they begin alike, so they fork at many depths
            ids = np.int32([*prompt, *rng.integers(10, 12, size)])
            numbers = {"temperature": 1.0, "advantage": rng.normal(), "reward": 0.0, "group": 0, "policy_version": 0}
            sampled = np.arange(len(ids)) >= len(prompt)
            rollouts.append(Rollout(ids, sampled, np.full(size, -5, np.float32), None, source="test", **numbers))
    config = TrainerConfig(loss={"type": "reinforce"}, activation_checkpointing=checkpointing, micro_batch_tokens=2048)
    assert_trains_as_plain(folder, Batch(1, rollouts), config, seq_len=512)


def test_running_the_model_finds_mixing_that_its_config_does_not_show(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "_obstacle_in_config", lambda model: None)
    model = plain_model(save(tmp_path, "lfm2", {**ATTENTION, **HYBRID, "initializer_range": 0.2}))
    assert probe.switch_to_tree_attention(model, 64) == "packing changes its outputs"


def test_a_model_is_not_packed_if_its_window_reaches_no_layer(tmp_path):
    model = plain_model(save(tmp_path, "llama", {**ATTENTION, "sliding_window": 32}))
    assert "not told of its sliding window of 32" in probe.switch_to_tree_attention(model, 64)
    assert probe.switch_to_tree_attention(model, 32) is None


def test_a_model_that_keeps_its_own_attention_does_not_get_cudnns(tmp_path):
    torch.backends.cuda.enable_cudnn_sdp(True)  # as it is until vLLM is imported
    trainer, seen = make_trainer(save(tmp_path, *ONE_AT_A_TIME["hybrid"]), CONFIG), set()
    trainer.policy.register_forward_hook(lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled()))
    trainer.forward_backward(make_batch(plain_model(tmp_path), groups=1))
    assert not trainer.policy.micro_batch_tokens and seen == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_head_that_does_something_else_is_refused(tmp_path):
    model = plain_model(save(tmp_path, "gemma2", ATTENTION))
    assert probe.head_shape(model) == probe.HeadShape(1, 30)
    model.register_forward_hook(lambda _model, _inputs, output: output.logits.clamp_(min=0) is None or None)
    with pytest.raises(UserError, match="Gemma2ForCausalLM can't be trained: its head does more"):
        probe.head_shape(model)


def test_a_model_with_missing_or_unreadable_weights_is_refused(tmp_path):
    path = save(tmp_path, "llama", ATTENTION) / "model.safetensors"
    save_file({name: weight for name, weight in load_file(path).items() if name != "model.norm.weight"}, path)
    with pytest.raises(UserError, match=r"lacks 1 of its weights, such as model\.norm\.weight"):
        make_policy(tmp_path, CONFIG)
    path.write_bytes(b"damaged")
    with pytest.raises(UserError, match="Can't load"):
        make_policy(tmp_path, CONFIG)
