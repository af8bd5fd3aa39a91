"""What only shows with the CPU platform switched on, which takes a process of its own."""

import json
import os
import subprocess
import sys

import pytest

PROGRAM = """
import json, torch
from unittest import mock
from prime_rl.errors import UserError
from prime_rl.inference.cpu.worker import PortableCpuWorker, layers
from transformers.activations import ACT2FN
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import activation, layernorm

refusal = None
with mock.patch.object(layernorm, "RMSNorm", torch.nn.RMSNorm):
    try:
        PortableCpuWorker()
    except UserError as error:
        refusal = str(error)
replaced = layernorm.RMSNorm.forward_cpu is layers.rms_norm

layers.install()
x, errors = torch.randn(3, 64, generator=torch.Generator().manual_seed(0)), {}
with set_current_vllm_config(VllmConfig(compilation_config={"mode": 0})), torch.no_grad():
    for name in activation._ACTIVATION_REGISTRY.keys() & ACT2FN.keys() - {"xielu"}:  # which has weights
        errors[name] = (activation.get_act_fn(name)(x) - ACT2FN[name](x)).abs().max().item()
    for name in activation._ACTIVATION_AND_MUL_REGISTRY.keys() & ACT2FN.keys():
        expected = ACT2FN[name](x[:, :32]) * x[:, 32:]
        errors[f"gated {name}"] = (activation.get_act_and_mul_fn(name)(x) - expected).abs().max().item()
print(json.dumps({"refusal": refusal, "replaced": replaced, "errors": errors}))
"""


@pytest.fixture(scope="module")
def found():
    env = os.environ | {"PRIME_RL_CPU": "1", "TORCHDYNAMO_DISABLE": "1"}
    result = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.preloaded
def test_changed_vllm_code_is_named_before_anything_is_replaced(found):
    assert "The CPU platform supports vllm 0." in found["refusal"]
    assert "differs in vllm.model_executor.layers.layernorm:RMSNorm. " in found["refusal"]
    assert not found["replaced"]


def test_each_of_vllms_activations_runs_and_agrees_with_transformers(found):
    assert {"gelu_new", "gelu_fast", "quick_gelu", "gated gelu_pytorch_tanh"} <= found["errors"].keys()
    assert max(found["errors"].values()) < 1e-5, found["errors"]
