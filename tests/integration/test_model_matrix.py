"""Each kind of published model, from the trainer to a server and back."""

import os
from unittest import mock

import numpy as np
import pytest

from prime_rl import Sampler, Trainer
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import Batch, Rollout
from prime_rl.transport.weights import is_delta
from prime_rl.transport.wire import TOKEN_VARIABLE, WEIGHTS_ROUTE
from tests.integration.reference import served_logprobs
from tests.integration.servers import start_server
from tests.published_models import MODELS, VOCAB_SIZE, publish
from tests.trainer_cases import make_trainer

CONFIG = TrainerConfig(optim={"lr": 1e-3})
PROMPT = list(range(20, 40))  # longer than a page of the prefix cache
MAX_KL = 1e-6


def sample(server, version):
    rollouts = []
    for seed in range(4):
        choice = server.generate(PROMPT, max_tokens=16, top_k=20, ignore_eos=True, logprobs=0, seed=seed)
        ids = np.int32(PROMPT + choice["token_ids"])
        masks = SamplingMasks.from_lists(choice["sampling_mask"], VOCAB_SIZE)
        numbers = {"temperature": 1.0, "advantage": (-1.0) ** seed, "reward": 0.0, "group": 0}
        sampled, logprobs = np.arange(len(ids)) >= len(PROMPT), served_logprobs(choice).numpy()
        rollouts.append(Rollout(ids, sampled, logprobs, masks, policy_version=version, source="test", **numbers))
    return Batch(version + 1, rollouts)


def train_two_steps(server, trainer):
    def mismatch_kl(batch):
        trainer.zero_grad()
        return trainer.forward_backward(batch)["mismatch_kl/all/mean"]

    batch = sample(server, 0)
    assert mismatch_kl(batch) < MAX_KL
    for version in (1, 2):
        trainer.optim_step()
        assert mismatch_kl(batch) > 1000 * MAX_KL, "stale weights would pass"
        destination = server.weights_dir / f"{'lora' if trainer.policy.lora else 'full'}_{version}"
        trainer.broadcaster.publish(destination, max_share=1)
        assert is_delta(destination) == (version == 2 and not trainer.policy.lora)
        response = server.update_weights(version, destination)
        assert response.is_success, response.text
        assert (response.json()["unproven"], response.json()["no_deltas"]) == (None, None)
        batch = sample(server, version)
        assert mismatch_kl(batch) < MAX_KL


@pytest.mark.parametrize("name", MODELS)
def test_a_published_model_is_served_as_trained_after_each_of_two_updates(name, tmp_path):
    folder = publish(name, tmp_path / "model")
    with start_server(folder, dtype="float32") as server:
        train_two_steps(server, make_trainer(folder, CONFIG))
        assert server.http.post(WEIGHTS_ROUTE, json={"version": 0}).raise_for_status().json()["unproven"] is None
        train_two_steps(server, make_trainer(folder, CONFIG, lora={}))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 0.05)])
def test_a_hybrid_goes_on_from_cached_states_and_sends_the_routes_that_made_them(dtype, tolerance, tmp_path):
    folder, prompt = publish("qwen3-next", tmp_path, max_position_embeddings=1024), [*range(10, 120)] * 4
    trainer = Trainer(folder, dtype=dtype, enable_router_replay=True)
    with (
        start_server(folder, dtype=dtype, routed_experts=True, vllm={"max_num_batched_tokens": 300}) as server,
        mock.patch.dict(os.environ, {TOKEN_VARIABLE: server.token}),
        Sampler(folder, dtype=dtype, base_url=server.url, output_dir=server.weights_dir) as sampler,
    ):
        for prompts in ([prompt], [prompt, [*prompt[:400], 7], prompt[:3]]):
            rollouts = [
                each for group in sampler.sample(prompts, 2, top_k=20, max_completion_tokens=60) for each in group
            ]
            for rollout, logprobs in zip(rollouts, trainer.forward(rollouts), strict=True):
                assert "routed_experts" in rollout.fields
                assert np.abs(rollout.logprobs - logprobs.numpy()).mean() < tolerance
        assert server.metric("vllm:prefix_cache_hits_total") > 3 * 300


def test_a_tied_head_that_vllm_would_leave_empty_is_refused(tmp_path):
    with (
        pytest.raises(RuntimeError, match="no LM head"),
        start_server(publish("qwen3-next", tmp_path, tie_word_embeddings=True)),
    ):
        pass
