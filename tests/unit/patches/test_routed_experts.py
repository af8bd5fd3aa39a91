"""Routes through vLLM's own schedulers, capturer and output processor, with the calls that its GPU runner makes.

In place of a model, each pass gives each token a serial number as its route, and as its KV. So the routes in a reply
tell which pass they came from, even where real ones would differ only by rounding.
"""

import itertools
import pickle
from collections import deque
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import Qwen3MoeConfig
from vllm import SamplingParams
from vllm.config import AuxOutputConfig, CacheConfig, DeviceConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.distributed.aux_output_connector import worker
from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import routed_experts_capturer
from vllm.model_executor.models import registry
from vllm.sampling_params import RequestOutputKind as Kind
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy, get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from prime_rl.errors import UserError
from prime_rl.inference.patches import active_patches, apply_shared_vllm_patches, routed_experts
from prime_rl.inference.patches.settings import check_extra_args
from prime_rl.transport.wire import MISSING_ROUTES

BLOCK, BLOCKS, EXPERTS = 16, 14, 256
ASKS = {"routed_experts": True}
HEADS = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=16, dtype=torch.float32)


def model_config(folder):
    with mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):  # which takes many seconds
        return ModelConfig(str(folder), max_model_len=128, dtype="float32", skip_tokenizer_init=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = Qwen3MoeConfig(num_experts=EXPERTS, num_experts_per_tok=2, num_hidden_layers=1)
    config.architectures = ["Qwen3MoeForCausalLM"]
    config.save_pretrained(folder := tmp_path_factory.mktemp("experts"))
    return model_config(folder)


@pytest.fixture(autouse=True)
def one_rank_on_the_cpu(monkeypatch):
    monkeypatch.setattr(routed_experts_capturer, "current_platform", SimpleNamespace(device_type="cpu"))
    for module in (worker, routed_experts):
        monkeypatch.setattr(module, "get_tp_group", lambda: SimpleNamespace(is_first_rank=True))


class Router(torch.nn.Module):
    layer_id, capture_fn = 0, None


class Engine:
    def __init__(self, model, *, overlap=False, layer=None):
        self.config = VllmConfig(
            model_config=model,
            device_config=DeviceConfig("cpu"),
            cache_config=CacheConfig(block_size=BLOCK),
            scheduler_config=SchedulerConfig(
                max_model_len=128,
                is_encoder_decoder=False,
                max_num_batched_tokens=24,
                max_num_seqs=8,
                async_scheduling=overlap,
            ),
            aux_output_config=AuxOutputConfig(enable_return_routed_experts=True),
        )
        self.config.cache_config.num_gpu_blocks = BLOCKS
        group = KVCacheGroup.from_layers({"layer": layer or FullAttentionManager.layer_config(HEADS)})
        cache = KVCacheConfig(BLOCKS, [], [group])
        scheduler = self.config.scheduler_config.get_scheduler_cls()
        self.scheduler = scheduler(self.config, cache, StructuredOutputManager(self.config), BLOCK)
        self.router, self.depth, self.in_flight = Router(), 1 + overlap, deque()
        self.connector = worker.get_aux_output_connector(self.router, self.config)
        self.connector.initialize_output_storage(cache)
        self.kv, self.serials = np.zeros((BLOCKS, BLOCK), int), itertools.count()
        self.requests, self.blocks, self.expected, self.returned = {}, {}, {}, {}
        init_none_hash(sha256)

    def add(self, prompt, max_tokens):
        name, params = str(len(self.requests)), SamplingParams(max_tokens=max_tokens, extra_args=ASKS)
        self.requests[name] = Request(name, prompt, params, None, block_hasher=get_request_block_hasher(BLOCK, sha256))
        self.expected[name], self.returned[name] = [], []
        self.scheduler.add_request(self.requests[name])

    def step(self):
        step = self.scheduler.schedule()
        self.in_flight.append((step, *self._execute(pickle.loads(pickle.dumps(step)))))
        if len(self.in_flight) == self.depth:
            self._finish_step()

    def _execute(self, step):
        self.connector.begin_step(step.aux_output_connector_metadata)
        starts, cached = {}, step.scheduled_cached_reqs
        for new in step.scheduled_new_reqs:
            self.blocks[new.req_id], starts[new.req_id] = new.block_ids[0], new.num_computed_tokens
            self.blocks[new.req_id, "prefill"] = len(new.prefill_token_ids)
        for name, more, start in zip(cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True):
            self.blocks[name], starts[name] = self.blocks[name] + (more[0] if more else []), start
        if not (names := sorted(starts, reverse=True)):  # a runner has an order of its own
            return ModelRunnerOutput(req_ids=[]), None, {}
        ends, serials = {name: starts[name] + step.num_scheduled_tokens[name] for name in names}, []
        for name in names:
            for at in range(starts[name], ends[name]):
                serials.append(next(self.serials))
                self.kv[self.blocks[name][at // BLOCK], at % BLOCK] = serials[-1]
        seen = {name: self.kv[self.blocks[name]].ravel()[: ends[name]].tolist() for name in names}
        with set_forward_context(None, self.config):
            self.router.capture_fn(torch.tensor([divmod(serial, EXPERTS) for serial in serials]))
        batch = SimpleNamespace(
            req_ids=names,
            query_start_loc_np=np.cumsum([0, *(ends[name] - starts[name] for name in names)]),
            num_computed_tokens_np=np.array([starts[name] for name in names]),
        )
        sampled = np.array([ends[name] >= self.blocks[name, "prefill"] for name in names], int)
        pending = self.connector.prepare_output(batch)
        pending.enqueue_cpu_copy(num_sampled=sampled, num_rejected=0 * sampled)
        return ModelRunnerOutput(req_ids=names, sampled_token_ids=[[7] * count for count in sampled]), pending, seen

    def _finish_step(self):
        step, output, pending, seen = self.in_flight.popleft()
        output.aux_output_connector_output = pending and pickle.loads(pickle.dumps(pending.process_output()))
        for client in self.scheduler.update_from_output(step, output).values():
            for each in client.outputs:
                name = each.request_id
                self.expected[name] += seen[name][len(self.expected[name]) :]
                self.returned[name] += (each.routed_experts[:, 0] @ np.array([EXPERTS, 1])).tolist()

    def update_weights(self):
        while self.in_flight:
            self._finish_step()
        assert self.scheduler.reset_prefix_cache(reset_running_requests=True)

    def run(self):
        while self.scheduler.has_unfinished_requests():
            self.step()


@pytest.mark.parametrize("overlap", [False, True], ids=["one step at a time", "async scheduling"])
@pytest.mark.parametrize("seed", range(3))
def test_each_row_is_of_the_kv_that_its_token_was_sampled_from(model, overlap, seed):
    routed_experts.PATCH.apply()
    engine, rng = Engine(model, overlap=overlap), np.random.default_rng(seed)
    for _ in range(400):
        if rng.random() < 0.1:  # all replies are 7s, so a prompt may also go on from an earlier reply
            engine.add([int(rng.integers(3))] * 20 + [7] * int(rng.choice([5, 12, 28, 40])), int(rng.integers(1, 50)))
        if rng.random() < 0.01:
            engine.update_weights()
        engine.step()
    engine.run()
    assert engine.returned == engine.expected
    assert all(len(engine.returned[name]) == each.num_tokens - 1 for name, each in engine.requests.items())
    assert sum(each.num_preemptions for each in engine.requests.values()) > 10
    assert len({rows[0] for rows in engine.returned.values()}) < len(engine.requests), "no prompt was cached"


@pytest.mark.parametrize("patched", [False, True])
def test_vllm_alone_reports_old_routes_for_a_block_that_it_computes_again(model, patched):
    if patched:
        routed_experts.PATCH.apply()
    engine = Engine(model)
    for _ in range(2):
        engine.add([1] * 2 * BLOCK, 1)  # the last block is computed again, for its last token's logits
        engine.run()
    assert engine.expected["1"] == [*range(BLOCK), *range(2 * BLOCK, 3 * BLOCK)]
    assert engine.returned["1"] == engine.expected["1" if patched else "0"]


@pytest.mark.parametrize("patched", [False, True])
def test_with_or_without_the_patch_a_sampled_token_keeps_its_row_through_an_update(model, patched):
    if patched:
        routed_experts.PATCH.apply()
    engine = Engine(model)
    engine.add([1] * 20, 3)
    engine.step()
    engine.step()
    engine.update_weights()
    engine.run()
    assert engine.returned["0"] == [*range(21), 21 + 21]  # the 21 are read again, and only the next is new


def test_routes_follow_a_block_that_is_copied(model):
    routed_experts.PATCH.apply()
    engine = Engine(model)
    engine.add([1] * BLOCK, 1)
    engine.run()
    cache, step = engine.scheduler.aux_output_connector, SchedulerOutput.make_empty()
    step.kv_cache_block_copies = [KVCacheBlockCopy(engine.blocks["0"][0], BLOCKS - 1)]
    cache.write(step, None)
    assert cache._blocks[BLOCKS - 1, :, 0, 1].tolist() == list(range(BLOCK))


def test_what_cannot_have_exact_routes_is_refused_at_start(model, tiny_model):
    routed_experts.PATCH.apply()
    with pytest.raises(UserError, match="full-attention layer"):
        Engine(model, layer=SlidingWindowManager.layer_config(HEADS, sliding_window=32))
    with pytest.raises(UserError, match="Qwen3ForCausalLM is not a mixture of experts"):
        Engine(model_config(tiny_model))
    with pytest.raises(UserError, match="--enable-return-routed-experts"):
        VllmConfig(model_config=model, device_config=DeviceConfig("cpu"))
    capturing = {"model_config": model, "aux_output_config": AuxOutputConfig(enable_return_routed_experts=True)}
    with pytest.raises(UserError, match="only with prefix caching"):
        VllmConfig(
            **capturing, device_config=DeviceConfig("cpu"), cache_config=CacheConfig(enable_prefix_caching=False)
        )
    with pytest.raises(UserError, match="KV that is moved or offloaded"):
        VllmConfig(**capturing, device_config=DeviceConfig("cpu"), cache_config=CacheConfig(kv_offloading_size=1))


def test_a_server_that_does_not_capture_refuses_a_request_for_routes():
    apply_shared_vllm_patches()
    with pytest.raises(VLLMValidationError, match=r"Start the server with inference\.routed_experts"):
        check_extra_args(SamplingParams(extra_args=ASKS), returns_masks=True)


@pytest.mark.parametrize("mask_path", ["sparse", "bitset", "stock"])
@pytest.mark.parametrize("kind", [Kind.DELTA, Kind.FINAL_ONLY])
@pytest.mark.parametrize("last_rows", [0, 1, 2])
def test_a_reply_with_too_few_or_too_many_rows_fails(monkeypatch, mask_path, kind, last_rows):
    monkeypatch.setenv("PRIME_RL_MASK_PATH", mask_path)
    monkeypatch.setenv("PRIME_RL_ROUTED_EXPERTS", "1")
    apply_shared_vllm_patches()
    assert "routed_experts" in active_patches()
    processor, queue = OutputProcessor(None, collect_stats=False), RequestOutputCollector(kind, "r")
    params = SamplingParams(output_kind=kind, extra_args=ASKS)
    request = EngineCoreRequest("r", [1, 2, 3], None, params, None, 0.0, None, None, None)
    request.external_req_id = "r"
    processor.add_request(request, None, None, 0, queue)
    for rows, finish in ((3, None), (last_rows, FinishReason.LENGTH)):
        routes = np.zeros((rows, 1, 2), np.uint8) if rows else None
        processor.process_outputs([EngineCoreOutput("r", [7], finish_reason=finish, routed_experts=routes)])
    if last_rows == 1:
        assert queue.get_nowait().outputs[0].routed_experts.shape == (4, 1, 2)
    else:
        with pytest.raises(GenerationError, match=f"{MISSING_ROUTES}: request r has {3 + last_rows} for 4 tokens"):
            queue.get_nowait()
