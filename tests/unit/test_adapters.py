import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from prime_rl.adapters import Adapter, AdapterConfig, read_adapter_config
from prime_rl.checksums import weight_checksums
from prime_rl.errors import UserError
from prime_rl.files.records import read_record
from prime_rl.transport.weights import ADAPTER_CONFIG_FILE, CHECKSUMS_FILE, AdapterChecksums
from tests.peft_adapters import read_adapter, save_adapter
from tests.published_models import publish
from tests.trainer_cases import plain_model

UNTIED, GPT2 = "qwen2, untied, sharded", "gpt2, tied, no prefix, unused tensors"
A, B = "base_model.model.up.lora_A.weight", "base_model.model.up.lora_B.weight"


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (UNTIED, {}),
        (UNTIED, {"use_rslora": True, "target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
        (UNTIED, {"modules_to_save": ["lm_head", "norm"], "bias": "all"}),
        (GPT2, {}),
    ],
)
def test_the_merged_model_computes_what_peft_computes_unmerged(model, settings, tmp_path, monkeypatch):
    monkeypatch.setattr("prime_rl.adapters._VALUES_PER_PASS", 1000)
    folder, ids = publish(model, tmp_path / "model"), torch.arange(10, 40)[None]
    unmerged = save_adapter(folder, tmp_path / "adapter", **settings)
    adapter, merged = read_adapter(tmp_path / "adapter"), plain_model(folder).requires_grad_(False)
    assert not torch.allclose(merged(ids).logits, unmerged(ids).logits, atol=0.01)
    for name, weight in merged.named_parameters():
        before = weight.clone()
        after = adapter.merge(name, weight)
        assert weight.equal(before)
        weight.copy_(after)
    torch.testing.assert_close(merged(ids).logits, unmerged(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("size", [0, 3e-5, 1e-3, 1])  # the spacing of bfloat16 is 1e-3 at these weights
def test_in_bfloat16_an_update_of_any_size_is_kept_on_average_and_rounded_alike_each_time(size, device):
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (1200, 1000), generator=generator) * 2 - 1
    weight = (signs * torch.empty(signs.shape).uniform_(0.13, 0.24, generator=generator)).bfloat16()
    a, b = torch.randn(1, 1000, generator=generator), size * torch.randn(1200, 1, generator=generator)
    adapter = Adapter(AdapterConfig(r=1, lora_alpha=1), {A: a, B: b})
    merged, update = adapter.merge("up.weight", weight.to(device)).cpu(), b @ a
    assert merged.equal(adapter.merge("up.weight", weight.to(device).float(), torch.bfloat16).cpu())
    torch.testing.assert_close(merged.float(), weight + update, atol=1e-6, rtol=2**-7)
    if size:
        kept = ((merged.float() - weight) * update).sum() / update.square().sum()
        assert kept == pytest.approx(1, abs=0.02)
    else:
        assert merged.equal(weight)


@pytest.mark.parametrize(
    ("tensors", "complaint"),
    [
        ({A: (2, 8)}, "only one of lora_A and lora_B for up.weight"),
        ({A: (3, 8), B: (6, 3)}, "rank is 2"),
        ({A: (2, 8), B: (6, 2), "up.base_layer.weight": (8, 6)}, r"holds up.weight as \(8, 6\)"),
        ({A: (2, 6), B: (8, 2)}, r"\(8, 6\) in the adapter and \(6, 8\) in the base"),
    ],
)
def test_factors_that_do_not_fit_are_refused(tensors, complaint):
    tensors = {name: torch.ones(shape) for name, shape in tensors.items()}
    with pytest.raises(UserError, match=complaint):
        Adapter(AdapterConfig(r=2, lora_alpha=2), tensors).merge("up.weight", torch.ones(6, 8))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"peft_type": "IA3"}, "only a LoRA adapter"),
        ({"use_dora": True}, "sets use_dora"),
        ({"alpha_pattern": {"up": 1}}, "sets alpha_pattern"),
        ({"r": 0}, "rank of 0"),
        ({"lora_alpha": None}, "damaged"),
    ],
)
def test_a_config_that_is_not_plain_lora_is_refused(settings, complaint, tmp_path):
    (tmp_path / ADAPTER_CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2} | settings))
    with pytest.raises(UserError, match=complaint):
        read_adapter_config(tmp_path)


def test_a_stored_broadcast_still_describes_its_adapter_and_its_base():
    stored = Path(__file__).parents[1] / "stored"
    base = weight_checksums(load_file(stored / "v2/weights/model.safetensors").items()).tensors
    record = read_record(stored / "adapter_v1" / CHECKSUMS_FILE, AdapterChecksums)
    assert record == read_adapter(stored / "adapter_v1").checksums(base)
