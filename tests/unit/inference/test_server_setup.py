"""What the server decides before vLLM starts: its arguments, who may call it, and whether our plugins act."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError
from starlette.responses import Response
from starlette.testclient import TestClient

from prime_rl.configs.inference import REFUSED_VLLM_KEYS, InferenceConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.files.records import read_record
from prime_rl.inference import plugins
from prime_rl.inference.access import TokenGuard, is_loopback, require_token_for
from prime_rl.inference.server import parse_options, serve, vllm_options
from prime_rl.transport.weights import NCCL_FILE, NcclBroadcast
from prime_rl.transport.wire import STATUS_ROUTE, TOKEN_VARIABLE, WEIGHTS_ROUTE


@pytest.fixture
def parse(monkeypatch):
    """vLLM's parser fails where it finds no platform, as on a CPU with our plugin off."""
    from vllm.platforms import current_platform

    monkeypatch.setattr(type(current_platform), "device_type", current_platform.device_type or "cpu")
    return lambda **vllm: parse_options(vllm_options(InferenceConfig(vllm=vllm), ModelConfig(), on_cpu=False))


def test_logits_are_float32_unless_that_is_turned_off(parse):
    assert parse().hf_overrides == {"head_dtype": "float32"}
    for own in ({"rope_theta": 5}, '{"rope_theta": 5}'):
        assert parse(hf_overrides=own).hf_overrides == {"head_dtype": "float32", "rope_theta": 5}
    assert parse(hf_overrides={"head_dtype": "model"}).hf_overrides == {"head_dtype": "model"}
    assert "hf_overrides" not in vllm_options(InferenceConfig(enable_fp32_lm_head=False), ModelConfig(), on_cpu=False)
    for bad in ("{", [1]):
        with pytest.raises(UserError, match="hf_overrides must be a table"):
            parse(hf_overrides=bad)


def test_gpu_settings_reach_vllm(parse):
    arguments = parse(
        data_parallel_size=2,
        tensor_parallel_size=4,
        gpu_memory_utilization=0.3,
        enable_prefix_caching=False,
        served_model_name=["a", "b"],
        weight_transfer_config={"backend": "nccl"},
    )
    assert (arguments.data_parallel_size, arguments.tensor_parallel_size) == (2, 4)
    assert (arguments.gpu_memory_utilization, arguments.kv_cache_memory_bytes) == (0.3, None)
    assert (arguments.enable_prefix_caching, arguments.served_model_name) == (False, ["a", "b"])
    assert arguments.weight_transfer_config.backend == "nccl"
    assert (arguments.host, arguments.trust_remote_code, arguments.return_sampling_mask) == ("127.0.0.1", False, True)
    assert REFUSED_VLLM_KEYS.keys() <= vars(arguments).keys()


@pytest.mark.parametrize(
    ("own", "fraction"),
    [({}, 0.9), ({"gpu_memory_utilization": 0.97}, 0.97), ({"device_memory_utilization": 0.5}, 0.5)],
)
def test_the_cache_leaves_room_for_nccl_unless_the_user_has_sized_it(parse, own, fraction):
    nccl = {"weight_transfer_config": {"backend": "nccl"}}
    assert parse(**nccl, **own).gpu_memory_utilization == fraction
    assert parse().gpu_memory_utilization is None
    sized = InferenceConfig(kv_cache_bytes=2**30, vllm=nccl)
    assert "gpu_memory_utilization" not in vllm_options(sized, ModelConfig(), on_cpu=False)


@pytest.mark.parametrize(
    ("vllm", "complaint"),
    [({"max_num_seq": 4}, "Did you mean max_num_seqs"), ({"max_num_seqs": "many"}, "max-num-seqs")],
)
def test_a_mistaken_vllm_argument_is_named(parse, vllm, complaint):
    with pytest.raises(UserError, match=complaint):
        parse(**vllm)


@pytest.mark.parametrize("key", ["spec-method", "enable_batch_sharded_sampling", "api_key"])
def test_vllm_arguments_that_break_replay_or_leak_secrets_are_refused_at_config_time(key):
    with pytest.raises(ValidationError, match=f"inference.vllm.{key.replace('-', '_')} can't be set"):
        InferenceConfig(vllm={key: True})


@pytest.mark.parametrize("vllm", [{"tensor_parallel_size": 2}, {"weight_transfer_config": {"backend": "nccl"}}])
def test_gpu_features_are_refused_on_a_cpu(vllm):
    with pytest.raises(UserError, match="needs GPUs"):
        vllm_options(InferenceConfig(vllm=vllm), ModelConfig(), on_cpu=True)


def test_rounded_weights_are_refused_where_an_update_would_pass_the_rounding_by():
    config = InferenceConfig(weight_bits=3, vllm={"weight_transfer_config": {"backend": "nccl"}})
    with pytest.raises(UserError, match=r"weight_bits.*filesystem"):
        vllm_options(config, ModelConfig(), on_cpu=False)


def test_rounded_weights_are_refused_without_the_loader_that_rounds_them(monkeypatch):
    monkeypatch.setenv("PRIME_RL_WEIGHT_BITS", "3")
    monkeypatch.delenv("PRIME_RL_WEIGHTS_DIR", raising=False)
    with pytest.raises(UserError, match="Set PRIME_RL_WEIGHTS_DIR"):
        plugins.patches()


def test_a_port_in_use_is_reported_before_any_long_work(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match=r"in use.*inference\.port"):
        serve(InferenceConfig(port=taken.getsockname()[1]), ModelConfig(), tmp_path)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", None, "192.0.2.1", "node-3"])
def test_any_address_but_loopback_demands_a_token(monkeypatch, host):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    with pytest.raises(UserError, match=TOKEN_VARIABLE):
        require_token_for(host)
    assert all(map(is_loopback, ["127.0.0.1", "::1", "localhost"]))


def test_an_exposed_server_opens_only_its_health_check():
    client = TestClient(TokenGuard(Response(), "secret", exposed=True))
    assert client.get("/health").status_code == 200
    for route in ("/metrics", "/tokenize", "/v1/models", "/docs", "/health/../metrics", STATUS_ROUTE, WEIGHTS_ROUTE):
        assert client.get(route).status_code == 401
        assert client.get(route, headers={"Authorization": "Bearer sécret".encode()}).status_code == 401
        assert client.get(route, headers={"Authorization": "Bearer secret"}).status_code == 200


@pytest.mark.parametrize("token", [None, ""])
def test_a_server_with_no_token_takes_no_weights(token):
    client = TestClient(TokenGuard(Response(), token, exposed=False))
    assert client.post(WEIGHTS_ROUTE, headers={"Authorization": "Bearer "}).status_code == 401


@pytest.mark.parametrize(("switch", "plugin"), [("CPU", plugins.cpu_platform), ("PATCHES", plugins.patches)])
def test_an_unsupported_vllm_is_told_the_supported_one_only_if_we_are_switched_on(monkeypatch, switch, plugin):
    monkeypatch.setattr(plugins, "version", lambda package: "0.1.0")
    monkeypatch.delenv(f"PRIME_RL_{switch}", raising=False)
    assert plugin() is None
    monkeypatch.setenv(f"PRIME_RL_{switch}", "1")
    with pytest.raises(UserError, match=f"supports vLLM {plugins.SUPPORTED_VLLM}, but 0.1.0"):
        plugin()


def test_an_unrelated_vllm_serve_runs_none_of_our_code():
    """Without a GPU it can't start at all, so this takes the steps by which `vllm serve` loads plugins."""
    program = """
import json, sys
from vllm import platforms, plugins
plugins.load_general_plugins()
found = type(platforms.current_platform).__module__, len(plugins.load_endpoint_plugins(("generate",)))
print(json.dumps([*found, sorted(name for name in sys.modules if name.startswith("prime_rl."))]))
"""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PRIME_RL_", "VLLM_PLUGINS"))}
    output = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, check=True).stdout
    platform, endpoints, modules = json.loads(output.splitlines()[-1])
    assert platform.startswith("vllm.") and not endpoints
    assert modules == ["prime_rl.errors", "prime_rl.guards", "prime_rl.inference", "prime_rl.inference.plugins"]


def test_an_nccl_announcement_is_what_vllms_engine_parses(tmp_path):
    import torch
    from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine as Engine

    from prime_rl.inference.nccl_sender import NcclSender

    sender = NcclSender("127.0.0.1", 1234, num_infer_gpus=4)
    sender(tmp_path / "step_1", [("w", torch.ones(2, 3, dtype=torch.bfloat16))], wait=Path.exists)  # nobody listens
    broadcast = read_record(tmp_path / "step_1" / NCCL_FILE, NcclBroadcast)
    group, tensors = Engine.init_info_cls(**broadcast.init_info), Engine.update_info_cls(**broadcast.update_info)
    assert (group.master_port, group.world_size, group.rank_offset, group.packed) == (1234, 5, 1, True)
    assert (tensors.names, tensors.dtype_names, tensors.shapes) == (["w"], ["bfloat16"], [[2, 3]])


def test_speculative_decoding_is_refused_only_where_its_draws_or_masks_would_be_wrong():
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    config = InferenceConfig(vllm={"speculative_config": drafts})
    assert parse_options(vllm_options(config, ModelConfig(), on_cpu=False)).speculative_config == drafts
    assert config.obstacle_to_routes == "inference.vllm.speculative_config"
    with pytest.raises(UserError, match="speculative_config needs a GPU"):
        vllm_options(config, ModelConfig(), on_cpu=True)
    for keys in (
        {"rejection_sample_method": "synthetic"},
        {"rejection_sample_method": "fly"},
        {"enable_adaptive_verification": True},
    ):
        with pytest.raises(ValueError, match="speculative_config: "):
            InferenceConfig(vllm={"speculative_config": drafts | keys})
