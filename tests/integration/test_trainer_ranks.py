import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from prime_rl.checksums import weight_checksums
from prime_rl.configs.trainer import MICRO_BATCH_STRETCH, TrainerConfig
from prime_rl.deltas import read_weights
from prime_rl.files.records import read_record
from prime_rl.models.adapter_info import AdapterInfo, BaseFiles
from prime_rl.rollouts.batch import read_batch, read_shards, write_batch
from prime_rl.run.checkpoints import verify_checkpoint
from prime_rl.trainer.packing import pack_sequences
from prime_rl.trainer.rl import train
from prime_rl.trainer.state.checkpoint import load_checkpoint
from prime_rl.trainer.state.restoring import export_checkpoint
from prime_rl.transport.weights import CHECKSUMS_FILE, AdapterChecksums, Chain, WeightChecksums
from tests.distillation_cases import (
    SELF_TAUGHT,
    TEACHERS,
    plain_objective,
    save_teacher,
    scored_batch,
    with_draws,
    with_hints,
)
from tests.integration.servers import free_port
from tests.integration.two_ranks import (
    CONFIG,
    CONVERTED,
    GRADIENT_CASES,
    LORA_CASES,
    LORA_CONFIG,
    LORA_ROUTING,
    LOSS_RUNS,
    ROUTING_RUNS,
    SEVERAL,
    SFT_RUN,
    SHARDED_OPTIMIZERS,
    distillation_runs,
    own_loop,
    run_of,
)
from tests.lora_cases import lora_policy, merged_model
from tests.optimizer_cases import OPTIMIZERS, make_optimizer, stepped_optimizer, tensors_of
from tests.routing_cases import Following, routed_batch, routing_config, save_experts
from tests.sft_cases import sft_run
from tests.trainer_cases import (
    assert_same_gradients,
    gradients,
    make_batch,
    make_episodes,
    make_run,
    make_trainer,
    metrics_of,
    plain_loss,
    plain_model,
)


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    """What two gloo ranks left behind. `one` is the same run on one rank."""
    folder, model = tmp_path_factory.mktemp("ranks"), plain_model(tiny_model)
    model.save_pretrained(folder / "tied")
    untied = AutoConfig.from_pretrained(tiny_model, tie_word_embeddings=False)
    AutoModelForCausalLM.from_config(untied).save_pretrained(folder / "untied")
    write_batch(folder / "replay.batch", make_batch(model, noise=0.1))
    write_batch(folder / "full.batch", make_batch(model, replay=False))
    write_batch(folder / "single.batch", make_batch(model, groups=1, group_size=1))
    write_batch(folder / "episodes.batch", make_episodes(model))
    write_batch(folder / "full_episodes.batch", make_episodes(model, replay=False))
    teacher = save_teacher(TEACHERS["biased"], tiny_model, folder / "teacher")
    models = model, plain_model(teacher)
    write_batch(folder / "scored.batch", with_draws(scored_batch(*models), *models))
    write_batch(folder / "routed.batch", routed := routed_batch(save_experts(folder / "experts")))
    write_batch(folder / "routed_single.batch", replace(routed, rollouts=routed.rollouts[:1]))
    save_experts(folder / "one_expert", "mixtral", {"num_local_experts": 1, "num_experts_per_tok": 1})
    save_experts(
        folder / "fused", "olmo_hybrid", {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    )  # stores q, k and v apart
    stored = load_file(shutil.copytree(folder / "tied", folder / "own_head") / "model.safetensors")
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()
    stored["lm_head.weight"][-1] += 1  # only the second rank can see that the two are not tied
    save_file(stored, folder / "own_head/model.safetensors", {"format": "pt"})
    batches = [make_batch(model, step) for step in (1, 2, 3)]
    for name in ("one", "run", "failed", "signalled", "lora_one", "lora", "several", "several_one"):
        make_run(folder / name, tiny_model, batches)
    for prefix, config in {"": CONFIG, "lora_": LORA_CONFIG}.items():
        train(config, run_of(one := folder / f"{prefix}one", tiny_model))
        shutil.copytree(one, folder / f"{prefix}from_one", ignore=shutil.ignore_patterns("weights"))
    (damaged,) = shutil.copytree(folder / "from_one", folder / "damaged").glob("checkpoints/step_2/*.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-6] + b"damage")
    port = free_port()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={port}", "-m", "tests.integration.two_ranks", tiny_model, folder]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[2]) as process:
        try:
            assert process.wait(timeout=240) == 0
        finally:
            process.terminate()
    return folder


def results_of(folder, rank):
    return json.loads((folder / f"results.{rank}.json").read_text())


def assert_same_model(first, second, file="model.safetensors"):
    """To a tenth of one update."""
    torch.testing.assert_close(*(load_file(path / file) for path in (first, second)), rtol=0, atol=1e-5)


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_two_ranks_give_the_loss_gradient_and_metrics_of_one(case, folder):
    source, name, dtype, _ = GRADIENT_CASES[case]
    batch, model = read_batch(folder / f"{name}.batch"), plain_model(folder / source)
    tolerance = 1e-4 if dtype == "float32" else 0.02
    plain_loss(model, batch, CONFIG.loss).backward()
    assert_same_gradients(load_file(folder / f"{case}.0.safetensors"), model, tolerance, dtype)
    alone = make_trainer(folder / source, CONFIG, dtype).forward_backward(batch)
    assert results_of(folder, 0)[case] == results_of(folder, 1)[case] == pytest.approx(alone, abs=tolerance)


@pytest.mark.parametrize("case", LOSS_RUNS)
def test_each_loss_is_its_plain_formula_on_two_ranks(case, folder):
    loss, name, _ = LOSS_RUNS[case]
    config, batch, model = TrainerConfig(loss=loss), read_batch(folder / f"{name}.batch"), plain_model(folder / "tied")
    plain_loss(model, batch, config.loss).backward()
    assert_same_gradients(load_file(folder / f"{case}.0.safetensors"), model)
    alone = make_trainer(folder / "tied", config).forward_backward(batch)
    assert results_of(folder, 0)[case] == results_of(folder, 1)[case] == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize("case", ["masks", "dense"])
def test_sharded_teachers_and_references_give_the_plain_terms(case, folder):
    (loss, algos), model = distillation_runs(folder)[case], plain_model(folder / "tied").double()
    batch, loss = read_batch(folder / "scored.batch"), TrainerConfig(loss=loss).loss
    total, expected = plain_objective(model, batch, loss, algos, str(folder / "untied"))
    total.backward()
    assert_same_gradients(load_file(folder / f"{case}.0.safetensors"), model)
    assert results_of(folder, 0)[case] == results_of(folder, 1)[case]
    assert {name: results_of(folder, 0)[case][name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_two_ranks_take_the_same_mini_batches_as_one(folder, tiny_model):
    train(SEVERAL, run_of(folder / "several_one", tiny_model))
    assert_same_model(folder / "several/weights", folder / "several_one/weights")


def test_a_sharded_policy_teaches_itself_as_a_whole_one_does(folder):
    trainer = make_trainer(folder / "tied", CONFIG, algos=SELF_TAUGHT, loss={"reference_kl": 0.1})
    trainer.forward_backward(with_hints(read_batch(folder / "scored.batch")))
    torch.testing.assert_close(load_file(folder / "hinted.0.safetensors"), gradients(trainer), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("case", ["gspo on episodes", "gspo on full_episodes"])
def test_both_ranks_have_some_of_those_episodes_and_small_packs_split_one(case, folder):
    _, name, tokens = LOSS_RUNS[case]
    splits = []
    for share in (read_shards(folder / f"{name}.batch", rank, 2)[0] for rank in (0, 1)):
        inputs = [rollout.token_ids[:-1] for rollout in share.rollouts]
        micro_batches = pack_sequences(inputs, tokens, stretch=MICRO_BATCH_STRETCH)
        parts = [episode for micro_batch in micro_batches for episode in set(share.episodes()[micro_batch.members])]
        assert parts
        splits.append(len(parts) > len(set(parts)))
    assert any(splits) == (tokens == 24)


@pytest.mark.parametrize("case", ROUTING_RUNS)
def test_two_ranks_follow_the_servers_routes(case, folder):
    name, settings = ROUTING_RUNS[case]
    config, batch = routing_config(**settings), read_batch(folder / f"{name}.batch")
    plain = Following(folder / "experts", batch)
    plain_loss(plain, batch, config.loss).backward()
    assert_same_gradients(load_file(folder / f"{case}.0.safetensors"), plain.model)
    alone = make_trainer(folder / "experts", config).forward_backward(batch)
    assert results_of(folder, 0)[case] == results_of(folder, 1)[case] == pytest.approx(alone, abs=1e-4)


def test_two_ranks_publish_the_weights_of_one(folder, tiny_model):
    one, two = (run_of(folder / name, tiny_model) for name in ("one", "run"))
    assert_same_model(two.folder.weights, one.folder.weights)
    assert_same_model(two.folder.broadcast(2), one.folder.broadcast(2))
    assert metrics_of(two, 3)["optim/grad_norm"] == pytest.approx(metrics_of(one, 3)["optim/grad_norm"], rel=1e-4)


@pytest.mark.parametrize("name", CONVERTED)
def test_what_two_ranks_load_and_publish_is_the_models_own_file_with_its_checksums(name, folder):
    own, published = (load_file(folder / each / "model.safetensors") for each in (name, f"{name}.broadcast"))
    torch.testing.assert_close(published, own, rtol=0, atol=0)
    assert read_record(folder / f"{name}.broadcast" / CHECKSUMS_FILE, WeightChecksums) == weight_checksums(own.items())


@pytest.mark.parametrize("name", ["deltas", "deltas_of_one_part"])
def test_the_deltas_of_two_ranks_add_up_to_their_whole_weights(folder, name):
    last = folder / name / "step_3"
    assert len(Chain.of(last).deltas) == 2
    whole = load_file(folder / name / "whole_3/model.safetensors")
    torch.testing.assert_close(dict(read_weights(last)), whole, rtol=0, atol=0)


def test_a_sender_gets_the_whole_model_from_two_ranks(folder):
    expected = {name: each.bfloat16() for name, each in load_file(folder / "experts/model.safetensors").items()}
    torch.testing.assert_close(load_file(folder / "sent.safetensors"), expected, rtol=0, atol=0)


def test_a_write_that_fails_on_the_second_rank_leaves_nothing(folder):
    assert not list((folder / "full").iterdir())


def test_two_ranks_describe_an_adapters_base_as_its_files_do(folder):
    base = weight_checksums(load_file(folder / "experts/model.safetensors").items())
    assert read_record(folder / "experts.adapter" / CHECKSUMS_FILE, AdapterChecksums).base == base.tensors
    assert AdapterInfo.read(folder / "experts.adapter").base == BaseFiles.of(folder / "experts")


def test_a_checkpoint_of_two_ranks_resumes_on_one_and_the_reverse(folder, tiny_model, tmp_path):
    shutil.copytree(folder / "run", tmp_path / "run", ignore=shutil.ignore_patterns("weights"))
    train(CONFIG, run_of(tmp_path / "run", tiny_model, start_step=2))
    assert_same_model(tmp_path / "run/weights", folder / "run/weights")
    assert_same_model(folder / "from_one/weights", folder / "one/weights")


def test_a_checkpoint_of_two_ranks_is_exported_whole(folder, tiny_model, tmp_path):
    run = run_of(folder / "run", tiny_model)
    assert len(list(run.folder.checkpoint(2).glob("*.safetensors"))) > 1
    export_checkpoint(run.folder.checkpoint(2), run.model, tmp_path)
    weights = (load_file(path / "model.safetensors") for path in (tmp_path, run.folder.broadcast(2)))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("case", LORA_CASES)
def test_a_sharded_adapter_gets_the_gradient_of_the_merged_model(case, folder):
    name, batch, dtype, loss = LORA_CASES[case]
    config, batch = TrainerConfig(loss=loss), read_batch(folder / f"{batch}.batch")
    model, leaves = merged_model(folder / name, lora_policy(folder / name, config, dtype).master_weights)
    plain_objective(model, batch, config.loss, {}, str(folder / name))[0].backward()
    tolerance = 1e-4 if dtype == "float32" else 0.03
    assert_same_gradients(load_file(folder / f"{case}.0.safetensors"), leaves, tolerance, dtype)


def test_a_sharded_adapter_follows_the_servers_routes(folder):
    batch, master_weights = (
        read_batch(folder / "routed.batch"),
        lora_policy(folder / "experts", LORA_ROUTING).master_weights,
    )
    model, leaves = merged_model(folder / "experts", master_weights)
    plain_loss(Following(folder / "experts", batch, model), batch, LORA_ROUTING.loss).backward()
    assert_same_gradients(load_file(folder / "lora with routes.0.safetensors"), leaves)


def test_two_ranks_start_train_and_resume_an_adapter_as_one(folder, tiny_model, tmp_path):
    shutil.copytree(folder / "lora", tmp_path / "run", ignore=shutil.ignore_patterns("weights"))
    train(LORA_CONFIG, run_of(tmp_path / "run", tiny_model, start_step=2))
    for run in (folder / "lora", folder / "lora_from_one", tmp_path / "run"):
        for part in ("weights", "broadcasts/step_3"):
            assert_same_model(run / part, folder / "lora_one" / part, "adapter_model.safetensors")


def test_a_script_gets_from_two_ranks_what_it_gets_from_one(folder, tiny_model, tmp_path):
    alone = pytest.approx(own_loop(tiny_model, tmp_path), rel=1e-4, abs=1e-5)
    assert results_of(folder, 0)["own loop"] == results_of(folder, 1)["own loop"] == alone
    assert_same_model(folder / "own", tmp_path)


def test_two_ranks_validate_between_steps_and_offer_their_weights_as_one(folder, tiny_model, tmp_path):
    one = sft_run(tmp_path, tiny_model, eval_steps=[2], **SFT_RUN)
    two = make_run(folder / "sft_run", tiny_model)
    for step, name in [(1, "val/initial/loss"), *product((1, 2, 3), ("val/loss", "loss/mean"))]:
        assert metrics_of(two, step)[name] == pytest.approx(metrics_of(one, step)[name], rel=1e-5)
    assert_same_model(two.folder.broadcast(2), one.folder.broadcast(2))
    assert_same_model(two.folder.weights, one.folder.weights)


@pytest.mark.parametrize("name", SHARDED_OPTIMIZERS)
def test_each_optimiser_on_two_ranks_leaves_the_weights_and_state_of_one(name, folder):
    kind, model, lora = SHARDED_OPTIMIZERS[name]
    loaded = make_optimizer(folder / model, OPTIMIZERS[kind], lora)
    load_checkpoint(loaded, folder / name / "checkpoints/step_2")
    alone = stepped_optimizer(folder / model, OPTIMIZERS[kind], lora)
    torch.testing.assert_close(tensors_of(loaded), tensors_of(alone), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["failed", "signalled"])
def test_an_error_or_a_signal_on_one_rank_stops_both_with_a_checkpoint(name, folder):
    assert verify_checkpoint(folder / name / "checkpoints/step_1").step == 1
