"""Checksums, and the proof over workers that shard, replicate, pad and quantise: vLLM's own layers, rank by rank."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper
from zstandard import ZstdCompressor

from prime_rl import checksums
from prime_rl.adapters import Adapter, AdapterConfig
from prime_rl.checksums import MODULUS, checksum, weight_checksums
from prime_rl.deltas import Changes
from prime_rl.errors import UserError
from prime_rl.files.records import read_record, write_record
from prime_rl.inference.cpu.packed import PackedLinear
from prime_rl.inference.nccl_sender import NcclSender
from prime_rl.inference.weights.base import Base, compare_merged
from prime_rl.inference.weights.layout import Layout
from prime_rl.inference.weights.loading import Loading, round_rows
from prime_rl.inference.weights.served import AdapterUpdate, inspect_update, require_base
from prime_rl.transport.weights import ADAPTER_CONFIG_FILE, CHECKSUMS_FILE, DELTA_FILE, WeightChecksums

pytestmark = pytest.mark.usefixtures("two_threads")

SHAPES = {"embed.weight": (70, 32), "q.weight": (32, 32), "k.weight": (16, 32), "v.weight": (16, 32)}
SHAPES |= {"out.weight": (32, 32), "out.bias": (32,)}
CPU = torch.device("cpu")


def plain_checksum(tensor):
    total = 0
    for bits in tensor.float().flatten().numpy().view("uint32").tolist():
        for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
            bits = bits * multiplier % 2**64
            bits ^= bits >> 32
        total += bits
    return total % 2**64


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])  # the last takes the GPU's path
def test_a_checksum_is_the_plain_sum_of_hashes(dtype, device, monkeypatch):
    monkeypatch.setattr(checksums, "_VALUES_PER_THREAD", 100)
    monkeypatch.setattr(checksums, "_VALUES_PER_GPU_PASS", 100)
    values = torch.randn(33, 31, generator=torch.Generator().manual_seed(0)).to(dtype)
    for tensor in (values, values[::2].t(), values[0, 0], values[:0]):
        assert checksum(tensor.to(device)) == plain_checksum(tensor)


def test_a_checksum_ignores_the_layout_and_notices_steps_that_cancel():
    values = torch.randn(40, 24, generator=torch.Generator().manual_seed(0)).bfloat16()
    whole = checksum(values)
    assert whole == checksum(values.t()) == checksum(values.float()) == checksum(nn.functional.pad(values, (0, 8)))
    assert whole == sum(map(checksum, values.chunk(3, dim=1))) % MODULUS
    values.view(torch.int16)[0, :2] += torch.tensor([1, -1], dtype=torch.int16)
    assert checksum(values) != whole


def test_an_nccl_broadcast_carries_the_checksums(tmp_path):
    tensors = weights(0)
    NcclSender("127.0.0.1", 1, num_infer_gpus=1)(tmp_path / "step_1", tensors.items(), wait=lambda path: False)
    assert read_record(tmp_path / "step_1" / CHECKSUMS_FILE, WeightChecksums) == weight_checksums(tensors.items())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = VocabParallelEmbedding(70, 32)
        self.qkv = QKVParallelLinear(32, 8, total_num_heads=4, total_num_kv_heads=2, bias=False)
        self.out = RowParallelLinear(32, 32, bias=True)
        self.requires_grad_(False)

    def load_weights(self, weights):
        fuse = WeightsMapper(orig_to_new_stacked={f"{part}.weight": ("qkv.weight", part) for part in "vkq"})
        return AutoWeightsLoader(self).load_weights(weights, mapper=fuse)


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


@pytest.fixture
def start(monkeypatch):
    def start_workers(size, replicas=1, tensors=None, bits=None):
        models = []
        for rank in [*range(size)] * replicas:
            monkeypatch.setattr(parallel_state, "_TP", SimpleNamespace(rank_in_group=rank, world_size=size))
            with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
                models.append(model := Model())
            model.loading = Loading(model, bits)
            model.loading.run(model.load_weights, (tensors or weights(0)).items())
        return models

    return start_workers


def layout_of(models):
    return Layout([model.loading.layout() for model in models], [model.loading.held() for model in models])


def compare(layout, models, tensors):
    return layout.compare(weight_checksums(tensors.items()).tensors, [model.loading.held() for model in models])


@pytest.mark.parametrize(("size", "replicas"), [(1, 1), (2, 2), (4, 1)])  # 4 ranks hold each KV head twice
def test_one_stale_worker_is_found_under_tensor_and_data_parallelism(start, size, replicas):
    models = start(size, replicas)
    layout, trained = layout_of(models), weights(1)
    assert layout.shapes == SHAPES
    for model in models[1:]:
        model.load_weights(trained.items())
    assert compare(layout, models, trained) == (["embed.weight", "qkv.weight", "out.weight", "out.bias"], [])
    models[0].load_weights(item for item in trained.items() if item[0] != "k.weight")
    assert compare(layout, models, trained) == (["qkv.weight"], [])
    models[0].load_weights(trained.items())
    assert compare(layout, models, trained) == ([], [])


def write_delta(folder, old, new):
    folder.mkdir()
    changes = {name: Changes.catch_up(old[name].clone(), new[name])[0].encode(ZstdCompressor()) for name in old}
    save_file(changes, folder / DELTA_FILE)
    write_record(folder / CHECKSUMS_FILE, weight_checksums(new.items()))
    return folder


def sparsely_changed(tensors, seed):
    return {name: tensors[name].where(other < 1, other) for name, other in weights(seed).items()}


@pytest.mark.parametrize(("size", "replicas"), [(1, 1), (2, 2), (4, 1)])
def test_deltas_leave_each_parallel_worker_as_whole_weights_would(start, size, replicas, tmp_path):
    models, second = start(size, replicas), sparsely_changed(weights(0), 1)
    layout, third = layout_of(models), sparsely_changed(second, 2)
    deltas = [write_delta(tmp_path / "a", weights(0), second), write_delta(tmp_path / "b", second, third)]
    assert layout.no_deltas is None
    trained = weight_checksums(third.items()).tensors
    assert layout.compare(trained, [model.loading.stage(deltas[1:]).held for model in models])[0], "on another base"
    staged = [model.loading.stage(deltas) for model in models]
    assert layout.compare(trained, [each.held for each in staged]) == ([], [])
    assert not any(each.write() for each in staged)
    for model, expected in zip(models, start(size, replicas, third), strict=True):
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert [each.held.checksums for each in staged] == [model.loading.held().checksums for model in models]


@pytest.mark.parametrize(
    "change", [lambda each: each.copy_(each.flip(0)), lambda each: setattr(each, "data", each.t())]
)
def test_a_worker_that_reorders_a_parameter_takes_no_deltas(start, change):
    change((models := start(2))[1].qkv.weight)
    assert layout_of(models).no_deltas == "it reorders, pads or transforms q.weight"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1), (70, 33), (5000, 64), (48, 4100)])
def test_each_value_is_found_in_the_packed_copy(shape, dtype):
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this CPU packs no bfloat16")
    linear = PackedLinear(weight := torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype))
    memory, places = linear.locate(np.arange(weight.numel()))
    assert torch.equal(memory[places], weight.flatten())


def test_what_the_engine_quantises_is_named_as_unchecked_and_the_rest_is_still_checked(start):
    def quantise():
        model.out.weight.copy_(model.out.weight.to(torch.float8_e4m3fn))

    models = (model,) = start(1)
    quantise()
    layout = layout_of(models)
    model.load_weights(weights(1).items())
    quantise()
    assert compare(layout, models, weights(1)) == ([], ["out.weight"])
    assert compare(layout, models, weights(2)) == (["embed.weight", "qkv.weight", "out.bias"], ["out.weight"])


@pytest.mark.parametrize("bits", [2, 3, 8])
def test_rounding_gives_each_value_the_nearest_of_its_rows_levels(bits, monkeypatch):
    monkeypatch.setattr("prime_rl.inference.weights.loading._VALUES_PER_PASS", 100)
    matrices = torch.randn(2, 7, 40, generator=torch.Generator().manual_seed(bits)) * torch.arange(7)[:, None]
    levels = matrices.abs().amax(-1, keepdim=True) * torch.linspace(-1, 1, 2**bits - 1)
    nearest = levels.gather(-1, (matrices[..., None] - levels[..., None, :]).abs().argmin(-1))
    torch.testing.assert_close(round_rows(matrices, bits), nearest)
    assert round_rows(matrices.bfloat16(), bits).dtype == torch.bfloat16


def test_rounded_weights_are_proven_down_to_a_change_that_the_rounding_erases(start):
    def load(tensors, into):
        for model in into:
            model.load_weights(model.loading.renamed(tensors.items()))

    models, trained = start(2, bits=3), weights(1)
    layout = layout_of(models)
    assert compare(layout, models, weights(0)) == ([], [])
    load(trained, models)
    assert compare(layout, models, trained) == ([], [])
    assert torch.cat([model.out.weight for model in models], 1).equal(round_rows(trained["out.weight"], 3))
    assert models[0].out.bias.equal(trained["out.bias"])

    nudged = trained | {"k.weight": trained["k.weight"].clone()}
    nudged["k.weight"][0, trained["k.weight"][0].abs().argmin()] *= 1.01
    assert round_rows(nudged["k.weight"], 3).equal(round_rows(trained["k.weight"], 3))
    assert compare(layout, models, nudged) == (["qkv.weight"], [])

    for model in models:
        model.load_weights([("out.weight", trained["out.weight"])])  # past the rounding
    assert compare(layout, models, trained) == (["out.weight"], [])
    for stale in models:
        load(trained, models)
        load(weights(2), [model for model in models if model is not stale])
        assert len(compare(layout, models, weights(2))[0]) == 4


def test_an_update_may_hold_the_unused_tensors_of_the_checkpoint_or_lack_them(start):
    layout = layout_of(start(1, tensors={"mtp.weight": torch.ones(2)} | weights(0)))
    layout.require_same_model(SHAPES)
    layout.require_same_model(SHAPES | {"mtp.weight": (2,)})
    with pytest.raises(UserError, match=r"other\.bias is \(2,\) in them and absent"):
        layout.require_same_model(SHAPES | {"other.bias": (2,)})


def test_a_tensor_under_an_unknown_name_does_not_leave_its_parameter_empty(start):
    tensors = weights(0)
    tensors["proj.weight"] = tensors.pop("out.weight")
    with pytest.raises(UserError, match=r"nothing for out\.weight, and the model no place for proj\.weight"):
        start(1, tensors=tensors)


def adapter_for(seed, targets=("k", "out", "q")):
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for target in targets:
        rows, columns = SHAPES[f"{target}.weight"]
        tensors[f"base_model.model.{target}.lora_A.weight"] = torch.randn(2, columns, generator=generator)
        tensors[f"base_model.model.{target}.lora_B.weight"] = torch.randn(rows, 2, generator=generator)
    return Adapter(AdapterConfig(r=2, lora_alpha=3), tensors)


@pytest.mark.parametrize(("size", "replicas", "bits"), [(1, 1, None), (2, 2, None), (4, 1, None), (2, 1, 3)])
def test_a_merge_is_proven_to_be_this_base_plus_this_adapter_in_every_worker(start, tmp_path, size, replicas, bits):
    def merge(model, adapter, base):
        def load(tensors):
            model.load_weights(model.loading.renamed(tensors))

        return Base(tmp_path, base.items).merge(adapter, layout.dtypes(trained.base), CPU, torch.float32, load)

    def prove(last_adapter, last_base, afterwards=lambda: None):
        merges = [*(merge(model, adapter, base) for model in models[:-1]), merge(models[-1], last_adapter, last_base)]
        afterwards()
        return compare_merged(layout, trained, merges, [model.loading.held() for model in models])

    models, adapter, base = start(size, replicas, bits=bits), adapter_for(1), weights(0)
    layout, trained = layout_of(models), adapter.checksums(weight_checksums(base.items()).tensors)
    assert prove(adapter, base) == ([], [])
    a, b = (adapter.tensors[f"base_model.model.out.lora_{factor}.weight"] for factor in "AB")
    merged = base["out.weight"] + 1.5 * b @ a
    served = torch.cat([model.out.weight for model in models[:size]], 1)
    torch.testing.assert_close(served, round_rows(merged, bits) if bits else merged)

    assert "base_model.model.k.lora_A.weight" in prove(adapter_for(2), base)[0]
    assert "its scale" in prove(Adapter(AdapterConfig(r=2, lora_alpha=2), adapter.tensors), base)[0]
    for name, parameter in (("k.weight", "qkv.weight"), ("v.weight", "qkv.weight"), ("out.bias", "out.bias")):
        assert prove(adapter, base | {name: weights(1)[name]})[0] == [parameter]
    assert prove(adapter, base, partial(models[0].load_weights, [("out.weight", base["out.weight"])]))[0] == [
        "out.weight"
    ]


@pytest.mark.parametrize(("trainers", "served"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_a_small_update_survives_when_the_server_has_another_dtype_than_the_trainer(start, tmp_path, trainers, served):
    base = {name: tensor.bfloat16() for name, tensor in weights(0).items()}
    (model,) = start(1, tensors=base)
    model.to(served).loading = Loading(model)
    model.loading.run(model.load_weights, base.items())
    layout, adapter = layout_of([model]), Adapter(AdapterConfig(r=2, lora_alpha=1e-3), adapter_for(1, ["out"]).tensors)
    trained = adapter.checksums(weight_checksums((name, each.to(trainers)) for name, each in base.items()).tensors)
    merged = Base(tmp_path, base.items).merge(adapter, layout.dtypes(trained.base), CPU, served, model.load_weights)
    differing, unchecked = compare_merged(layout, trained, [merged], [model.loading.held()])
    assert not differing and bool(unchecked) == (served == torch.bfloat16)
    exact = adapter.merge("out.weight", base["out.weight"], torch.float32)
    assert model.out.weight.equal(adapter.merge("out.weight", base["out.weight"], served))
    assert not model.out.weight.float().equal(exact.bfloat16().float())


def test_the_base_is_compared_in_the_trainers_dtype_and_only_while_its_files_are_unchanged(start, tmp_path):
    def require(tensors):
        trained = weight_checksums(tensors.items()).tensors
        require_base(layout, [base.report(layout.dtypes(trained))], trained)

    (file := tmp_path / "model.safetensors").touch()
    layout, base = layout_of(start(1)), Base(tmp_path, weights(0).items)
    require(weights(0))
    require({f"model.{name}": tensor.bfloat16() for name, tensor in weights(0).items()})
    for other in (weights(0) | {"v.weight": weights(1)["v.weight"]}, weights(0) | {"v.bias": torch.ones(1)}):
        with pytest.raises(UserError, match=r"another base than the server's: they differ in v\.\w+\. "):
            require(other)
    file.unlink()
    with pytest.raises(UserError, match=r"have changed since it started, in .*model\.safetensors"):
        require(weights(0))


def test_an_adapter_is_not_merged_into_values_that_are_stored_without_their_scale(start):
    (model,) = start(1)
    model.out.weight.data = model.out.weight.to(torch.float8_e4m3fn)
    model.loading = Loading(model)
    model.loading.run(model.load_weights, weights(0).items())
    layout_of([model]).require_mergeable(adapter_for(0, ["q"]).shapes)
    with pytest.raises(UserError, match=r"out\.weight, which is stored quantised"):
        layout_of([model]).require_mergeable(adapter_for(0, ["out"]).shapes)


def test_an_adapter_that_comes_by_nccl_is_checked_from_its_announcement(start, tmp_path):
    def announce(name, rank):
        def describe(folder):
            (folder / ADAPTER_CONFIG_FILE).write_text(f'{{"peft_type": "LORA", "r": {rank}, "lora_alpha": 3}}')
            write_record(folder / CHECKSUMS_FILE, trained)

        NcclSender("127.0.0.1", 1, 1)(tmp_path / name, adapter.tensors.items(), lambda path: False, describe)
        return inspect_update(layout, tmp_path / name, confined=lambda path: path)

    adapter, layout = adapter_for(1), layout_of(start(1))
    trained = adapter.checksums(weight_checksums(weights(0).items()).tensors)
    update = announce("fit", rank=2)
    assert update == AdapterUpdate(tmp_path / "fit", update.nccl, trained)
    assert update.nccl.update_info["names"] == list(adapter.tensors)
    with pytest.raises(UserError, match="rank is 4"):
        announce("unfit", rank=4)
