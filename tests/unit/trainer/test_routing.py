import shutil
from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoConfig, Qwen3MoeModel

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.spec import compile_spec
from prime_rl.errors import UserError
from prime_rl.launcher import launch as launcher
from prime_rl.models.folder import has_experts
from prime_rl.rollouts.batch import Shard, read_batch, write_batch
from prime_rl.trainer.model.routing import check_routers
from prime_rl.trainer.packing import pack_sequences
from tests.distillation_cases import all_logits, plain_kl
from tests.lora_cases import lora_trainer, merged_model
from tests.routing_cases import (
    EXPERTS,
    FAMILIES,
    GROUPS,
    LATENT,
    LOCAL,
    SHAPE,
    Following,
    routed_batch,
    routing_config,
    save_experts,
)
from tests.trainer_cases import (
    LOSS_CASES,
    assert_same_gradients,
    gradients,
    make_policy,
    make_trainer,
    plain_loss,
    plain_model,
)

pytestmark = pytest.mark.slow

CONFIG = routing_config()
MISMATCH_KL, OVERRULED = "mismatch_kl/all/mean", "routing/mismatch_fraction"
REFUSED = {
    "phimoe": (LOCAL, "PhimoeForCausalLM .* does not choose its experts with one top-k"),
    "jetmoe": (LOCAL | {"kv_channels": 8}, "JetMoeForCausalLM .* does not hand its experts their ids"),
    "deepseek_v2": (GROUPS | LATENT | {"topk_method": "group_limited_greedy"}, "DeepseekV2ForCausalLM .* no weight"),
    "qwen3": (LOCAL, "Qwen3ForCausalLM .* none of its layers"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_experts(tmp_path_factory.mktemp("experts"))


@pytest.fixture(scope="module")
def batch(folder):
    return routed_batch(folder)


def assert_follows(folder, batch, config):
    trainer, plain = make_trainer(folder, config), Following(folder, batch)
    metrics = trainer.forward_backward(batch)
    (loss := plain_loss(plain, batch, config.loss)).backward()
    assert metrics["loss/mean"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_gradients(gradients(trainer), plain.model)
    routers = [
        master
        for name, master in trainer.policy.master_weights.items()
        if name.endswith((".gate.weight", ".router.weight"))
    ]
    assert routers and all(router.grad.abs().sum(1).all() for router in routers)
    assert 0.5 < metrics[OVERRULED] == pytest.approx(np.mean(plain.overruled)) and metrics[OVERRULED] < 1
    return metrics


def with_routes(batch, change):
    """The batch with other routes in rollout 4."""
    rollouts = list(batch.rollouts)
    routes = change(rollouts[4].fields["routed_experts"].astype(np.int32))
    rollouts[4] = replace(rollouts[4], fields={} if routes is None else {"routed_experts": routes})
    return replace(batch, rollouts=rollouts)


def put(route, layer=2):
    def change(routes):
        routes[3, layer] = route
        return routes

    return change


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_trainer_follows_routes_that_it_would_not_have_chosen(kind, tmp_path):
    folder = save_experts(tmp_path, kind)
    assert has_experts(folder)
    check_routers(ModelConfig(name=str(folder)))
    assert assert_follows(folder, routed_batch(folder, noise=0), CONFIG)[MISMATCH_KL] < 1e-10


def test_without_replay_the_trainer_chooses_its_own(folder):
    config = routing_config(enable_router_replay=False)
    metrics = make_trainer(folder, config).forward_backward(routed_batch(folder, noise=0))
    assert metrics[MISMATCH_KL] > 1e-3 and OVERRULED not in metrics


def test_unless_it_is_set_a_trainer_replays_the_routes_that_rollouts_have(folder):
    trainer, batch = make_trainer(folder, routing_config(enable_router_replay=None)), routed_batch(folder, noise=0)
    assert trainer.forward_backward(batch)[MISMATCH_KL] < 1e-10
    assert trainer.forward(batch)[0].tolist() == pytest.approx(batch.rollouts[0].logprobs.tolist(), abs=1e-5)
    assert trainer.forward_backward([replace(each, fields={}) for each in batch.rollouts])[MISMATCH_KL] > 1e-3


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("tokens", [1, 40, 2048])
@pytest.mark.parametrize("loss", ["ipo", "gspo"])
def test_routes_hold_in_every_pass(folder, batch, loss, tokens, recompute):
    config = routing_config(loss=LOSS_CASES[loss], micro_batch_tokens=tokens, activation_checkpointing=recompute)
    assert_follows(folder, batch, config)


def test_routes_in_another_order_are_shared_and_other_routes_are_not(folder, batch):
    inputs = [rollout.token_ids[:-1] for rollout in batch.rollouts]
    sent = [rollout.fields["routed_experts"] for rollout in batch.rollouts]
    read = make_policy(folder, CONFIG).routers.read(Shard.of(batch))
    blind, as_sets, as_sent = (len(pack_sequences(inputs, 2048, routes=r)[0].token_ids) for r in (None, read, sent))
    assert blind < as_sets < as_sent


def test_an_adapter_is_trained_along_the_routes(folder, batch):
    config = routing_config(loss=LOSS_CASES["gspo"], activation_checkpointing=True)
    trainer = lora_trainer(folder, config)
    metrics = trainer.forward_backward(batch)
    merged, leaves = merged_model(folder, trainer.policy.master_weights)
    plain_loss(Following(folder, batch, merged), batch, config.loss).backward()
    assert_same_gradients(gradients(trainer), leaves)
    rounded = lora_trainer(folder, config, "bfloat16").forward_backward(batch)
    assert rounded[MISMATCH_KL] == pytest.approx(metrics[MISMATCH_KL], rel=0.05)


@pytest.mark.parametrize("lora", [False, True])
def test_a_reference_chooses_its_own_routes(folder, batch, lora):
    config = routing_config(loss={"reference_kl": 0.5}, micro_batch_tokens=2048, activation_checkpointing=True)
    trainer = (lora_trainer if lora else make_trainer)(folder, config)
    own, following = (
        plain_model(folder),
        Following(folder, batch, merged_model(folder, trainer.policy.master_weights)[0] if lora else None),
    )
    expected = []
    for rollout in batch.rollouts:
        logits = (all_logits(model, rollout).detach() / rollout.temperature for model in (following, own))
        rows = zip(*logits, rollout.masks.to_lists(), strict=True)
        expected += [plain_kl(*row, 0, 0.0, "mask") for row in rows]
    metrics = trainer.forward_backward(batch)
    assert 1e-3 < metrics["reference_kl/all/mean"] == pytest.approx(np.mean(expected), rel=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda routes: None, "has no `routed_experts`, and others do"),
        (lambda routes: routes[:, :2], r"shape \[2, 2\] for each token, and the model needs ids for 3 layers of 2"),
        (lambda routes: routes[..., :1], r"shape \[3, 1\]"),
        (lambda routes: routes[:, 0], r"shape \[2\]"),
        (np.float32, "has float32"),
        (put([1, EXPERTS]), r"not among the model's 8: \[1, 8\] at token 3, layer 2"),
        (put([1, 258]), r"not among the model's 8: \[1, 258\]"),
        (put([-1, 2]), r"not among the model's 8: \[-1, 2\]"),
        (put([0, 0]), r"the same expert twice: \[0, 0\] at token 3, layer 2"),
    ],
)
def test_a_missing_or_misaligned_route_is_an_error(folder, batch, change, message, tmp_path):
    write_batch(tmp_path / "stored", with_routes(batch, change))
    trainer = make_trainer(folder, CONFIG)
    with pytest.raises(UserError, match=f"batch 1: rollout 4 .*{message}"):
        trainer.forward_backward(read_batch(tmp_path / "stored"))
    assert not any(master.grad.any() for master in trainer.policy.master_weights.values())


def test_a_batch_with_no_routes_is_refused_where_replay_is_asked_for(folder, batch):
    with pytest.raises(UserError, match="rollout 0 has no `routed_experts`; sample it with"):
        make_trainer(folder, CONFIG).forward_backward([replace(each, fields={}) for each in batch.rollouts])


def test_routes_need_a_row_for_each_input_token_and_none_for_a_dense_layer(folder, batch):
    with pytest.raises(ValueError, match=r"rows of `routed_experts` for \d+ input tokens"):
        with_routes(batch, lambda routes: routes[1:])
    assert_follows(folder, with_routes(batch, put([0, 0], layer=1)), CONFIG)


@pytest.mark.parametrize("kind", REFUSED)
def test_a_router_that_cant_be_replayed_is_refused_by_name(kind, tmp_path):
    settings, message = REFUSED[kind]
    AutoConfig.for_model(kind, **SHAPE | settings).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        check_routers(ModelConfig(name=str(tmp_path)))
    with pytest.raises(UserError, match=message):
        make_policy(save_experts(tmp_path, kind, settings), CONFIG)


def test_a_model_that_keeps_the_routes_from_its_layers_is_refused(folder, monkeypatch):
    forward = Qwen3MoeModel.forward
    monkeypatch.setattr(Qwen3MoeModel, "forward", lambda *args, routes=None, **kwargs: forward(*args, **kwargs))
    with pytest.raises(UserError, match="its experts are not called with the routes"):
        make_policy(folder, CONFIG)


@pytest.mark.preloaded
def test_a_run_is_refused_or_warned_before_anything_else_starts(tiny_model, tmp_path, monkeypatch, capsys):
    def warm_start(*_, **__):
        raise UserError("the checks are over")

    def launch(name, flags):
        model = f"--no-model.random --model.name {tmp_path / 'model'} --output-dir {tmp_path} --run.name {name}"
        launcher.launch(compile_spec(load_config(RLConfig, f"@ reverse_text/moe {model} {flags}".split())))

    monkeypatch.setattr(launcher, "warm_start", warm_start)
    save_experts(shutil.copytree(tiny_model, tmp_path / "model"), "phimoe", LOCAL)
    with pytest.raises(UserError, match="The routes of PhimoeForCausalLM can't be replayed"):
        launch("on", "--trainer.enable-router-replay true")
    assert "Warning" not in capsys.readouterr().out
    with pytest.raises(UserError, match="the checks are over"):
        launch("unset", "--trainer.enable-router-replay None")
    assert "Warning: the routes of this mixture of experts can't be replayed" in capsys.readouterr().out
