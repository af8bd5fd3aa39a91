"""The public Sampler, and the examples that are written on it. All but two tests share a server that is running."""

import asyncio
import gc
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import prime_rl
from prime_rl import Sampler, Trainer
from prime_rl.configs.inference import InferenceConfig
from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.shared import ModelConfig, RandomModelConfig
from prime_rl.errors import UserError
from prime_rl.launcher.server_process import settings_for_a_script
from prime_rl.models.chat import Chat
from prime_rl.rollouts.batch import read_batch
from prime_rl.run.folder import RunFolder
from prime_rl.sampler import SampledSequence
from prime_rl.tiny_model import save_random_model
from prime_rl.transport.wire import TOKEN_VARIABLE, WEIGHTS_ROUTE
from tests.integration.orchestrating import Reference
from tests.integration.runs import run, survivors
from tests.manual import ROOT

SHORT = {"top_p": 0.9, "max_completion_tokens": 6}


@pytest.fixture
def connect(tiny_server, monkeypatch):
    """Makes a Sampler on the shared server, which gets its starting weights back afterwards."""
    monkeypatch.setenv(TOKEN_VARIABLE, tiny_server.token)
    yield partial(Sampler, base_url=tiny_server.url, output_dir=tiny_server.weights_dir)
    assert tiny_server.http.post(WEIGHTS_ROUTE, json={"version": 0}).is_success


@pytest.fixture
def sampler(connect, tiny_model):
    with connect(tiny_model) as sampler:
        yield sampler


def tokens(groups):
    return [each.token_ids.tolist() for group in groups for each in group]


def test_text_messages_and_ids_are_one_prompt_and_each_sample_replays(sampler, tiny_model):
    ids = [4, 75, 76, 2, 5]
    groups = sampler.sample(["ab", [{"role": "user", "content": "ab"}], np.array(ids)], n=3, temperature=0.7, **SHORT)
    assert [[each.group for each in group] for group in groups] == [[0] * 3, [1] * 3, [2] * 3]
    assert len(set(map(tuple, tokens(groups)))) == 9
    reference, chat = Reference(tiny_model), Chat(ModelConfig(name=str(tiny_model)), RendererConfig())
    for each in (each for group in groups for each in group):
        assert each.prompt_ids.tolist() == ids and each.text == chat.text(each.token_ids.tolist())
        assert each.finish_reason == ("stop" if each.token_ids[-1] == 2 else "length")
        assert len(each.token_ids) == len(each.logprobs) == len(each.masks) <= 6
        assert each.fields.keys() == {"tail_ids", "tail_logprobs"}
        reference.assert_replays(each.as_rollout())


def test_successive_calls_differ_and_repeat_and_a_seed_disturbs_neither(connect, tiny_model):
    with connect(tiny_model) as sampler:
        first, second = (tokens(sampler.sample(["ab"], 2, **SHORT)) for _ in range(2))
        seeded = tokens(sampler.sample(["ab"], 2, seed=0, **SHORT))
    with connect(tiny_model) as sampler:
        again = [tokens(sampler.sample(["ab"], 2, seed=seed, **SHORT)) for seed in (None, 0, None)]
    with connect(tiny_model, seed=1) as sampler:
        other = tokens(sampler.sample(["ab"], 2, **SHORT))
    assert again == [first, seeded, second]
    assert len({str(each) for each in (first, second, seeded, other)}) == 4


def test_it_works_inside_a_running_event_loop(connect, tiny_model):
    async def cell():
        with connect(tiny_model) as sampler:
            return sampler.sample(["ab"], **SHORT)

    assert len(tokens(asyncio.run(cell()))) == 1


def test_masks_and_their_probabilities_come_only_when_they_are_wanted(sampler, tiny_model):
    ((plain,),), ((scored,),) = (
        sampler.sample(["ab"], max_completion_tokens=6, **keys) for keys in ({}, {"top_p": 0.9, "mask_logprobs": True})
    )
    assert plain.masks is None and scored.fields.keys() == {"mask_logprobs", "tail_ids", "tail_logprobs"}
    Reference(tiny_model).assert_replays(scored.as_rollout())


def test_a_greedy_sample_can_be_read_but_not_scored(sampler):
    ((one, other),) = sampler.sample(["ab"], n=2, temperature=0, max_completion_tokens=4)
    assert one.token_ids.tolist() == other.token_ids.tolist()
    with pytest.raises(UserError, match="greedy"):
        one.as_rollout()


def test_a_reply_may_take_what_the_context_leaves(sampler, tiny_server):
    ((last,),) = sampler.sample([[50] * (tiny_server.status().max_model_len - 1)], max_completion_tokens=9)
    assert len(last.token_ids) == 1


def test_an_interrupt_ends_a_calls_requests_and_the_next_call_works(sampler, tiny_server):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored

    def interrupt():
        tiny_server.wait_for_metric("vllm:num_requests_running", 1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = tiny_server.metric("vllm:generation_tokens_total")
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        sampler.sample(["ab"], temperature=0)  # the random model repeats one token for good
    assert len(tokens(sampler.sample(["ab"], **SHORT))) == 1
    tiny_server.wait_for_metric("vllm:num_requests_running", 0)
    assert tiny_server.metric("vllm:generation_tokens_total") - before < 4000  # of the 8,187 that it would have had


def test_a_bad_call_is_named_and_leaves_the_sampler_as_it_was(sampler, connect, tiny_model):
    for prompts, keys, complaint in [
        ("ab", {}, r"pass `\[prompt\]`"),
        (["ab", ""], {}, r"prompts\[1\] must be a text"),
        ([{"role": "user", "content": "ab"}], {}, r"prompts\[0\] must be a text"),
        ([[{"role": "user"}]], {}, r"prompts\[0\], message 1"),
        ([[{"role": "assistant", "content": "ab"}]], {}, "must end with the user's"),
        (["<|user|>ab<|end|><|assistant|>"], {}, "wrapped a second time"),
        (["a" * 9000], {}, r"prompts\[0\] has 9003 tokens"),
        (["ab", [10**6]], SHORT, r"request for prompts\[1\] failed"),
        (["ab"], {"n": 0}, "`n` must be"),
        (["ab"], {"topp": 0.9}, "nearest valid one is `top_p`"),
        (["ab"], {"repetition_penalty": 1.1}, "can't be replayed"),
        (["ab"], {"mask_logprobs": True}, "needs masks"),
        (["ab"], {"routed_experts": True}, "lacks the patch routed_experts"),
    ]:
        with pytest.raises(UserError, match=complaint):
            sampler.sample(prompts, **keys)
    first = tokens(sampler.sample(["ab"], **SHORT))
    sampler.close()
    with pytest.raises(UserError, match="closed"):
        sampler.sample(["ab"])
    with connect(tiny_model) as fresh:
        assert tokens(fresh.sample(["ab"], **SHORT)) == first


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["whole", "lora"])
def test_an_update_is_verified_and_only_the_newest_folder_is_kept(sampler, tiny_server, tiny_model, lora):
    trainer = Trainer(tiny_model, dtype="float32", lora=lora)
    for step in range(3):
        (group,) = sampler.sample(["ab"], n=2, **SHORT)
        for each, scored in zip(group, trainer.forward(group), strict=True):
            assert each.policy_version == 2 * step
            np.testing.assert_allclose(each.logprobs, scored, atol=1e-4)
        for _ in range(2):
            trainer.forward_backward(group, [1.0, -1.0], loss="reinforce")
            trainer.optim_step(lr=1e-3)
        with pytest.raises(AssertionError):
            np.testing.assert_allclose(group[0].logprobs, trainer.forward(group)[0], atol=1e-3)
        sampler.update_weights(trainer)
        assert tiny_server.status().unproven is None
    assert len(list(tiny_server.weights_dir.glob("sampler-*/*"))) == 1
    sampler.close()
    assert not list(tiny_server.weights_dir.glob("sampler-*"))


def test_damaged_weights_are_refused_and_a_good_update_follows(sampler, tiny_model, monkeypatch):
    trainer = Trainer(tiny_model, dtype="float32")

    def save_damaged(folder, delta):
        Trainer.save_weights(trainer, folder)
        tensors = load_file(folder / "model.safetensors")
        save_file(tensors | {"model.norm.weight": 2 * tensors["model.norm.weight"]}, folder / "model.safetensors")

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"not the trained ones.*model\.norm"):
        patch.setattr(trainer, "save_weights", save_damaged)
        sampler.update_weights(trainer)
    sampler.update_weights(trainer)
    Reference(tiny_model).assert_replays(sampler.sample(["ab"], **SHORT)[0][0].as_rollout())


def test_a_sampler_that_is_dropped_frees_its_server(connect, tiny_server, tiny_model):
    sampler = connect(tiny_model)
    assert tiny_server.status().claimed_by
    del sampler
    gc.collect()
    assert tiny_server.status().claimed_by is None


def test_a_server_that_cannot_start_says_why_and_leaves_nothing(tiny_model, tiny_server, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    before = psutil.Process().children(recursive=True)
    for keys, complaint in [
        ({"kv_cache_byte": 1}, "nearest valid one is `kv_cache_bytes`"),
        ({"base_url": tiny_server.url, "weight_bits": 4}, "`weight_bits` is set where a server starts"),
        ({"port": tiny_server.http.base_url.port}, "Can't listen on"),
        ({"renderer": {"name": "none"}}, "no renderer 'none'"),
        ({"vllm": {"tensor_parallel_size": 2}}, "exited with code 1. inference.vllm.tensor_parallel_size needs GPUs"),
    ]:
        with pytest.raises(UserError, match=complaint):
            Sampler(tiny_model, output_dir=tmp_path, **keys)
    assert set(psutil.Process().children(recursive=True)) <= set(before) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("gpus", "ranks", "vllm", "taken", "shared"),
    [
        ("", 1, {}, "", False),
        ("0", 1, {}, "0", True),
        ("01", 1, {}, "1", False),
        ("01", 2, {}, "1", True),
        ("0123", 2, {"tensor_parallel_size": 2}, "23", False),
    ],
)
def test_the_server_takes_the_last_gpus_and_leaves_a_trainer_room(
    tiny_model, monkeypatch, gpus, ranks, vllm, taken, shared
):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    own, config = settings_for_a_script(InferenceConfig(vllm=vllm), tiny_model, list(gpus))
    assert (own, bool(config.kv_cache_bytes)) == (list(taken), shared)
    assert ("gpu_memory_utilization" in config.vllm) == shared and not config.routed_experts


def test_ranks_share_one_server_which_ends_when_the_script_is_killed(tmp_path):
    save_random_model(RandomModelConfig(num_experts=4), tmp_path / "model")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = [Path(__file__).with_name("sampler_ranks.py"), tmp_path / "model", tmp_path]
    launched, started = psutil.Popen([*torchrun, *script], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}), []
    try:
        while len(files := sorted(tmp_path.glob("?.json"))) < 2:
            assert launched.poll() is None
            time.sleep(0.1)
        first, second = (json.loads(file.read_text()) for file in files)
        started = launched.children(recursive=True)
        below = [{each.pid: each for each in psutil.Process(rank["pid"]).children(True)} for rank in (first, second)]
        server = [each for pid, each in below[0].items() if pid != first["fork"]]
        assert len(server) >= 3 and below[1].keys() == {second["fork"]}
        assert len(list(tmp_path.glob("updates/*/step_*"))) == 1
        launched.suspend()  # or it would end the rest
        os.kill(first["pid"], signal.SIGKILL)
        assert not survivors(server, 15) and not list(tmp_path.glob("updates/*"))
    finally:
        for process in [*(started or launched.children(recursive=True)), launched]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert first["unchanged"] and second["unchanged"]
    assert (first["steps"], first["errors"]) == (second["steps"], second["errors"])
    assert [step["version"] for step in first["steps"]] == [0, 1]
    assert first["steps"][0]["samples"] != first["steps"][1]["samples"]
    for step in first["steps"]:
        assert step["gap"] < 1e-4 and step["fields"] == ["mask_logprobs", "routed_experts", "tail_ids", "tail_logprobs"]
    assert "different arguments" in first["errors"][0] and "request for prompts[0] failed" in first["errors"][1]


@pytest.mark.cold
def test_the_package_imports_nothing_until_a_name_is_used():
    code = "import sys; before = set(sys.modules); import prime_rl; print(*set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["prime_rl"]
    assert all(callable(getattr(prime_rl, name)) for name in prime_rl.__all__)


def run_example(name, model, steps, lr):
    """Run a script of examples/ with another model, and return its variables."""
    source = (ROOT / "examples" / name).read_text()
    source, count = re.subn(r"(?m)^(MODEL, STEPS, LR =) .*", rf"\1 {str(model)!r}, {steps}, {lr}", source)
    assert count == 1
    exec(compile(source, name, "exec"), variables := {})
    return variables


def printed(capsys):
    return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("step ")]


@pytest.mark.parametrize(("name", "steps"), [("grpo.py", 45), ("expert_iteration.py", 25)])
def test_an_example_raises_its_reward(connect, tiny_model, monkeypatch, capsys, name, steps):
    monkeypatch.setattr(prime_rl, "Sampler", connect, raising=False)
    run_example(name, tiny_model, steps, lr=3e-3)
    rewards = printed(capsys)
    assert len(rewards) == steps and fmean(rewards[-2:]) > 2 * fmean(rewards[:2]), rewards


def test_the_dpo_example_lowers_its_loss_and_widens_every_margin(tiny_model, capsys):
    variables = run_example("dpo.py", tiny_model, steps=5, lr=1e-3)
    losses = printed(capsys)
    assert losses[0] == 0.693 and losses == sorted(losses, reverse=True) and losses[-1] < 0.5
    assert (variables["margins"] > 0).all()


RL = """
max_steps = 1
seq_len = 64
ckpt = false
monitors.wandb = false
trainer.optim = { type = "sgd", lr = 1.0, momentum = 0, nesterov = false, weight_decay = 0, max_norm = 0 }
[orchestrator]
batch_size = 32
train.sampling = { top_p = 0.95, max_completion_tokens = 12 }
train.source = [{ data.path = "prompts.csv", rewards = ["reward.py:digits"] }]
"""
DIGITS = """
def digits(completions, **columns):
    return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in completions]
"""


def test_the_grpo_example_is_short_and_has_the_gradient_of_rl(connect, tiny_server, tiny_model, tmp_path, monkeypatch):
    """Both take one step of plain SGD at a learning rate of 1, so that the weights move by the gradient."""
    assert len((ROOT / "examples/grpo.py").read_text().splitlines()) < 30
    prompts = "prompt\n" + "".join(f"Pick {letter}\n" for letter in "abcdefgh")
    for name, text in {"rl.toml": RL, "reward.py": DIGITS, "prompts.csv": prompts}.items():
        (tmp_path / name).write_text(text)
    flags = ["--model.name", tiny_model, "--model.dtype", "float32", "--orchestrator.client.base-url", tiny_server.url]
    folder = RunFolder(run("rl", ["@", "rl.toml", *flags], tiny_server.weights_dir, cwd=tmp_path).folder)

    chat, groups = Chat(ModelConfig(name=str(tiny_model)), RendererConfig()), {}
    for each in read_batch(folder.batch(1)).rollouts:
        prompt_ids, token_ids = each.token_ids[~each.sampled], each.token_ids[each.sampled]
        arrays = (prompt_ids, token_ids, each.logprobs, each.masks, each.fields)
        sequence = SampledSequence(chat.text(token_ids.tolist()), "length", *arrays, 1.0, 0, each.group)
        groups.setdefault(each.group, []).append(sequence)
    flat = [sequence] * 8  # `rl` leaves such a group out of its batch
    sgd = {"type": "sgd", "momentum": 0, "nesterov": False, "weight_decay": 0, "max_norm": 0}
    monkeypatch.setattr(Sampler, "sample", lambda *_, **__: [*groups.values(), flat])
    monkeypatch.setattr(prime_rl, "Sampler", connect, raising=False)
    monkeypatch.setattr(prime_rl, "Trainer", partial(Trainer, optim=sgd), raising=False)
    run_example("grpo.py", tiny_model, steps=1, lr=1.0)["trainer"].save_model(tmp_path / "example")

    start, ours, theirs = (
        torch.cat([tensor.flatten() for _, tensor in sorted(load_file(path / "model.safetensors").items())])
        for path in (tiny_model, tmp_path / "example", folder.weights)
    )
    assert len(groups) == 4 and (theirs - start).norm() > 0.01
    assert (ours - theirs).norm() < 1e-4 * (theirs - start).norm()
