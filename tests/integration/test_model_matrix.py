"""Each kind of published model, from the trainer to a server and back."""

import numpy as np
import pytest

from prime_rl.configs.trainer import TrainerConfig
from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import Batch, Rollout
from prime_rl.transport.wire import WEIGHTS_ROUTE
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
        trainer.save_weights(
            destination := server.weights_dir / f"{'lora' if trainer.policy.lora else 'full'}_{version}"
        )
        response = server.update_weights(version, destination)
        assert response.is_success, response.text
        assert response.json()["unproven"] is None
        batch = sample(server, version)
        assert mismatch_kl(batch) < MAX_KL


@pytest.mark.parametrize("name", MODELS)
def test_a_published_model_is_served_as_trained_after_each_of_two_updates(name, tmp_path):
    folder = publish(name, tmp_path / "model")
    with start_server(folder, dtype="float32") as server:
        train_two_steps(server, make_trainer(folder, CONFIG))
        assert server.http.post(WEIGHTS_ROUTE, json={"version": 0}).raise_for_status().json()["unproven"] is None
        train_two_steps(server, make_trainer(folder, CONFIG, lora={}))
