"""The proof of an update, where logprobs could not give it: in bfloat16, after one step at a learning rate of 1e-6."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from prime_rl.configs.trainer import TrainerConfig
from prime_rl.trainer.state.broadcast import broadcast
from tests.integration.servers import start_server
from tests.lora_cases import lora_policy
from tests.trainer_cases import make_batch, make_policy, make_trainer, plain_model

CONFIG = TrainerConfig(optim={"lr": 1e-6})
FILE = "model.safetensors"
KEYS = "model.layers.2.self_attn.k_proj.weight"


@pytest.fixture(scope="module")
def broadcasts(tiny_model, tmp_path_factory):
    folder, trainer = tmp_path_factory.mktemp("broadcasts"), make_trainer(tiny_model, CONFIG, dtype="bfloat16")
    trainer.save_weights(folder / "before")
    trainer.forward_backward(make_batch(plain_model(tiny_model)))
    trainer.optim_step()
    trainer.save_weights(folder / "after")
    broadcast(make_policy(tiny_model, CONFIG), folder / "float32")
    return folder


@pytest.fixture(scope="module")
def faulty_server(tiny_model, broadcasts):
    env = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])}
    vllm = {"worker_extension_cls": "tests.integration.engine_faults.Extension"}
    with start_server(tiny_model, weights_dir=broadcasts, env=env, vllm=vllm) as server:
        yield server


@pytest.fixture
def server(faulty_server, broadcasts):
    assert faulty_server.update_weights(1, broadcasts / "before").is_success
    assert faulty_server.generate([20], max_tokens=1)
    return faulty_server


def in_the_engine(fault):
    return lambda folder: (folder / "fault").write_text(fault)


def stale_file(folder):
    shutil.copy(folder.with_name("before") / FILE, folder)


def stale_keys(folder):
    save_file(load_file(folder / FILE) | {KEYS: load_file(folder.with_name("before") / FILE)[KEYS]}, folder / FILE)


def one_bit_flipped(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / FILE).items()}
    tensors["model.embed_tokens.weight"].view(torch.int16)[5, 7] ^= 1
    save_file(tensors, folder / FILE)


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (stale_file, "model.embed_tokens.weight, "),
        (stale_keys, "model.layers.2.self_attn.qkv_proj.weight."),
        (one_bit_flipped, "model.embed_tokens.weight."),
        (in_the_engine("load nothing"), "model.embed_tokens.weight, "),
        (in_the_engine("skip a tensor"), "model.layers.1.mlp.down_proj.weight."),
        (in_the_engine("keep the packed copies"), "the packed copy of model.layers.0."),
    ],
)
def test_weights_that_are_not_the_trained_ones_fail_by_name_and_sample_nothing(server, tmp_path, fault, named):
    if "packed" in named and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this CPU packs no bfloat16")
    trained = server.weights_dir / "after"
    fault(folder := shutil.copytree(trained, server.weights_dir / tmp_path.name))
    response = server.update_weights(2, folder)
    assert response.status_code == 500
    assert f"not the trained ones. Checksums differ in {named}" in response.json()["error"]["message"]
    assert server.post([20], max_tokens=1).status_code == 409

    assert server.update_weights(2, trained).is_success
    assert server.generate([20], max_tokens=1)


def test_a_load_that_fails_half_way_blocks_sampling_until_the_next_update(server, tmp_path):
    trained = server.weights_dir / "after"
    in_the_engine("fail half way")(folder := shutil.copytree(trained, server.weights_dir / tmp_path.name))
    assert server.update_weights(2, folder).status_code == 500
    assert server.post([20], max_tokens=1).status_code == 409
    assert server.update_weights(2, trained).raise_for_status().json()["unproven"] is None
    assert server.generate([20], max_tokens=1)


def test_an_adapter_is_proven_on_a_base_that_the_trainer_rounded_and_a_skipped_tensor_fails(server, tiny_model):
    """The model's files are in float32."""
    broadcast(lora_policy(tiny_model, CONFIG, dtype="bfloat16"), adapter := server.weights_dir / "adapter")
    (marker := server.weights_dir / "skip a merged tensor").touch()
    try:
        failed = server.update_weights(2, adapter)
    finally:
        marker.unlink()
    assert failed.status_code == 500
    assert "Checksums differ in model.layers.1.mlp.down_proj.weight." in failed.text
    assert server.post([20], max_tokens=1).status_code == 409
    assert server.update_weights(2, adapter).raise_for_status().json()["unproven"] is None


def test_a_server_that_rounds_the_weights_says_that_it_cannot_prove_them(server):
    assert server.update_weights(3, server.weights_dir / "float32").is_success
    assert "version 3 without proof: the engine rounds" in server.log.read_text()
