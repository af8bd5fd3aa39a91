from copy import deepcopy

import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

from prime_rl.configs.trainer import TrainerConfig
from prime_rl.trainer.model.norms import fuse_norms
from tests.trainer_cases import make_policy

pytestmark = pytest.mark.usefixtures("two_threads")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def kept_bytes(norm, x):
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.setdefault(each.data_ptr(), each), lambda t: t):
        norm(x)
    return sum(each.nbytes for each in saved.values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 5, 37), (1, 3000, 128), (1, 0, 16)], ids=str)
@pytest.mark.parametrize("kind", [Qwen3RMSNorm, Olmo2RMSNorm])
def test_a_fused_norm_has_the_values_and_gradients_of_its_own_code(kind, shape, dtype, device):
    torch.manual_seed(0)
    fused = kind(shape[-1], eps=0.1).to(device, dtype)
    torch.nn.init.normal_(fused.weight)
    own = deepcopy(fused).float()
    fuse_norms(fused)
    x, upstream = torch.randn(2, *shape, device=device).to(dtype).transpose(1, 2)
    results = []
    for norm, inputs in ((fused, x.requires_grad_()), (own, x.detach().float().requires_grad_())):
        results.append([out := norm(inputs), *torch.autograd.grad(out, (inputs, norm.weight), upstream.to(out.dtype))])
    for found, expected in zip(*results, strict=True):
        assert found.dtype == dtype and found.shape == expected.shape
        assert (found - expected).norm() <= (1e-5 if dtype == torch.float32 else 2**-8) * expected.norm()


def test_on_a_cpu_it_rounds_where_transformers_and_the_server_do():
    torch.manual_seed(0)
    norm, x = Qwen3RMSNorm(64).bfloat16(), torch.randn(200, 64).bfloat16()
    torch.nn.init.normal_(norm.weight)
    own = norm(x)
    fuse_norms(norm)
    assert (norm(x) != own).float().mean() < 1e-3
    assert torch.equal(norm(x.float()), Qwen3RMSNorm.forward(norm, x.float()))  # mixed dtypes take its own code


@pytest.mark.parametrize("device", DEVICES)
def test_the_policys_norms_keep_a_third_of_the_bytes(tiny_model, device):
    model = make_policy(tiny_model, TrainerConfig(), "bfloat16", device).model
    norms = [module for module in model.modules() if isinstance(module, Qwen3RMSNorm)]
    assert len(norms) == 13
    for norm in norms:
        x = torch.ones(100, len(norm.weight), dtype=torch.bfloat16, device=device, requires_grad=True)
        assert kept_bytes(norm, x) < 1.1 * x.nbytes < 3 * x.nbytes <= kept_bytes(Qwen3RMSNorm.forward.__get__(norm), x)


class GatedRMSNorm(Qwen3RMSNorm):
    def forward(self, hidden_states, gate=1):
        return super().forward(hidden_states * gate)


class GroupedRMSNorm(Qwen3RMSNorm):
    def forward(self, hidden_states):
        return self.weight * torch.rms_norm(hidden_states.unflatten(-1, (2, -1)), [8], None, 1e-6).flatten(-2)


class WideningRMSNorm(Qwen3RMSNorm):
    def forward(self, hidden_states):
        return super().forward(hidden_states.float())


@pytest.mark.parametrize("kind", [Gemma3RMSNorm, GatedRMSNorm, GroupedRMSNorm, WideningRMSNorm])
def test_a_norm_that_computes_something_else_is_left_alone(kind):
    fuse_norms(norm := kind(16))
    assert norm.forward.__func__ is kind.forward
